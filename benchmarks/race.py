"""The steps and the time that each optimizer needs to reach tuned AdamW's final validation loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optax

import adablock_optax as ab
from benchmarks import rotated
from benchmarks.baselines.finish import finished
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.baselines.shampoo import scale_by_shampoo
from benchmarks.baselines.soap import soap
from benchmarks.harness import runner
from benchmarks.harness.contest import Contender, Contest
from benchmarks.tasks import autoencoder, characters, cnn

DECAY = 0.01


def like_adamw(alias: Callable[..., Any], tuned_decay: str = "b2", start: float = 0.99, **options: Any) -> Contender:
    """An optimizer with weight decay, whose rate and one other decay are tuned."""
    optimizer = partial(alias, weight_decay=DECAY, **options)
    return Contender(optimizer, {"rate": 0.008, tuned_decay: start}, ("fine rate", tuned_decay))


def _shampoo(schedule: optax.Schedule, b2: Any, weight_decay: float) -> optax.GradientTransformation:
    return finished(schedule, weight_decay, scale_by_shampoo(b2=b2))


HIDDEN = {"muon_weight_dimension_numbers": hidden_kernels}
FIELD = {
    "AdamW": like_adamw(optax.adamw),
    "NAdamW": like_adamw(optax.nadamw),
    "AdaBlock-8": like_adamw(ab.adablockw, block_size=8),
    "AdaBlock-16": like_adamw(ab.adablockw, block_size=16),
    "AdaBlock-32": like_adamw(ab.adablockw, block_size=32),
    "AdaBlock-16, paper's grouping": like_adamw(ab.adablockw, partition=ab.paper_partition(16)),
    "AdaBlock-32, Nesterov": like_adamw(ab.adablockw, block_size=32, nesterov=True),
    "AdaBlock-32 + Muon": like_adamw(ab.adablock_muon, "b1", 0.9, b2=0.99, block_size=32, **HIDDEN),
    "Muon": like_adamw(
        optax.contrib.muon, "beta", 0.95, adam_b2=0.99, adam_weight_decay=DECAY, consistent_rms=0.2, **HIDDEN
    ),
    "Shampoo": like_adamw(_shampoo),
    "SOAP": like_adamw(soap),
}
ROTATED = rotated.field({"rate": 0.008, "b2": 0.99}, ("fine rate", "b2"), hidden_kernels, b1=0.9, weight_decay=DECAY)
ROTATED["Rotated Adam, all knobs"] = ROTATED["Rotated Adam"]._replace(
    knobs={"every": 2}, tunes=("every", "fine rate", "b2"), follows="Rotated Adam"
)

race = partial(Contest, lengths=[2 ** (rung / 2) for rung in range(-8, 3)], plot="length")
CONTESTS = (
    race("race-transformer", characters.task, FIELD | ROTATED, steps=600, rival_steps=1200),
    race("race-cnn", cnn.task, FIELD, steps=600, rival_steps=1200, tuning_seeds=(0, 4)),  # Its runs are noisy.
    race("race-autoencoder", autoencoder.task, FIELD | ROTATED, steps=400, rival_steps=800),
)

if __name__ == "__main__":
    runner.main(__doc__, CONTESTS)
