"""The Gram matrices and the bases of one stack of matrices.

For gradients `[*stack, 64, 10]` whose outputs are rotated, the Gram matrix and the basis are `[*stack, 10, 10]`, and
the scale is `[*stack]`. Every sum and every decision is over one matrix, so no layer of a stack affects another.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.rotation.qr import orthonormal, product
from adablock_optax._src.rotation.sides import INPUTS, Side

FIRST_STEPS = 10
"""Each of these refreshes the bases, which start as the identity."""
SPIKE, LARGEST_SPIKE = 8, 1e4
"""In units of the scale. A gradient beyond the first has the bases refreshed at once, so that it falls on few of their
directions. One beyond the second is scaled down, or the rounding errors of its rotation would drown all the others."""
FIRST_SHIFT, LEAST_SHIFT = 0.02, 0.01
"""Directions with less of the trace than the shift stay where they are. It starts as the first and halves at each step,
since a young Gram matrix is singular. It ends at the second, in machine epsilons."""
MOST_STRETCH = 1e-3
"""A basis has been edited if a column's squared length is further from 1 than this."""


class Statistics(NamedTuple):
    """What is kept for one leaf. The dicts have each side's key.

    Attributes:
        scale: The largest entry of any gradient so far, faded as that gradient's weight has.
        grams: Decayed sums of gᵀg or g gᵀ, in units of the scale's square, so that they never overflow.
        bases: Orthonormal columns, which follow the eigenvectors of those.
    """

    scale: jax.Array
    grams: dict[str, jax.Array]
    bases: dict[str, jax.Array]


def start(zeros: jax.Array, sides: Sequence[Side]) -> Statistics:
    """The statistics of no gradients. `zeros` is `[*stack]`, and they are all sharded as it is."""

    def diagonal(value: int) -> dict[str, jax.Array]:
        return {side.key: zeros[..., None, None] + value * jnp.eye(side.size, dtype=zeros.dtype) for side in sides}

    return Statistics(zeros, diagonal(0), diagonal(1))


def observe(
    old: Statistics, gradient: jax.Array, sides: Sequence[Side], count: jax.Array, decay: Scalar, every: Scalar
) -> tuple[Statistics, jax.Array]:
    """The statistics at step `count`, which starts at 1, and the gradient as they took it in."""
    dtype = gradient.dtype

    # 1. Scale down a gradient that dwarfs all before it.
    largest = jax.lax.stop_gradient(jnp.abs(gradient).max((-2, -1)))
    is_spike = largest / SPIKE > old.scale
    is_too_large = (largest / LARGEST_SPIKE > old.scale) & (old.scale > 0)
    factor = jnp.where(is_too_large, old.scale / jnp.where(is_too_large, largest / LARGEST_SPIKE, 1), 1)
    gradient = gradient * _each(factor)

    # 2. Add it to the Gram matrices, in their new unit. An expert that has no gradient forgets nothing.
    decay = jnp.where(largest > 0, jnp.asarray(decay, dtype), 1)
    faded = jnp.sqrt(jax.lax.stop_gradient(decay)) * old.scale
    scale = jnp.maximum(faded, factor * largest)
    kept = _each(decay * ratio(jnp.where(faded > 0, old.scale, 0), scale) ** 2)
    unit = ratio(gradient, _each(scale))
    grams = {side.key: kept * old.grams[side.key] + _gram(unit, side) for side in sides}

    # 3. Refresh the bases that are due.
    is_due = is_spike | (count <= FIRST_STEPS) | (count % jnp.asarray(every, count.dtype) == 0)
    shift = jnp.asarray(FIRST_SHIFT * 0.5 ** count.astype(dtype) + LEAST_SHIFT * jnp.finfo(dtype).eps, dtype)
    bases = {key: _refreshed_if(is_due, grams[key], old.bases[key], shift) for key in grams}
    return Statistics(scale, grams, bases), gradient


def turn(matrices: jax.Array, bases: dict[str, jax.Array], sides: Sequence[Side], back: bool = False) -> jax.Array:
    """Lᵀ g R, where L and R are the bases of the inputs and the outputs. With `back`, L g Rᵀ."""
    for side in sides:
        basis = bases[side.key].mT if back else bases[side.key]
        matrices = product(basis.mT, matrices) if side.axis == INPUTS else product(matrices, basis)
    return matrices


def _each(values: jax.Array) -> jax.Array:
    """One value for each matrix, ready to multiply it."""
    return values[..., None, None]


def _gram(matrices: jax.Array, side: Side) -> jax.Array:
    return product(matrices, matrices.mT) if side.axis == INPUTS else product(matrices.mT, matrices)


def _refreshed_if(is_due: jax.Array, gram: jax.Array, basis: jax.Array, shift: jax.Array) -> jax.Array:
    """Takes one power step for each basis that is due, or that has been rounded, zeroed or otherwise edited."""
    lengths = jnp.square(basis).sum(-2, keepdims=True)
    is_due |= (jnp.abs(lengths - 1) > MOST_STRETCH).any((-2, -1))

    def refreshed() -> jax.Array:
        whole = basis + (lengths == 0) * jnp.eye(basis.shape[-1], dtype=basis.dtype)
        trace = jnp.abs(jnp.diagonal(gram, axis1=-2, axis2=-1)).sum(-1)
        image = ratio(product(gram, whole), _each(trace)) + shift * whole
        return jnp.where(_each(is_due), jnp.vectorize(orthonormal, signature="(n,n)->(n,n)")(image), basis)

    return jax.lax.cond(is_due.any(), refreshed, lambda: basis)
