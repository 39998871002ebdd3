"""Runs a function over a leaf's blocks, a bounded number at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def map_blocks(function: Callable[[Any], Any], arrays: Any, size: int, axis: int, limit: int, devices: int = 1) -> Any:
    """Applies `function` to about `limit` blocks at a time.

    Args:
        function: From arrays shaped `[*batch, block, ...]` to others shaped so.
        arrays: A pytree. The first array has the leaf's shape, and the rest may have more axes after it.
        size: The block size. A shorter last block gets a loop of its own.
        axis: The axis along which blocks run.
        limit: The most blocks in a chunk, where `devices` allows.
        devices: Every chunk is spread evenly over this many shards of any axis. Axes are never merged either,
            so a sharded leaf needs no communication.
    """
    run = jax.tree.leaves(arrays)[0].shape[axis]
    whole = run - run % size
    parts = [
        _map_equal_blocks(function, arrays, axis, range(start, stop), length, limit, devices)
        for start, stop, length in [(0, whole, size), (whole, run, run - whole)]
        if stop > start
    ]
    return jax.tree.map(lambda *pieces: jnp.concatenate(pieces, axis), *parts)


def _window(lengths: Sequence[int], limit: int) -> list[int]:
    """A chunk's extent along each axis: all of the last axes, and an even share of the one before."""
    window = []
    for length in reversed(lengths):
        steps = math.ceil(length / max(1, limit))
        window.append(math.ceil(length / steps))
        limit //= window[-1]
    return window[::-1]


def _map_equal_blocks(
    function: Callable[[Any], Any], arrays: Any, axis: int, rows: range, size: int, limit: int, devices: int
) -> Any:
    first = jax.tree.leaves(arrays)[0]
    counts = [len(rows) // size if index == axis else length for index, length in enumerate(first.shape)]
    shards = [math.gcd(count, devices) for count in counts]
    lengths = [count // n for count, n in zip(counts, shards, strict=True)]
    window = _window(lengths, limit // math.prod(shards))
    steps = [math.ceil(length / extent) for length, extent in zip(lengths, window, strict=True)]
    block_axis, last_axis = 2 * axis + 2, 2 * first.ndim

    def interleave(outer: Sequence[Any], inner: Sequence[Any], block: Any) -> list[Any]:
        """Each axis becomes two, (shard, position), and the block's own axis follows `axis`."""
        dims = [dim for pair in zip(outer, inner, strict=True) for dim in pair]
        return [*dims[:block_axis], block, *dims[block_axis:]]

    def view(array: jax.Array) -> jax.Array:
        array = jax.lax.slice_in_dim(array, rows.start, rows.stop, axis=axis)
        return array.reshape(*interleave(shards, lengths, size), *array.shape[first.ndim :])

    def corner(step: jax.Array) -> list[Any]:
        # Dynamic slices clamp their start, so an axis's last window overlaps the one before it.
        starts = [index * extent for index, extent in zip(jnp.unravel_index(step, steps), window, strict=True)]
        return interleave([0 * step] * first.ndim, starts, 0 * step)

    def chunk(step: jax.Array) -> Any:
        def cut(array: jax.Array) -> jax.Array:
            rest = array.shape[first.ndim :]
            starts, extents = [*corner(step), *[0 * step] * len(rest)], [*interleave(shards, window, size), *rest]
            return jnp.moveaxis(jax.lax.dynamic_slice(view(array), starts, extents), block_axis, last_axis)

        return jax.tree.map(lambda x: jnp.moveaxis(x, last_axis, block_axis), function(jax.tree.map(cut, arrays)))

    def fill(step: jax.Array, results: Any) -> Any:
        def paste(result: jax.Array, part: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice(result, part, [*corner(step), *[0 * step] * len(further_axes(part))])

        return jax.tree.map(paste, results, chunk(step))

    def further_axes(result: jax.Array) -> tuple[int, ...]:
        return result.shape[last_axis + 1 :]

    def zeros_for(part: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(view(first), part.dtype)
        return jax.lax.broadcast_in_dim(zeros, zeros.shape + further_axes(part), range(zeros.ndim))

    if math.prod(steps) == 1:
        results = chunk(jnp.array(0))
    else:
        empty = jax.tree.map(zeros_for, jax.eval_shape(chunk, 0))
        results = jax.lax.fori_loop(0, math.prod(steps), fill, empty)
    shape = (*first.shape[:axis], len(rows), *first.shape[axis + 1 :])
    return jax.tree.map(lambda x: x.reshape(shape + further_axes(x)), results)
