"""The steps and the time that each optimizer needs to reach tuned AdamW's final validation loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optax

import adablock_optax as ab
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


def with_all_knobs(optimizer: Callable[..., Any], momentum: str, *more: str, **start: float) -> Contender:
    """Its weight decay and both decays are tuned too, and any `more` knobs first."""
    memory = next(knob for knob in start if knob.endswith("b2"))
    tunes = *more, "weight_decay", "fine rate", momentum, memory, "fine rate"
    return Contender(optimizer, {"weight_decay": DECAY, momentum: 0.9, **start}, tunes)


def _muon(schedule: optax.Schedule, weight_decay: Any, **knobs: Any) -> optax.GradientTransformation:
    decays = {"weight_decay": weight_decay, "adam_weight_decay": weight_decay}
    return optax.contrib.muon(schedule, consistent_rms=0.2, **decays, **HIDDEN, **knobs)


def leaders(rate: float, muons_rate: float, b2: float) -> dict[str, Contender]:
    """The three that may end lowest. They start near the settings that won at the fixed weight decay."""
    return {
        "Muon, all knobs": with_all_knobs(_muon, "beta", rate=muons_rate, adam_b2=0.99),
        "SOAP, all knobs": with_all_knobs(soap, "b1", "nesterov", "every", rate=rate, b2=b2, every=1, nesterov=1),
        "Rotated Adam, all knobs": with_all_knobs(ab.rotated_adam, "b1", rate=rate, b2=b2),
    }


def rotated_adam(**options: Any) -> Contender:
    """It is tuned as the rest of the field is."""
    contender = like_adamw(ab.rotated_adam, b1=0.9, **options)
    return contender._replace(knobs={"rate": 0.0113, "b2": 0.95})


TRANSFORMER = FIELD | {"Rotated Adam, every 10": rotated_adam(every=10)} | leaders(0.0134, 0.0226, 0.95)
CNN = FIELD | {"Rotated Adam": rotated_adam()}
AUTOENCODER = FIELD | leaders(0.032, 0.0226, 0.95)
# SOAP's runs are the dearest there. It starts where tuning its other knobs ended, and only the last two move.
AUTOENCODER["SOAP, all knobs"] = Contender(
    soap,
    {"weight_decay": DECAY, "b1": 0.9, "rate": 0.0226, "b2": 0.8, "every": 1, "nesterov": 1},
    ("weight_decay", "b1"),
)

WEIGHT_DECAYS = {"weight_decay": (0.0, 0.01, 0.03, 0.1, 0.3, 1.0)}
race = partial(Contest, lengths=[2 ** (rung / 2) for rung in range(-8, 3)], plot="length", ladders=WEIGHT_DECAYS)
CONTESTS = (
    race("race-transformer", characters.task, TRANSFORMER, steps=600, rival_steps=1200),
    race("race-cnn", cnn.task, CNN, steps=600, rival_steps=1200, tuning_seeds=(0, 4)),  # Its runs are noisy.
    race("race-autoencoder", autoencoder.task, AUTOENCODER, steps=400, rival_steps=800),
)

if __name__ == "__main__":
    runner.main(__doc__, CONTESTS)
