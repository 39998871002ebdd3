"""Tells Adam's moments from other things that Optax keeps in a `ScaleByAdamState`.

Nothing marks such a state, so its numbers are the only evidence. They are judged by the step that Adam would take
from them, m / √nu, which is about 0.2 on noise and at most 1 on a steady gradient, whatever the gradients' size.

| Optimizer | What it keeps | With gradients of 0.001, that step is about |
|---|---|---|
| Adamax | The largest gradient in `nu`, and not its square | 0.004, while m / nu has the size of a step |
| ADOPT | An average of steps in `mu`, and not of gradients | 200 |

With gradients of about 1, both are near enough to Adam's moments to go on from.
"""

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import checks, states, trees
from adablock_optax._src.basics.arithmetic import ratio

LONGEST, SHORTEST = 2.0, 0.04
"""The RMS of Adam's step over a whole model, beyond which the moments are in doubt."""
FEWEST, LEAST_TYPICAL, LEAST_SPREAD = 16, 0.015, 1.3
"""To pass for Adamax's, so many weights must have steps m / nu with that geometric mean, and an RMS that many times it.

Adamax's are about 0.04 and 1.9 on noise. Adam's m also falls under its nu as a small problem converges, but seldom
so evenly.
"""


def check(adam: optax.ScaleByAdamState) -> jax.Array:
    """Whether the state can be read as Adam's. Outside jit, one that cannot raises instead."""
    mus, nus = ([trees.widened(jnp.asarray(x)) for x in jax.tree.leaves(tree)] for tree in (adam.mu, adam.nu))
    step = _rms([ratio(mu, jnp.sqrt(nu)) for mu, nu in zip(mus, nus, strict=True)])

    # The decays are not known. Optax's b2 gives the least that the bias correction is likely to leave of the step.
    too_long = step * jnp.sqrt(1 - 0.999 ** states.unboxed(adam.count)) > LONGEST
    too_short = (step < SHORTEST) & _are_adamaxs([ratio(jnp.abs(mu), nu) for mu, nu in zip(mus, nus, strict=True)])
    is_adams = ~(too_long | too_short)
    if not checks.is_traced(is_adams) and not jax.device_get(is_adams):
        raise ValueError(
            f"`adam_state` does not hold the means of a gradient and of its square: m / √nu is about {step:.2g}, "
            "as it can be for Adamax or ADOPT. Start from the new optimizer's init(params). If the state is Adam's "
            "after all, say so by passing its `b1` and `b2`."
        )
    return is_adams


def _are_adamaxs(steps: list[jax.Array]) -> jax.Array:
    typical = jnp.exp(ratio(_total([jnp.log(jnp.where(step > 0, step, 1)) for step in steps]), _moving(steps)))
    bounded = _total([step > 1 for step in steps]) == 0
    return bounded & (_moving(steps) >= FEWEST) & (typical > LEAST_TYPICAL) & (_rms(steps) > LEAST_SPREAD * typical)


def _rms(steps: list[jax.Array]) -> jax.Array:
    """Over the weights that move."""
    return jnp.sqrt(ratio(_total([jnp.square(step) for step in steps]), _moving(steps)))


def _moving(steps: list[jax.Array]) -> jax.Array:
    return _total([step != 0 for step in steps])


def _total(arrays: list[jax.Array]) -> jax.Array:
    return sum((array.sum(dtype=jnp.float32) for array in arrays), jnp.zeros((), jnp.float32))
