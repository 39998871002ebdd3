"""Linear algebra on τ vectors that are each shaped like a leaf.

"Columns" is an array shaped `leaf.shape + (τ,)`. For a `[64, 10]` kernel and τ = 20 it is `[64, 10, 20]`, and stands
for a 640 × 20 matrix. The leaf's axes are never merged, so a sharded leaf exchanges only sums of size τ × τ.
"""

import jax
import jax.numpy as jnp

_EXACT = jax.lax.Precision.HIGHEST


def inner(columns: jax.Array, other: jax.Array) -> jax.Array:
    """The columns' inner products with one vector, `[τ]`, or with other columns, `[τ, τ]`."""
    axes = tuple(range(columns.ndim - 1))
    return jnp.tensordot(columns, other, (axes, axes), precision=_EXACT)


def combine(columns: jax.Array, weights: jax.Array) -> jax.Array:
    """The columns times a vector `[τ]`, or times a matrix `[τ, τ]`."""
    return jnp.tensordot(columns, weights, 1, precision=_EXACT)


def with_last(columns: jax.Array, last: jax.typing.ArrayLike) -> jax.Array:
    """The columns with the last one replaced."""
    slots = columns.shape[-1]
    return jnp.where(jnp.arange(slots) == slots - 1, jnp.expand_dims(last, -1), columns)
