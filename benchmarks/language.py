"""How many more steps tuned Muon needs to match each optimizer, on a Transformer as they are built today."""

import dataclasses
import platform
from functools import partial
from typing import Any

import optax

import adablock_optax as ab
from benchmarks.baselines.finish import finished
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.baselines.normuon import scale_by_neuron
from benchmarks.harness import runner
from benchmarks.harness.contest import Contender, Contest
from benchmarks.harness.schedules import warmup_flat_linear
from benchmarks.tasks import modern

Tx = optax.GradientTransformation


def on_hidden_matrices(tx: Tx, schedule: Any, head_rate: Any, embedding_rate: Any) -> Tx:
    """The contenders differ only in the hidden matrices. The head and the embedding get NAdam under all of them."""
    ends = {"head": optax.nadam(head_rate, b2=0.99), "embedding": optax.nadam(embedding_rate, b2=0.99)}
    return optax.partition({"hidden": tx, **ends}, lambda params: {x: x if x in ends else "hidden" for x in params})


def normuon(schedule: optax.Schedule, b1: Any, b2: Any, weight_decay: Any) -> Tx:
    """Muon, after which each neuron gets an equal step."""
    muon = optax.contrib.scale_by_muon(beta=b1, weight_dimension_numbers=hidden_kernels)
    return finished(schedule, weight_decay, muon, scale_by_neuron(b2))


def muon_with_slow_momentum(schedule: optax.Schedule, b1: Any, slow_decay: Any, weight_decay: Any) -> Tx:
    """`adablock_muon` with `exact_rms` and `slow_decay`, but with Muon's own momentum in AdaBlock's place."""
    stages = optax.trace(b1, nesterov=True), ab.add_slow_momentum(slow_decay), ab.orthogonalize(exact_rms=True)
    return finished(schedule, weight_decay, *stages)


MUON = Contender(
    partial(optax.contrib.muon, consistent_rms=0.2),
    {"rate": 0.02, "beta": 0.8, "weight_decay": 0.05, "head_rate": 0.02, "embedding_rate": 0.1},
    ("head_rate", "embedding_rate", "rate", "beta", "weight_decay", "fine rate"),
)
AS_MUON = {"rate": 0.02, "b1": 0.8, "weight_decay": 0.05, "head_rate": 0.01, "embedding_rate": 0.05}
"""Where Muon's tuning ends at width 128. The others start near it, and keep the rates of the head and the embedding."""
like_adamw = partial(Contender, knobs=AS_MUON | {"b2": 0.99}, tunes=("fine rate", "b1", "weight_decay", "b2"))
with_options = partial(
    Contender, knobs=AS_MUON | {"slow_decay": 0.985}, tunes=("fine rate", "b1", "slow_decay", "weight_decay")
)
OURS, BEST = "AdaBlock-32 + Muon", "AdaBlock-32 + Muon, exact_rms and slow_decay"
ROTATED, TILTED = "Rotated Adam", "Rotated Adam, tilted"

FIELD = {
    "Muon": MUON,
    ROTATED: like_adamw(ab.rotated_adam, knobs=AS_MUON | {"rate": 0.01, "weight_decay": 0.1, "b2": 0.9}),
    TILTED: Contender(
        ab.rotated_adam,
        AS_MUON | {"b2": 0.9, "tilt": 0.2},
        ("fine rate", "tilt", "b1", "weight_decay", "b2"),
        follows=ROTATED,
    ),
    OURS: like_adamw(partial(ab.adablock_muon, block_size=32)),
    BEST: with_options(partial(ab.adablock_muon, block_size=32, exact_rms=True), follows=OURS),
    "Diagonal + Muon": like_adamw(partial(ab.adablock_muon, partition=ab.Diagonal())),
    "NorMuon": like_adamw(normuon),
    "Muon, exact_rms and slow_decay": with_options(muon_with_slow_momentum),
    "AdamW": like_adamw(optax.adamw, knobs=AS_MUON | {"rate": 0.01, "b2": 0.99}),
}

SMALL = Contest(
    "language-128",
    lambda folder: modern.on_source_code(128),
    FIELD,
    steps=400,
    shape=warmup_flat_linear,
    lengths=(0.25, 0.35, 0.5, 0.7, 1.25, 1.6, 2),
    rival_climbs=True,
    seeds=(6, 7, 8, 9, 10),
    shared=("head_rate", "embedding_rate"),
    wrap=on_hidden_matrices,
    runs=f"language-128-python{platform.python_version()}",  # The text is this Python's standard library.
)


def larger(name: str, sizes: dict[str, int], field: dict[str, Contender], **changes: Any) -> Contest:
    """The same contest with other `sizes` of the model or the batch, and with fewer contenders and seeds."""
    changes = {"seeds": (6, 7, 8), "follows": SMALL.name, "runs": SMALL.runs.replace(SMALL.name, name)} | changes
    return dataclasses.replace(
        SMALL, name=name, task=lambda _: modern.on_source_code(**sizes), contenders=field, **changes
    )


def tuned_again(name: str, *more: str) -> Contender:
    """It starts from its setting at width 128, and only its rate and any `more` knobs move."""
    return FIELD[name]._replace(tunes=("fine rate", *more), follows=None)


def untuned(rate: float) -> dict[str, Contender]:
    """`rotated_adam` at the two settings that won at width 128. Its rate was half of Muon's there, and is here."""
    shared = AS_MUON | {"rate": rate, "b1": 0.7, "weight_decay": 0.2}
    return {
        f"{ROTATED}, untuned": Contender(ab.rotated_adam, shared | {"b2": 0.8}),
        f"{TILTED}, untuned": Contender(ab.rotated_adam, shared | {"b2": 0.95, "tilt": 0.2}),
    }


WIDE_MUON = tuned_again("Muon")._replace(knobs=MUON.knobs | {"head_rate": 0.01, "embedding_rate": 0.05, "rate": 0.01})
CONTESTS = (
    SMALL,
    larger("language-256", {"width": 256}, {"Muon": tuned_again("Muon"), **untuned(0.00707), BEST: tuned_again(BEST)}),
    # Runs are so dear that one seed both tunes Muon and judges it.
    larger(
        "language-512",
        {"width": 512},
        {"Muon": WIDE_MUON, **untuned(0.00354)},
        seeds=(6,),
        tuning_seeds=(6,),
        follows=None,
    ),
    larger(
        "language-128-large-batch",
        {"width": 128, "batch_size": 128},
        {"Muon": tuned_again("Muon", "beta"), TILTED: tuned_again(TILTED, "b1"), BEST: tuned_again(BEST, "b1")},
    ),
    larger("language-128-deep", {"width": 128, "layers": 6}, {name: tuned_again(name) for name in ("Muon", TILTED)}),
)

if __name__ == "__main__":
    runner.main(__doc__, CONTESTS)
