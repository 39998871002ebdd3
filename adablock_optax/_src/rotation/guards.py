"""Keeps a rotation from spreading what Adam would confine to one weight, and from making steps of rounding errors.

Each function takes a stack of matrices, `[count, inputs, outputs]`, and treats each matrix alone.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adablock_optax._src.basics.arithmetic import ratio, root
from adablock_optax._src.rotation.products import LOW_PART, Products, row_times
from adablock_optax._src.rotation.sides import INPUTS, OUTPUTS

SPIKE = 10
"""A gradient is scaled down until its largest entry is at most this many times the level."""
FALL, DOUBTFUL_STEPS = 100, 10
"""If the gradients fall so many times within so many steps of the start, those before were spikes."""
LEAST_LEVEL, GREATEST_LEVEL = 1e-6, 1e36
"""The first keeps a gradient that follows a tiny one far above Adam's eps. The second keeps its inverse a float."""
ARITHMETIC_NOISE, ROUNDING_NOISE = 25, 4
"""A rotated entry is noise if it is under so many machine epsilons, or so many of its operands' rounding errors, of
the size that it would have if nothing in its sum cancelled. In float32, weights drift at 4 machine epsilons."""


class Tamed(NamedTuple):
    """A gradient, as `unit * matrices`.

    Attributes:
        matrices: Finite, with a largest entry of about 1, so that their squares neither overflow nor underflow.
        unit: `[count, 1, 1]`. It is smaller than the true one for a spike.
        level: `[count]`: the largest entry of any gradient so far, faded as that gradient's weight has. It is 0 until
            there has been one.
        starts_again: `[count, 1, 1]`: whether the gradients before this one have turned out to be spikes.
    """

    matrices: jax.Array
    unit: jax.Array
    level: jax.Array
    starts_again: jax.Array


def tamed(gradient: jax.Array, level: jax.Array, decay: jax.Array, step: jax.Array) -> Tamed:
    """Counts entries that are not finite as 0, and scales down a gradient that dwarfs those before it.

    One huge entry is a huge entry everywhere once it is rotated, and would stop the whole matrix for long. A lasting
    rise gets through all the same, since the level rises tenfold at each step. The first gradient has nothing
    before it, so a spike there shows only by the fall that follows.
    """
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    largest = jnp.abs(gradient).max((1, 2))
    starts_again = (step <= DOUBTFUL_STEPS) & (largest > 0) & (level / FALL > jnp.maximum(largest, LEAST_LEVEL))
    level = jnp.where(starts_again, 0, level)
    is_spike = (largest / SPIKE > level) & (level > 0)
    factor = jnp.where(is_spike, SPIKE * level / jnp.where(is_spike, largest, 1), 1)
    allowed = jnp.where(is_spike, SPIKE * level, largest)
    new_level = jnp.clip(jnp.maximum(root(decay) * level, allowed), LEAST_LEVEL, GREATEST_LEVEL)
    unit = jax.lax.stop_gradient(jnp.minimum(largest, GREATEST_LEVEL))[:, None, None]
    new_level = jnp.where(largest > 0, new_level, level)
    return Tamed(ratio(gradient, unit), unit * factor[:, None, None], new_level, starts_again[:, None, None])


def above_noise(
    rotated: jax.Array, gradient: jax.Array, bases: Mapping[int, jax.Array], given_in: np.dtype, products: Products
) -> jax.Array:
    """The rotated gradient, with 0 for each entry that is under a small share of its size with no cancellation.

    Along a direction that has no gradient, only rounding errors are left, and Adam would make full steps of them. The
    share follows the coarser rounding: that of the products, or that of the dtype which the gradient was `given_in`.
    """
    sizes = _uncancelled(*jax.lax.stop_gradient((gradient, bases)))

    def share(rounding: jax.Array) -> jax.Array:
        rounding = jnp.maximum(rounding, float(jnp.finfo(given_in).eps) / 2)
        return jnp.maximum(ROUNDING_NOISE * rounding, ARITHMETIC_NOISE * float(jnp.finfo(rotated.dtype).eps))

    rounding = products.rounding(rotated.dtype)
    if products.keeps_span:
        # The basis's rounding errors are the same in every row, and so are dropped a whole column at a time.
        lengths = jnp.sqrt(jnp.square(jax.lax.stop_gradient(rotated)).sum(INPUTS))
        least = share(rounding) * jnp.sqrt(sizes[INPUTS].sum(1, keepdims=True) * sizes[OUTPUTS])
        rotated, rounding = jnp.where((lengths < least)[:, None, :], 0, rotated), rounding * LOW_PART
    least = share(rounding) * jnp.sqrt(sizes[INPUTS])[:, :, None] * jnp.sqrt(sizes[OUTPUTS])[:, None, :]
    return jnp.where(jnp.abs(rotated) < least, 0, rotated)


def _uncancelled(gradient: jax.Array, bases: Mapping[int, jax.Array]) -> dict[int, jax.Array]:
    """A vector for each side, whose outer product is the rotated gradient's squared size if nothing cancelled.

    That size is (L²)ᵀ G² R², with every square taken by entry. G² is replaced by the product of its rows' and its
    columns' sums over its total, so that this takes no product of matrices.
    """
    squares = jnp.square(gradient)
    sums = {INPUTS: squares.sum(OUTPUTS), OUTPUTS: squares.sum(INPUTS)}
    sums[OUTPUTS] = ratio(sums[OUTPUTS], sums[OUTPUTS].sum(1, keepdims=True))
    for axis, basis in bases.items():
        sums[axis] = row_times(sums[axis].reshape(basis.shape[:-1]), jnp.square(basis)).reshape(sums[axis].shape)
    return sums


def confined(update: jax.Array, gradient: jax.Array) -> jax.Array:
    """A weight with no gradient stays where it is. One whose gradient is not finite gets NaN, as in Adam."""
    return jnp.where(jnp.isfinite(gradient) & (gradient != 0), update, 0 * jax.lax.stop_gradient(gradient))
