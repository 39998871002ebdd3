"""Where the blocks of one leaf lie, and how to run a kernel over them."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from adablock_optax._src.basics.trees import PyTree
from adablock_optax._src.execution import explicit_axes
from adablock_optax._src.storage import packing, products

Kernel = Callable[[PyTree, PyTree, int, int], PyTree]
"""`(arrays, scalars, size, axis) -> results`, for blocks of `size` consecutive coordinates along `axis`.

The last block along the axis may be shorter. `arrays` and `results` are as in `execution/sharding.py`.
"""


@dataclasses.dataclass(frozen=True)
class Layout:
    """The blocks of a leaf of known shape. This base class is the diagonal layout.

    Attributes:
        shape: The leaf's shape.
        size: The size of the largest block.
    """

    shape: tuple[int, ...]
    size: int = 1

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes with which `apply` calls its kernel."""
        return (self.size,)

    @property
    def spanned(self) -> tuple[int, ...]:
        """The axes along which a block can reach. Along the others, the same blocks repeat."""
        return ()

    @property
    def slots(self) -> int:
        """The length of V's last axis."""
        return packing.slots_for(self.size)

    @property
    def count(self) -> int:
        """The number of blocks."""
        return math.prod(self.shape)

    @property
    def signature(self) -> str:
        """What the state's fingerprint covers. Part of the state format.

        It leaves out the shape, so that a shard of a leaf has the signature of the whole.
        """
        return "diagonal"

    def apply(self, kernel: Kernel, arrays: PyTree, scalars: PyTree) -> PyTree:
        """Runs the kernel over every block."""
        return kernel(arrays, scalars, 1, 0)

    def partners(self, vector: jax.Array) -> jax.Array:
        """For each of V's slots, the entry of `vector` that the slot pairs with its own coordinate's."""
        return vector[..., None]

    def lies_in_order(self, devices: int) -> bool:
        """Whether blocks are runs that `apply` need not move, however the leaf is split among so many devices."""
        return False


@dataclasses.dataclass(frozen=True)
class Runs(Layout):
    """Blocks of consecutive coordinates along `axes`, which are flattened in order."""

    axes: tuple[int, ...] = ()

    @property
    def spanned(self) -> tuple[int, ...]:
        """The axes along which a block can reach."""
        return self.axes

    @property
    def count(self) -> int:
        """The number of blocks."""
        run = math.prod(self.shape[axis] for axis in self.axes)
        return math.prod(self.shape) // run * math.ceil(run / self.size)

    @property
    def signature(self) -> str:
        """What the state's fingerprint covers."""
        return f"runs {self.size} along {' '.join(map(str, self.axes))}"

    def apply(self, kernel: Kernel, arrays: PyTree, scalars: PyTree) -> PyTree:
        """Runs the kernel over every block."""
        grain = [length if axis in self.axes else 1 for axis, length in enumerate(self.shape)]
        minor = math.prod(self.shape[axis] for axis in self.axes[1:])
        grain[self.axes[0]] = self.size // math.gcd(self.size, minor)
        start = min(self.axes)
        end = start + len(self.axes)
        together = tuple(range(start, end))

        def merge(array: jax.Array) -> jax.Array:
            array = jnp.moveaxis(array, self.axes, together)
            return array.reshape(*array.shape[:start], -1, *array.shape[end:])

        def split(array: jax.Array) -> jax.Array:
            lengths = (-1, *(self.shape[axis] for axis in self.axes[1:]))
            array = array.reshape(*array.shape[:start], *lengths, *array.shape[start + 1 :])
            return jnp.moveaxis(array, together, self.axes)

        def local(arrays: PyTree, scalars: PyTree) -> PyTree:
            return jax.tree.map(split, kernel(jax.tree.map(merge, arrays), scalars, self.size, start))

        return explicit_axes.on_each_shard(local, arrays, scalars, grain)

    def partners(self, vector: jax.Array) -> jax.Array:
        """For each of V's slots, the entry of `vector` that the slot pairs with its own coordinate's."""
        return self.apply(products.partners, vector, ())

    def lies_in_order(self, devices: int) -> bool:
        """Whether `apply` need not move the blocks, however the leaf is split among so many devices."""
        first, *others = self.axes
        if devices > 1:
            return not others and self.shape[first] % (self.size * devices) == 0
        return self.axes == tuple(range(first, first + len(self.axes)))


