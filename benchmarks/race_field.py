"""The optimizers in the race."""

import functools
from collections.abc import Callable
from typing import Any

import optax

import adablock_optax as ab
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.baselines.shampoo import scale_by_shampoo
from benchmarks.baselines.soap import scale_by_soap
from benchmarks.harness.training import Contender, Tuned

WEIGHT_DECAY = 0.01
B2 = (0.99, 0.95, 0.999)
MUON_MOMENTUM = (0.95, 0.9, 0.8)


def like_adamw(alias: Callable[..., optax.GradientTransformation], rate: float, **options: Any) -> Contender:
    """An optimizer with AdamW's arguments, whose b2 is tuned."""
    return Contender(lambda t: alias(t.schedule, b2=t.knob, weight_decay=WEIGHT_DECAY, **options), rate, B2)


def _with_decay(scale: Any, schedule: optax.Schedule, b2: Any, weight_decay: float) -> optax.GradientTransformation:
    return optax.chain(scale(b2=b2), optax.add_decayed_weights(weight_decay), optax.scale_by_learning_rate(schedule))


def _muon(tuned: Tuned) -> optax.GradientTransformation:
    return optax.contrib.muon(
        tuned.schedule,
        beta=tuned.knob,
        weight_decay=WEIGHT_DECAY,
        adam_b2=B2[0],
        adam_weight_decay=WEIGHT_DECAY,
        muon_weight_dimension_numbers=hidden_kernels,
        consistent_rms=0.2,
    )


def _adablock_muon(tuned: Tuned) -> optax.GradientTransformation:
    options = {"weight_decay": WEIGHT_DECAY, "block_size": 32, "muon_weight_dimension_numbers": hidden_kernels}
    return ab.adablock_muon(tuned.schedule, tuned.knob, B2[0], **options)


def field(rate: float) -> dict[str, Contender]:
    """Each optimizer. The search starts at `rate` for AdamW and NAdamW, and at twice that for the others."""
    return {
        "AdamW": like_adamw(optax.adamw, rate),
        "NAdamW": like_adamw(optax.nadamw, rate),
        "AdaBlock-16": like_adamw(ab.adablockw, 2 * rate, block_size=16),
        "AdaBlock-8": like_adamw(ab.adablockw, 2 * rate, block_size=8),
        "AdaBlock-32": like_adamw(ab.adablockw, 2 * rate, block_size=32),
        "AdaBlock-16, paper's grouping": like_adamw(ab.adablockw, 2 * rate, partition=ab.paper_partition(16)),
        "AdaBlock-32, Nesterov": like_adamw(ab.adablockw, 2 * rate, block_size=32, nesterov=True),
        "AdaBlock-32 + Muon": like_adamw(
            ab.adablock_muon, 2 * rate, block_size=32, muon_weight_dimension_numbers=hidden_kernels
        ),
        "AdaBlock-32 + Muon, b1 tuned": Contender(_adablock_muon, 2 * rate, (0.9, 0.8, 0.95)),
        "Muon": Contender(_muon, 2 * rate, MUON_MOMENTUM),
        "Shampoo": like_adamw(functools.partial(_with_decay, scale_by_shampoo), 2 * rate),
        "SOAP": like_adamw(functools.partial(_with_decay, scale_by_soap), 2 * rate),
    }
