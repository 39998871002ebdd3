"""The stored form of V.

V is kept as `param.shape + (slots,)`. Slot k of the coordinate at position i of a block of r coordinates holds
V[i, (i + k) mod r], so r // 2 + 1 slots cover the symmetric matrix, and slot 0 is Adam's second moment.
"""

import jax
import jax.numpy as jnp


def partners(vector: jax.Array, scalars: tuple[()], size: int, axis: int, *, slots: int) -> jax.Array:
    """The kernel that gives, for each slot, the coordinate that it pairs with: g gᵀ is `g[..., None] * partners`.

    XLA fuses this gather into V's update. Stacking rolled copies instead is over ten times slower on a CPU.
    """
    if size == 1:
        return jnp.broadcast_to(vector[..., None], (*vector.shape, slots))
    run = vector.shape[axis]
    whole = run - run % size
    parts = [
        _partners_in_equal_blocks(jax.lax.slice_in_dim(vector, start, stop, axis=axis), length, axis, slots)
        for start, stop, length in [(0, whole, size), (whole, run, run - whole)]
        if stop > start
    ]
    return jnp.concatenate(parts, axis)


def _partners_in_equal_blocks(vector: jax.Array, size: int, axis: int, slots: int) -> jax.Array:
    """Gathers within each block, which leaves the axis of blocks free to be sharded.

    In blocks of 4 on axis 0, `[8, 5]` becomes `[2, 4, 5]`, is gathered to `[2, 4, 3, 5]`, and ends as `[8, 5, 3]`.
    """
    index = (jnp.arange(size)[:, None] + jnp.arange(slots)[None, :]) % size
    blocks = vector.reshape(*vector.shape[:axis], -1, size, *vector.shape[axis + 1 :])
    gathered = jnp.take(blocks, index, axis=axis + 1, mode="clip")
    return jnp.moveaxis(gathered, axis + 2, -1).reshape(*vector.shape, slots)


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