@dataclasses.dataclass(frozen=True)
class Labelled(Layout):
    """Any blocks at all.

    Attributes:
        digest: Identifies the grouping, whatever numbers labelled it.
        members: For each block size, the flat indices of those blocks' coordinates, `[blocks, size]`.
    """

    digest: str = ""
    members: tuple[np.ndarray, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, labels: np.ndarray) -> "Labelled":
        """Coordinates with equal labels form a block, in row-major order."""
        _, first, group, sizes = np.unique(labels.ravel(), return_index=True, return_inverse=True, return_counts=True)
        leader = first[group]
        order = np.argsort(leader, kind="stable")
        members = tuple(order[sizes[group[order]] == size].reshape(-1, size) for size in np.unique(sizes))
        digest = hashlib.sha256(leader.astype("<i8").tobytes()).hexdigest()
        return cls(labels.shape, int(sizes.max(initial=1)), digest, members)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes with which `apply` calls its kernel."""
        return tuple(blocks.shape[1] for blocks in self.members)

    @property
    def spanned(self) -> tuple[int, ...]:
        """The axes along which a block can reach."""
        return tuple(range(len(self.shape)))

    @property
    def count(self) -> int:
        """The number of blocks."""
        return sum(len(blocks) for blocks in self.members)

    @property
    def signature(self) -> str:
        """What the state's fingerprint covers."""
        return f"groups {self.digest}"

    def apply(self, kernel: Kernel, arrays: PyTree, scalars: PyTree) -> PyTree:
        """Gathers the blocks of each size, runs the kernel on them, and puts the results back."""
        positions = np.argsort(np.concatenate([blocks.ravel() for blocks in self.members]))

        def gather(arrays: PyTree, blocks: np.ndarray) -> PyTree:
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(self.shape) :])[blocks], arrays)

        def restore(*parts: jax.Array) -> jax.Array:
            rest = parts[0].shape[2:]
            return jnp.concatenate([part.reshape(-1, *rest) for part in parts])[positions].reshape(self.shape + rest)

        def local(arrays: PyTree, scalars: PyTree) -> PyTree:
            parts = [kernel(gather(arrays, blocks), scalars, blocks.shape[1], 1) for blocks in self.members]
            return jax.tree.map(restore, *parts)

        return explicit_axes.on_each_shard(local, arrays, scalars, grain=self.shape)

    def partners(self, vector: jax.Array) -> jax.Array:
        """Looks up each slot's partner in a ring: its block's indices, and then the first of them again.

        With 3 slots, the block (2, 5, 6, 9) has the ring (2, 5, 6, 9, 2, 5), and coordinate 6 the partners (6, 9, 2).
        """
        rings, starts, used = [], np.zeros(math.prod(self.shape), np.int32), 0
        for blocks in self.members:
            size = blocks.shape[1]
            ring = blocks[:, np.arange(size + self.slots - 1) % size]
            starts[blocks] = used + np.arange(ring.size).reshape(ring.shape)[:, :size]
            rings.append(ring.ravel())
            used += ring.size
        all_rings = np.concatenate(rings, dtype=np.int32)

        def local(vector: jax.Array, _: tuple[()]) -> jax.Array:
            window = functools.partial(jax.lax.dynamic_slice_in_dim, all_rings, slice_size=self.slots)
            return jnp.take(vector.ravel(), jax.vmap(window)(starts), mode="clip").reshape(*self.shape, self.slots)

        return explicit_axes.on_each_shard(local, vector, (), grain=self.shape)
