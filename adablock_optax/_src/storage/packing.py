"""The stored form of V.

V is kept as `param.shape + (slots,)`. Slot k of the coordinate at position i of a block of r coordinates holds
V[i, (i + k) mod r], so r // 2 + 1 slots cover the symmetric matrix, and slot 0 is Adam's second moment.
"""

import jax
import jax.numpy as jnp


def slots_for(size: int) -> int:
    """The length of V's last axis, where the largest block has `size` coordinates."""
    return size // 2 + 1


def is_variance(packed: jax.Array) -> jax.Array:
    """Which of V's entries are in slot 0."""
    return jax.lax.broadcasted_iota(jnp.int32, (*[1] * (packed.ndim - 1), packed.shape[-1]), packed.ndim - 1) == 0


def unpack(blocks: jax.Array) -> jax.Array:
    """From `[..., r, slots]` to symmetric matrices `[..., r, r]`."""
    *batch, size, slots = blocks.shape
    row, column = jnp.arange(size)[:, None], jnp.arange(size)
    first, last = jnp.minimum(row, column), jnp.maximum(row, column)
    gap = last - first
    index = jnp.where(gap <= size // 2, first * slots + gap, last * slots + size - gap)
    return jnp.take(blocks.reshape(*batch, size * slots), index, axis=-1, mode="clip")


def pack(matrix: jax.Array, slots: int) -> jax.Array:
    """From symmetric matrices `[..., r, r]` to `[..., r, slots]`."""
    *batch, size, _ = matrix.shape
    row = jnp.arange(size)[:, None]
    index = row * size + (row + jnp.arange(slots)) % size
    return jnp.take(matrix.reshape(*batch, size * size), index, axis=-1, mode="clip")
