"""The contenders that rotate their gradients, which several contests share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import optax

import adablock_optax as ab
from benchmarks.baselines.finish import finished
from benchmarks.baselines.soap import soap
from benchmarks.harness.contest import Contender
from benchmarks.harness.training import Knobs


def orthogonalized(alias: Callable[..., Any], matrices: Any) -> Callable[..., optax.GradientTransformation]:
    """The alias with `orthogonalize` between its direction and its weight decay."""

    def optimizer(schedule: optax.Schedule, weight_decay: float = 0.0, **knobs: Any) -> optax.GradientTransformation:
        direction = alias(-1.0, **knobs)  # A rate of -1 undoes the alias's own change of sign.
        return finished(schedule, weight_decay, direction, ab.orthogonalize(matrices))

    return optimizer


def field(knobs: Knobs, tunes: Sequence[str], matrices: Any, **options: Any) -> dict[str, Contender]:
    """Both aliases, alone and orthogonalized, and SOAP with its interval and Nesterov among its knobs.

    That SOAP goes on from where the contest's plain one ends, which refreshes every 10 steps and has no Nesterov.
    """
    soap_tunes = "nesterov", "every", *(move for move in tunes if move != "every")
    soap_knobs = {"every": 2, "nesterov": 1}
    found = {"SOAP, all knobs": Contender(partial(soap, **options), soap_knobs, soap_tunes, follows="SOAP")}
    aliases = {"Rotated Adam": ab.rotated_adam, "Rotated AdaBlock-32": partial(ab.rotated_adablock, block_size=32)}
    for name, alias in aliases.items():
        found[name] = Contender(partial(alias, **options), knobs, tunes)
        after = partial(orthogonalized(alias, matrices), **options)
        found[f"{name} + Muon"] = Contender(after, knobs, tunes, follows=name)
    return found
