"""Runs a function over a leaf's blocks, a bounded number at a time.

Take a leaf of shape `[40, 6]`, with blocks of 4 along its first axis, on 2 devices, and a limit of 24 blocks.

1. Its blocks form a grid of 10 × 6.
2. Each axis of the grid is split in two, (shard, position), and the block's own axis is kept beside the first:
   `[2, 5, 4, 2, 3]`. However the leaf is sharded, a device then holds whole entries of the shard axes.
3. A chunk takes all shards and a window of the positions. A window of 2 × 3 makes it `[2, 2, 4, 2, 3]`: 24 blocks.
4. The function gets the chunk with its shards first, its positions as one axis, and the block's axis last:
   `[2, 2, 6, 4]`.
5. Three chunks cover the five positions, and the last overlaps the one before it. Their results are pasted together.

No shard axis is ever merged with another axis, and every device has an equal share of every chunk. So a sharded leaf
needs no communication.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.trees import PyTree
from adablock_optax._src.execution import sharding

Entry = TypeVar("Entry")

MOST_SHARES = 16
"""The most devices for which a chunk grows. A leaf that the mesh replicates has its whole chunk on every device."""


def map_split_blocks(function: Callable[[PyTree], PyTree], arrays: PyTree, size: int, axis: int, limit: int) -> PyTree:
    """`map_blocks` with a limit for each device, on a leaf that the compiler may split in a way that we cannot see.

    With no mesh the leaf is most likely on one device, so the limit does not grow with their number.
    """
    first = sharding.first_array(arrays)
    devices = sharding.auto_devices(first)
    shares = min(devices, MOST_SHARES) if sharding.on_auto_mesh(first) else 1
    return map_blocks(function, arrays, size, axis, shares * limit, devices)


def map_blocks(
    function: Callable[[PyTree], PyTree], arrays: PyTree, size: int, axis: int, limit: int, devices: int = 1
) -> PyTree:
    """Applies `function` to about `limit` blocks at a time.

    Args:
        function: From arrays shaped `[*batch, block, ...]` to others shaped so.
        arrays: A pytree. The first array has the leaf's shape, and the rest may have more axes after it.
        size: The block size. A shorter last block gets a loop of its own.
        axis: The axis along which blocks run.
        limit: The most blocks in a chunk, where `devices` allows.
        devices: Every chunk is spread evenly over this many shards of any axis.
    """
    shape = sharding.first_array(arrays).shape
    end_of_whole_blocks = shape[axis] - shape[axis] % size
    whole, short = range(end_of_whole_blocks), range(end_of_whole_blocks, shape[axis])
    parts = [
        _map_grid(function, arrays, _Grid.of(shape, axis, rows, own_size, limit, devices))
        for rows, own_size in [(whole, size), (short, len(short))]
        if rows
    ]
    return jax.tree.map(lambda *pieces: jnp.concatenate(pieces, axis), *parts)


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Blocks of one size, and how they are cut into chunks. The examples are those of this module's docstring.

    Attributes:
        axis: The leaf's axis along which blocks run: 0.
        rows: The part of that axis that these blocks cover: `range(40)`.
        size: The block size: 4.
        shards: For each of the leaf's axes, the length of its shard axis: `[2, 2]`.
        positions: Likewise, the length of its position axis: `[5, 3]`.
        window: Likewise, how many positions a chunk takes: `[2, 3]`.
    """

    axis: int
    rows: range
    size: int
    shards: Sequence[int]
    positions: Sequence[int]
    window: Sequence[int]

    @classmethod
    def of(cls, shape: Sequence[int], axis: int, rows: range, size: int, limit: int, devices: int) -> "_Grid":
        blocks = [len(rows) // size if index == axis else length for index, length in enumerate(shape)]
        shards = [math.gcd(count, devices) for count in blocks]
        positions = [count // own for count, own in zip(blocks, shards, strict=True)]
        return cls(axis, rows, size, shards, positions, _window(positions, limit // math.prod(shards)))

    @property
    def chunks(self) -> list[int]:
        """How many windows it takes to cover each axis: `[3, 1]`."""
        return [math.ceil(length / extent) for length, extent in zip(self.positions, self.window, strict=True)]

    @property
    def block_axis(self) -> int:
        """Where a split array has the block's own axis: 2."""
        return 2 * self.axis + 2

    @property
    def split_rank(self) -> int:
        """How many axes the leaf has once it is split: 5."""
        return 2 * len(self.shards) + 1

    def _in_split_order(self, shards: Sequence[Entry], positions: Sequence[Entry], block: Entry) -> list[Entry]:
        """One entry for each axis of a split array."""
        pairs = [entry for pair in zip(shards, positions, strict=True) for entry in pair]
        return [*pairs[: self.block_axis], block, *pairs[self.block_axis :]]

    def split(self, array: jax.Array) -> jax.Array:
        """From `[40, 6, ...]` to `[2, 5, 4, 2, 3, ...]`."""
        array = jax.lax.slice_in_dim(array, self.rows.start, self.rows.stop, axis=self.axis)
        further_axes = array.shape[len(self.shards) :]
        return array.reshape(*self._in_split_order(self.shards, self.positions, self.size), *further_axes)

    def join(self, array: jax.Array) -> jax.Array:
        """The inverse of `split`."""
        shape = [shards * positions for shards, positions in zip(self.shards, self.positions, strict=True)]
        shape[self.axis] *= self.size
        return array.reshape(*shape, *array.shape[self.split_rank :])

    @property
    def _places_in_a_chunk(self) -> list[int]:
        """Where each axis of a split array goes, before the positions are merged: `[0, 2, 4, 1, 3]`."""
        rank = len(self.shards)
        return self._in_split_order(range(rank), range(rank, 2 * rank), 2 * rank)

    def _corner(self, chunk: jax.Array, rank: int) -> list[jax.Array]:
        """Where a chunk starts in a split array. JAX moves a window back that would reach past the end."""
        zero = jnp.zeros_like(chunk)  # All of a slice's indices must have one dtype.
        place = jnp.unravel_index(chunk, self.chunks)
        starts = [index * extent for index, extent in zip(place, self.window, strict=True)]
        return self._in_split_order([zero] * len(starts), starts, zero) + [zero] * (rank - self.split_rank)

    def cut(self, array: jax.Array, chunk: jax.Array) -> jax.Array:
        """One chunk of a split array, as the function gets it: `[2, 2, 6, 4, ...]`."""
        further_axes = array.shape[self.split_rank :]
        extents = [*self._in_split_order(self.shards, self.window, self.size), *further_axes]
        part = jax.lax.dynamic_slice(array, self._corner(chunk, array.ndim), extents)
        part = jnp.moveaxis(part, range(self.split_rank), self._places_in_a_chunk)
        return part.reshape(*self.shards, -1, self.size, *further_axes)

    def uncut(self, part: jax.Array) -> jax.Array:
        """Gives a chunk the axes of a split array again."""
        part = part.reshape(*self.shards, *self.window, *part.shape[len(self.shards) + 1 :])
        return jnp.moveaxis(part, self._places_in_a_chunk, range(self.split_rank))

    def paste(self, array: jax.Array, part: jax.Array, chunk: jax.Array) -> jax.Array:
        """The split array with one chunk replaced."""
        return jax.lax.dynamic_update_slice(array, self.uncut(part), self._corner(chunk, array.ndim))


def _window(positions: Sequence[int], limit: int) -> list[int]:
    """A chunk's extent along each axis: all of the last axes, and an even share of the one before."""
    window = []
    for length in reversed(positions):
        chunks = math.ceil(length / max(1, limit))
        window.append(math.ceil(length / chunks))
        limit //= window[-1]
    return window[::-1]


def _map_grid(function: Callable[[PyTree], PyTree], arrays: PyTree, grid: _Grid) -> PyTree:
    def results_of(chunk: jax.Array) -> PyTree:
        return function(jax.tree.map(lambda array: grid.cut(grid.split(array), chunk), arrays))

    def fill_in(chunk: jax.Array, results: PyTree) -> PyTree:
        return jax.tree.map(lambda array, part: grid.paste(array, part, chunk), results, results_of(chunk))

    count = math.prod(grid.chunks)
    if count == 1:
        results = jax.tree.map(grid.uncut, results_of(jnp.array(0)))
    else:
        leaf = grid.split(sharding.first_array(arrays))
        parts = jax.eval_shape(lambda: jax.tree.map(grid.uncut, results_of(jnp.array(0))))
        empty = jax.tree.map(lambda part: _zeros_for(part, leaf), parts)
        results = jax.lax.fori_loop(0, count, fill_in, empty)
    return jax.tree.map(grid.join, results)


def _zeros_for(part: jax.ShapeDtypeStruct, leaf: jax.Array) -> jax.Array:
    """Room for all chunks of a result. It is made from the split leaf, so that it is sharded as that is."""
    zeros = jnp.zeros_like(leaf, part.dtype)
    return jax.lax.broadcast_in_dim(zeros, leaf.shape + part.shape[leaf.ndim :], range(leaf.ndim))
