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
SHORTEST_OF_ADAMAX = 0.02
"""The RMS of m / nu is about 0.07 for Adamax on noise."""


def check(adam: optax.ScaleByAdamState) -> jax.Array:
    """Whether the state can be read as Adam's. Outside jit, one that cannot raises instead."""
    mus, nus = ([trees.widened(jnp.asarray(x)) for x in jax.tree.leaves(tree)] for tree in (adam.mu, adam.nu))
    pairs, seen = list(zip(mus, nus, strict=True)), sum(((nu > 0).sum(dtype=float) for nu in nus), 0.0)

    def rms(arrays: list[jax.Array]) -> jax.Array:
        return jnp.sqrt(ratio(sum((jnp.square(array).sum() for array in arrays), 0.0), seen))

    # The decays are not known. Optax's b2 gives the least that the bias correction is likely to leave of the step.
    longest = rms([ratio(mu, jnp.sqrt(nu)) for mu, nu in pairs])
    shortest = longest * jnp.sqrt(1 - 0.999 ** states.unboxed(adam.count))
    bounds_m = jnp.array([(jnp.abs(mu) <= nu).all() for mu, nu in pairs], bool).all()
    like_adamax = bounds_m & (rms([ratio(mu, nu) for mu, nu in pairs]) > SHORTEST_OF_ADAMAX)
    is_adams = ~((shortest > LONGEST) | (like_adamax & (longest < SHORTEST)))
    if not checks.is_traced(is_adams) and not jax.device_get(is_adams):
        raise ValueError(
            f"`adam_state` does not hold the means of a gradient and of its square: m / √nu is about {longest:.2g}, "
            "as it can be for Adamax or ADOPT. Start from the new optimizer's init(params). If the state is Adam's "
            "after all, say so by passing its `b1` and `b2`."
        )
    return is_adams
