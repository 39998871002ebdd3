"""Joins the leaves of one shape into one stack of matrices, so that they share every product.

Twelve kernels `[64, 10]` become `[12, 64, 10]`. Two scanned kernels `[6, 64, 10]` do too, with the two leaves'
matrices of each layer side by side, so that layers which are spread over devices stay where they are.
"""

import collections
import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from adablock_optax._src.basics import trees
from adablock_optax._src.execution import spreading, stacking
from adablock_optax._src.rotation import state
from adablock_optax._src.rotation.bases import Basis
from adablock_optax._src.rotation.sides import Frame, Side

Arrays = Mapping[trees.Path, jax.Array]


@dataclasses.dataclass(frozen=True)
class Stack:
    """The leaves at `paths`, which have one frame and whose gradients have one dtype."""

    frame: Frame
    gradient_dtype: np.dtype
    paths: tuple[trees.Path, ...]

    @property
    def dtype(self) -> np.dtype:
        """That of the arithmetic and the state."""
        return trees.state_dtype(self.gradient_dtype)

    @property
    def count(self) -> int:
        """The number of matrices in all the leaves."""
        return self.frame.count * len(self.paths)

    def matrices(self, leaves: Arrays) -> jax.Array:
        """From arrays that are shaped like the leaves, or have one slot besides, to `[count, inputs, outputs]`."""
        joined = self._joined(leaves).reshape(len(self.paths), *self.frame.shape)
        by_leaf = jax.vmap(self.frame.as_matrices, out_axes=1)(joined)
        return spreading.spread(by_leaf.reshape(self.count, *by_leaf.shape[2:]))

    def leaves(self, matrices: jax.Array, like: Arrays) -> dict[trees.Path, jax.Array]:
        """The inverse of `matrices`. Each leaf has the shape, the dtype and the sharding of its entry in `like`."""
        by_leaf = matrices.reshape(self.frame.count, len(self.paths), *matrices.shape[1:])
        return self._parted(jax.vmap(self.frame.as_leaf, in_axes=1)(by_leaf), like)

    def read(self, stored: Arrays, side: Side) -> tuple[Basis, jax.Array]:
        """One side's bases, and the level of each matrix, from the state's arrays."""
        rows = self._joined(stored).reshape(len(self.paths), self.frame.count, -1).swapaxes(0, 1)
        basis, level = state.unpacked(rows.reshape(self.count, -1), side)
        return jax.tree.map(spreading.spread, basis), level

    def written(self, basis: Basis, level: jax.Array, like: Arrays) -> dict[trees.Path, jax.Array]:
        """The inverse of `read`. `like` has the arrays that these replace."""
        rows = state.packed(basis, level, like[self.paths[0]].size // self.frame.count)
        by_leaf = rows.reshape(self.frame.count, len(self.paths), -1).swapaxes(0, 1)
        return self._parted(by_leaf, jax.tree.map(trees.widened, like))

    def own(self, arrays: Arrays) -> dict[trees.Path, jax.Array]:
        """Only those of this stack's leaves."""
        return {path: arrays[path] for path in self.paths}

    def _joined(self, arrays: Arrays) -> jax.Array:
        return stacking.stacked([spreading.entering(arrays[path]) for path in self.paths], self.dtype)

    def _parted(self, joined: jax.Array, like: Arrays) -> dict[trees.Path, jax.Array]:
        joined = joined.reshape(len(self.paths), *like[self.paths[0]].shape)
        parts = zip(self.paths, stacking.unstacked(joined), strict=True)
        return {path: spreading.gathered_like(part.astype(like[path].dtype), like[path]) for path, part in parts}


def stacks_of(frames: Mapping[trees.Path, Frame], gradients: Arrays) -> tuple[Stack, ...]:
    """Groups the rotated leaves."""
    groups = collections.defaultdict(list)
    for path, frame in frames.items():
        groups[frame, trees.float_dtype(path, gradients[path])].append(path)
    return tuple(Stack(*kind, tuple(paths)) for kind, paths in groups.items())
