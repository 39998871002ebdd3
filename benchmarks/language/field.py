"""The optimizers. They differ only in the hidden matrices: the embedding and the head get one AdamW under all."""

from collections.abc import Callable
from typing import Any

import optax

import adablock_optax as ab
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.baselines.normuon import scale_by_neuron
from benchmarks.harness.training import Contender, Knobs, Tuned

START_RATE = 0.02
START = Knobs(b1=0.8, b2=0.99, decay=0.05, second_rate=0.02, third_rate=0.1)
"""Where Muon's tuning starts. The second rate is the head's, and the third the embedding's."""


def on_hidden_matrices(build: Callable[[Tuned], optax.GradientTransformation]) -> Contender:
    """A contender that gives the hidden matrices to `build`'s optimizer."""

    def labels(params: Any) -> Any:
        return {name: name if name in ("embedding", "head") else "hidden" for name in params}

    def whole(tuned: Tuned) -> optax.GradientTransformation:
        def adamw(peak: float) -> optax.GradientTransformation:
            return optax.nadamw(tuned.peaking_at(peak), b2=0.99, weight_decay=0.0)

        parts = {
            "hidden": build(tuned),
            "head": adamw(tuned.knob.second_rate),
            "embedding": adamw(tuned.knob.third_rate),
        }
        return optax.partition(parts, labels)

    return Contender(whole, START_RATE, (START,))


def from_alias(alias: Callable[..., optax.GradientTransformation], **options: Any) -> Contender:
    """From an optimizer with AdamW's arguments."""
    return on_hidden_matrices(lambda t: alias(t.schedule, t.knob.b1, t.knob.b2, weight_decay=t.knob.decay, **options))


def from_stages(stages: Callable[[Knobs], list[optax.GradientTransformation]]) -> Contender:
    """From the stages that come before the weight decay and the rate."""
    return on_hidden_matrices(
        lambda t: optax.chain(
            *stages(t.knob), optax.add_decayed_weights(t.knob.decay), optax.scale_by_learning_rate(t.schedule)
        )
    )


def _muon(tuned: Tuned) -> optax.GradientTransformation:
    return optax.contrib.muon(tuned.schedule, beta=tuned.knob.b1, weight_decay=tuned.knob.decay, consistent_rms=0.2)


def _normuon(knobs: Knobs) -> list[optax.GradientTransformation]:
    muon = optax.contrib.scale_by_muon(beta=knobs.b1, weight_dimension_numbers=hidden_kernels)
    return [muon, scale_by_neuron(knobs.b2)]


def _best(tuned: Tuned) -> optax.GradientTransformation:
    knobs = tuned.knob
    options = {"block_size": 32, "exact_rms": True, "slow_decay": knobs.slow_decay}
    return ab.adablock_muon(tuned.schedule, knobs.b1, knobs.b2, weight_decay=knobs.decay, **options)


def _muon_with_both(knobs: Knobs) -> list[optax.GradientTransformation]:
    """The control for `_best`: Muon's own momentum in AdaBlock's place."""
    momentum = optax.trace(knobs.b1, nesterov=True)
    return [momentum, ab.add_slow_momentum(knobs.slow_decay), ab.orthogonalize(exact_rms=True)]


OURS, BEST, CONTROL = "AdaBlock-32 + Muon", "AdaBlock-32 + Muon, both options", "Muon, both options"
FIELD = {
    "Muon": on_hidden_matrices(_muon),
    OURS: from_alias(ab.adablock_muon, block_size=32),
    BEST: on_hidden_matrices(_best),
    "Diagonal + Muon": from_alias(ab.adablock_muon, partition=ab.Diagonal()),
    "NorMuon": from_stages(_normuon),
    CONTROL: from_stages(_muon_with_both),
    "AdamW": from_alias(optax.adamw),
}
