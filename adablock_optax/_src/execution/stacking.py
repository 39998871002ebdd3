"""Stacks many arrays and takes them apart, with little code for XLA to compile."""

import math

import jax
import jax.numpy as jnp

from adablock_optax._src.execution import sharding

FEWEST_SHARING_A_KERNEL = 16


def stacked(arrays: list[jax.Array], dtype: jax.typing.DTypeLike) -> jax.Array:
    """What `jnp.stack` gives."""
    is_long = _is_long(len(arrays), arrays[0])
    if sharding.auto_devices(arrays[0]) > 1 and not is_long:  # Flattening would gather a sharded array.
        return jnp.stack(arrays, dtype=dtype)
    # A CPU copies flat arrays several times faster than those with a short last axis.
    flat = jax.lax.concatenate([jax.lax.reshape(array, (array.size,)).astype(dtype) for array in arrays], 0)
    return (_worked_out(flat) if is_long else flat).reshape(len(arrays), *arrays[0].shape)


def unstacked(stack: jax.Array) -> list[jax.Array]:
    """What `jnp.unstack` gives."""
    if not _is_long(len(stack), stack):
        return list(jnp.unstack(stack))
    base = math.ceil(math.sqrt(len(stack)))  # Two digits of this base keep the loop that makes them short.
    stack, digits = _worked_out(stack), opaque_indices(base)
    return [_at(stack, base, digits[index // base], digits[index % base]) for index in range(len(stack))]


def _is_long(count: int, example: jax.Array) -> bool:
    """Whether so many arrays share one kernel. Not on a mesh, where a slice at an unknown index would gather them."""
    return count >= FEWEST_SHARING_A_KERNEL and not sharding.on_auto_mesh(example)


def _worked_out(stack: jax.Array) -> jax.Array:
    """The same array. XLA would compile all that leads up to it again for each reader, but it stops at a loop.

    The loop has two turns, each of which writes one entry back in place. Unlike `stored`, it needs no conditional.
    """

    def rewrite(flat: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        entry = jax.lax.optimization_barrier(jax.lax.dynamic_slice_in_dim(flat, index, 1))
        return jax.lax.dynamic_update_slice_in_dim(flat, entry, index, 0), None

    return jax.lax.scan(rewrite, stack.ravel(), jnp.arange(2, dtype=jnp.uint32))[0].reshape(stack.shape)


@jax.jit(static_argnums=1)
def _at(stack: jax.Array, base: int, high: jax.Array, low: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, base * high + low, keepdims=False)


def opaque_indices(count: int) -> list[jax.Array]:
    """The numbers from 0 to `count - 1`, in a form whose values XLA does not know while it compiles.

    XLA compiles a separate kernel for each slice at a known index, and one kernel for all slices at unknown indices.
    It does not work out what a loop returns, so the numbers pass through a queue in a loop.
    """

    def push(queue: list[jax.Array], number: jax.Array) -> tuple[list[jax.Array], None]:
        return [*queue[1:], number], None

    return jax.lax.scan(push, [jnp.uint32(0)] * count, jnp.arange(count, dtype=jnp.uint32))[0]
