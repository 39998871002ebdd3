"""One leaf, seen as a stack of matrices. That is how Muon orthogonalizes it, and how a rotation turns it."""

import dataclasses
import math

import jax
import numpy as np

from adablock_optax._src.axes.roles import AxisList


@dataclasses.dataclass(frozen=True)
class Matrices:
    """A leaf as `[count, inputs, outputs]`.

    A kernel `[3, 3, 4, 16]` whose outputs are in 2 groups is cut into `[3, 3, 4, 2, 8]`. The groups then go first, and
    the inputs are merged, which gives `[2, 36, 8]`.

    Attributes:
        shape: The leaf's.
        inputs: The axes of one side.
        outputs: Those of the other. Every axis that is on neither side belongs to the stack.
        groups: `(axis, count)`, as in `Matrix`.
    """

    shape: tuple[int, ...]
    inputs: AxisList
    outputs: AxisList
    groups: tuple[int, ...] = ()

    def cut(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The shape with an axis of its own for any groups, and the axes of the inputs and of the outputs in that."""
        shape, rank = self.shape, len(self.shape)
        inputs, outputs = (tuple(axis % rank for axis in jax.tree.leaves(side)) for side in (self.inputs, self.outputs))
        if self.groups:
            place, count = self.groups[0] % rank, self.groups[1]
            shape = (*shape[:place], count, shape[place] // count, *shape[place + 1 :])
            inputs, outputs = (tuple(axis + (axis >= place) for axis in side) for side in (inputs, outputs))
        return shape, inputs, outputs

    @property
    def lengths(self) -> tuple[int, ...]:
        """The numbers of inputs and of outputs in one matrix."""
        shape, *sides = self.cut()
        return tuple(math.prod(shape[axis] for axis in side) for side in sides)

    @property
    def count(self) -> int:
        """The number of matrices: one for each group, and for each place along the axes that are on neither side."""
        return math.prod(self.shape) // math.prod(self.lengths)

    def as_matrices(self, leaf: jax.Array) -> jax.Array:
        """From the leaf's shape to `[count, inputs, outputs]`."""
        return leaf.reshape(self.cut()[0]).transpose(self._order()).reshape(self.count, *self.lengths)

    def as_leaf(self, matrices: jax.Array) -> jax.Array:
        """The inverse of `as_matrices`."""
        shape, order = self.cut()[0], self._order()
        return matrices.reshape([shape[axis] for axis in order]).transpose(np.argsort(order)).reshape(self.shape)

    def _order(self) -> list[int]:
        """The axes of the cut shape in the order stack, groups, inputs, outputs. Saved bases rely on it."""
        shape, inputs, outputs = self.cut()
        groups = [self.groups[0] % len(self.shape)] if self.groups else []
        last = [*groups, *inputs, *outputs]
        return [axis for axis in range(len(shape)) if axis not in last] + last
