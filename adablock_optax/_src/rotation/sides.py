"""Which sides of which leaves are rotated, and how a leaf is seen as a stack of matrices."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from adablock_optax._src.axes.roles import Axes, Matrix, Role
from adablock_optax._src.basics import checks, messages, trees
from adablock_optax._src.partitions import guesses

SidesName: TypeAlias = Literal["outputs", "inputs", "both"]

DEFAULT_MAX_SIZE = 1024
MOST_RATIO = 9
"""A side may be this many times as long as the other, as the inputs of a 3 × 3 convolution are. Its two matrices
then hold 18 floats a weight, like blocks of 32."""
ALWAYS_FITS = 64
"""A side that is no longer than this costs 33 kB at most, however thin its matrix is."""
INPUTS, OUTPUTS = -2, -1
"""Where the two sides lie in a stack of matrices."""


class Side(NamedTuple):
    """A rotated side. Its `key` in the state names the leaf's axes that form it, as in "inputs_0_1_2"."""

    key: str
    axis: int
    size: int

    @property
    def name(self) -> str:
        """Either "inputs" or "outputs"."""
        return self.key.partition("_")[0]


@dataclasses.dataclass(frozen=True)
class Frame:
    """One leaf, as a stack of matrices `[*stack, inputs, outputs]`.

    A kernel `[3, 3, 4, 16]` whose outputs are in 2 groups is cut into `[3, 3, 4, 2, 8]`. The groups then go first, and
    the inputs are merged, which gives `[2, 36, 8]`.

    Attributes:
        shape: The leaf's.
        role: Its axes, none of which is negative.
        sides: Those that are rotated.
    """

    shape: tuple[int, ...]
    role: Matrix
    sides: tuple[Side, ...]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The lengths of the axes that are on neither side, and then the number of groups."""
        return (*(self.shape[axis] for axis in self.role.stack), *self.role.groups[1:])

    def floats(self) -> int:
        """The size of the state: each side's Gram matrix and basis, and their one scale."""
        return math.prod(self.stack_shape) * (1 + sum(2 * side.size**2 for side in self.sides))

    def as_matrices(self, leaf: jax.Array) -> jax.Array:
        """From the leaf's shape to `[*stack, inputs, outputs]`."""
        cut_shape, order = self._cut()
        return leaf.reshape(cut_shape).transpose(order).reshape(*self.stack_shape, *_lengths(self.role, self.shape))

    def as_leaf(self, matrices: jax.Array) -> jax.Array:
        """The inverse of `as_matrices`."""
        cut_shape, order = self._cut()
        return matrices.reshape([cut_shape[axis] for axis in order]).transpose(np.argsort(order)).reshape(self.shape)

    def _cut(self) -> tuple[tuple[int, ...], list[int]]:
        """The shape with an axis for any groups, and its axes in the order stack, groups, inputs, outputs."""
        stack, sides = self.role.stack, self.role.inputs + self.role.outputs
        if not self.role.groups:
            return self.shape, [*stack, *sides]
        cut, count = self.role.groups
        shape = (*self.shape[:cut], count, self.shape[cut] // count, *self.shape[cut + 1 :])
        return shape, [*(axis + (axis > cut) for axis in stack), cut, *(axis + (axis >= cut) for axis in sides)]


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `rotate` that settle which sides it rotates."""

    sides: SidesName
    max_size: int
    axes: Axes | None

    @classmethod
    def checked(
        cls, sides: SidesName, max_size: int, axes: Mapping[str, Role] | None, name: str = "sides"
    ) -> "Request":
        """From the arguments as the user gave them. `name` is what the user calls `sides`."""
        if not isinstance(sides, str) or sides not in ("outputs", "inputs", "both"):
            raise ValueError(f"`{name}` must be 'outputs', 'inputs' or 'both', got {messages.shown(sides)}.")
        return cls(sides, checks.static_int("max_size", max_size, 1), None if axes is None else Axes(axes))

    def frames(self, tree: trees.PyTree) -> dict[trees.Path, Frame]:
        """Those of the leaves that are rotated. The others pass through."""
        frames = {path: self._frame(path, trees.shape_of(leaf)) for path, leaf in trees.leaves_by_path(tree).items()}
        return {path: frame for path, frame in frames.items() if frame}

    def _frame(self, path: trees.Path, shape: tuple[int, ...]) -> Frame | None:
        role = guesses.matrix(path, shape) if self.axes is None else self.axes.role_of(path, shape)
        if not isinstance(role, Matrix) or 0 in shape:
            return None
        role, sides = _spelled_out(role, len(shape)), []
        lengths = _lengths(role, shape)
        longest = min(self.max_size, max(ALWAYS_FITS, MOST_RATIO * min(lengths)))
        for name, axis, own in (("inputs", INPUTS, role.inputs), ("outputs", OUTPUTS, role.outputs)):
            if self.sides in (name, "both") and 1 < lengths[axis] <= longest:
                sides.append(Side("_".join([name, *map(str, own)]), axis, lengths[axis]))
        return Frame(shape, role, tuple(sides)) if sides else None


def _lengths(role: Matrix, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The numbers of inputs and of outputs in one matrix."""
    return tuple(math.prod(role.group_shape(shape)[axis] for axis in side) for side in (role.inputs, role.outputs))


def _spelled_out(role: Matrix, rank: int) -> Matrix:
    """The role with no negative axis, and with every other axis in its stack."""
    inputs, outputs = (sorted(axis % rank for axis in side) for side in (role.inputs, role.outputs))
    stack = [axis for axis in range(rank) if axis not in inputs + outputs]
    return Matrix(inputs, outputs, stack, groups=(role.groups[0] % rank, role.groups[1]) if role.groups else ())
