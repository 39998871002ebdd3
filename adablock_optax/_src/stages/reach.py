"""How long a block's step can be in a sound run. `solvers/guard.py` cuts back one that is longer.

The direction is a weighted sum of past gradients, Σ aₖ gₖ, and V̂ is another, Σ wₖ gₖ gₖᵀ. Two lengths follow from the
weights alone, and the reach is the shorter. With blocks of 16, late in a run:

    b1, b2        likely    possible
    0.9, 0.999    3.75      9.09
    0.9, 0.95     3.75      1.46
    0.99, 0.9     1.85      no limit
"""

import functools
import math

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.stages.first_moment import FirstMoment

DEVIATIONS = 8
"""How far beyond its usual length noise may take a step. Real gradients have far heavier tails than normal ones."""
MARGIN = 1.25
"""Leaves room for the solvers' errors while V is singular."""


@functools.partial(jax.jit, static_argnums=0)  # Outside jit, its many small operations are one call.
def reach(size: int, count: jax.Array, rule: FirstMoment, b2: Scalar | None, scale: jax.Array) -> jax.Array:
    """The longest that V̂^-½ times the direction should be, in blocks of `size` at step `count`."""
    likely = _likely(size, count, rule, b2, scale)
    if rule.belief:  # Its V is not made of the gradients that m is.
        return likely
    possible = _possible(rule, b2, scale)
    return jnp.where(possible > 0, jnp.minimum(likely, MARGIN * possible), likely)


def _likely(size: int, count: jax.Array, rule: FirstMoment, b2: Scalar | None, scale: jax.Array) -> jax.Array:
    """The step from a steady gradient, and that from noise in all of the block's directions."""
    newest, second, b1 = rule.weights()
    faded = b1 ** (count - 1)
    steady = newest + second * (1 - faded) / (1 - b1)  # Σ aₖ
    noise = jnp.sqrt(newest**2 + second**2 * (1 - faded**2) / (1 - b1**2))  # √Σ aₖ²
    _, weight = decay_and_weight(b2)
    if rule.belief:  # A steady gradient is in V only until m has caught up with it, and V remembers that for long.
        steady *= jnp.maximum(ratio(jnp.sqrt((1 - b1**2) / weight), b1), 1)

    # With no bias correction, an average starts too small, and the steps too long.
    filled = 1 if b2 is None else scale * (1 - b2**count)
    return (steady + noise * (math.sqrt(size) + DEVIATIONS)) / jnp.sqrt(filled)


def _possible(rule: FirstMoment, b2: Scalar | None, scale: jax.Array) -> jax.Array:
    """√Σ aₖ² / wₖ, which by the Cauchy-Schwarz inequality no gradients can exceed. It is 0 if the sum diverges."""
    newest, second, b1 = rule.weights()
    decay, weight = decay_and_weight(b2)
    converges = decay > b1**2
    total = newest**2 + second**2 / jnp.where(converges, decay - b1**2, 1)
    return jnp.where(converges, jnp.sqrt(total / (weight * scale)), 0)


def decay_and_weight(b2: Scalar | None) -> tuple[Scalar, Scalar]:
    """V's weights on its old value and on g gᵀ. A sum's `b2` is None."""
    return (1.0, 1.0) if b2 is None else (b2, 1 - b2)
