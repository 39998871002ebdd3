"""Jobs with small or oddly shaped matrices: physics, LoRA and splats. No optimizer has weight decay."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import adablock_optax as ab
from benchmarks.baselines.lbfgs import lbfgs, loss_function
from benchmarks.baselines.soap import soap
from benchmarks.harness import runner
from benchmarks.harness.contest import Contender, Contest
from benchmarks.harness.schedules import Schedule
from benchmarks.tasks import lora, physics, splats


def hidden_matrices(params: Any) -> Any:
    """Muon's matrices. A physics network's first and last layers, with two inputs and one output, are left to Adam."""
    matrix = optax.contrib.MuonDimensionNumbers()
    return jax.tree.map(lambda x: matrix if x.ndim == 2 and min(x.shape) > 2 else None, params)


MUON = partial(optax.contrib.muon, consistent_rms=0.2, muon_weight_dimension_numbers=hidden_matrices)
DEFAULT = {"AdaBlock-16": ab.adablock}
WIDE = {"AdaBlock-32, Nesterov": partial(ab.adablock, block_size=32, nesterov=True)}
niche = partial(Contest, lengths=(1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2))


def field(
    ours: dict[str, Callable], knobs: dict[str, float], tunes: list[str], muon: Contender
) -> dict[str, Contender]:
    """The baselines and `ours`. All but Muon take Adam's arguments, and so start from the same knobs."""
    like_adam = {"Adam": optax.adam, "NAdam": optax.nadam, "SOAP": soap, **ours}
    return {name: Contender(optimizer, knobs, tunes) for name, optimizer in like_adam.items()} | {"Muon": muon}


def rotated(knobs: dict[str, float], tunes: list[str]) -> dict[str, Contender]:
    """Both aliases, and SOAP with its interval and Nesterov among its knobs.

    That SOAP goes on from where the contest's plain one ends, which refreshes every 10 steps and has no Nesterov.
    """
    soap_tunes = "nesterov", "every", *(move for move in tunes if move != "every")
    return {
        "SOAP, all knobs": Contender(soap, {"every": 2, "nesterov": 1}, soap_tunes, follows="SOAP"),
        "Rotated Adam": Contender(ab.rotated_adam, knobs, tunes),
        "Rotated AdaBlock-32": Contender(partial(ab.rotated_adablock, block_size=32), knobs, tunes),
    }


PHYSICS = field(
    DEFAULT | WIDE,
    {"rate": 0.02, "b1": 0.95, "b2": 0.99},
    ["rate", "b1", "b2", "rate"],
    Contender(
        MUON,
        {"rate": 0.02, "beta": 0.95, "adam_b2": 0.99, "adam_learning_rate": 0.02},
        ["rate", "adam_learning_rate", "beta", "adam_b2", "rate"],
    ),
)
ROTATED_START, ROTATED_TUNES = {"rate": 0.02, "b1": 0.95, "b2": 0.95, "every": 2}, ["rate", "b1", "b2", "every", "rate"]
PHYSICS |= rotated(ROTATED_START, ROTATED_TUNES)
PHYSICS["Rotated AdaBlock-32, untuned"] = PHYSICS["Rotated AdaBlock-32"]._replace(tunes=())
SHORT_MEMORIES = dict.fromkeys(["b2", "adam_b2"], (0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999))
# A physics network's error differs about twofold between seeds, so these contests need more of them.
SEEDS = {"seeds": (1, 2, 3, 6, 7, 8, 9, 10), "tuning_seeds": (0, 4, 5)}
equation = partial(niche, steps=1500, measure="relative error", stored_as="log10", ladders=SHORT_MEMORIES, **SEEDS)


def on_fixed_points(name: str, **changes: Any) -> Contest:
    """L-BFGS takes part, since every step sees the same points."""
    contenders = PHYSICS | {"L-BFGS": Contender(lbfgs, {"rate": 1.0}, extras=loss_function)}
    return equation(name, lambda _: physics.task(name), contenders, **changes)


def on_a_wide_network() -> Contest:
    """The steps and the seconds to an error of 1%. Runs cost more, so fewer optimizers and seeds take part."""
    knobs, tunes = {"rate": 0.01, "b1": 0.95, "b2": 0.99}, ["rate", "b1", "b2"]
    names = "Adam", *WIDE, "Rotated Adam", "Rotated AdaBlock-32"
    contenders = {name: Contender(PHYSICS[name].optimizer, knobs, tunes) for name in names}
    contenders["SOAP, all knobs"] = Contender(soap, knobs | {"every": 2, "nesterov": 1}, [*tunes, "every", "nesterov"])
    contenders["Muon"] = PHYSICS["Muon"]._replace(tunes=["rate", "adam_learning_rate", "beta"])
    return equation(
        "helmholtz",
        lambda _: physics.task("helmholtz", batch_size=128, points=2**16, width=128),
        contenders,
        steps=1000,
        rival_steps=4000,
        lengths=(1 / 16, 1 / 8, 1 / 2, 1, 2, 4),
        goal=-2,
        seeds=(1, 2, 3),
        tuning_seeds=(0,),
    )


RANK = ab.by_path({"narrow": ab.Blocks(None, axis=1), "widen": ab.Blocks(None, axis=0)})
LORA = field(
    WIDE | {"AdaBlock along the rank, Nesterov": partial(ab.adablock, partition=RANK, nesterov=True)},
    {"rate": 0.02, "b1": 0.8, "b2": 0.99},
    ["rate", "b1", "fine rate", "b2"],
    Contender(MUON, {"rate": 0.02, "beta": 0.8}, ["rate", "beta", "fine rate"]),
) | rotated({"rate": 0.02, "b1": 0.8, "b2": 0.99}, ["rate", "b1", "fine rate", "b2"])


def with_column_rates(tx: Any, schedule: Schedule, centre_rate: Schedule, colour_rate: Schedule) -> Any:
    """As is usual for splats, the centres and the colours have rates of their own."""
    peaks = jnp.array([centre_rate.peak] * 2 + [schedule.peak] * 3 + [colour_rate.peak] * 3)
    return optax.chain(tx, optax.stateless_with_tree_map(lambda update, _: update * peaks / schedule.peak))


RATES = {"centre_rate": 0.005, "colour_rate": 0.04, "rate": 0.08}
SPLATS = field(
    DEFAULT | {"AdaBlock by rows, Nesterov": partial(ab.adablock, partition=ab.Blocks(None, axis=-1), nesterov=True)},
    RATES | {"b1": 0.9, "b2": 0.99},
    [*RATES, "b1", "b2"],
    Contender(MUON, RATES | {"beta": 0.9}, [*RATES, "beta"]),
)
picture = partial(
    niche, shared=("centre_rate", "colour_rate"), wrap=with_column_rates, measure="PSNR, dB", stored_as="negative"
)

CONTESTS = (
    on_fixed_points("burgers", tuning_seeds=(0, 4, 5, 11, 12, 13, 14, 15)),  # On three, tuning follows their luck.
    on_fixed_points("poisson"),
    equation("poisson-sampled", lambda _: physics.task("poisson", batch_size=32, points=2**16), PHYSICS),
    on_a_wide_network(),
    niche("lora", lora.task, LORA, steps=100, measure="cosine distance"),
    picture("splats", lambda _: splats.task(), SPLATS, steps=300),
    picture("splats-sampled", lambda _: splats.task(shrink=4, batch_size=1024), SPLATS, steps=600),
)

if __name__ == "__main__":
    runner.main(__doc__, CONTESTS)
