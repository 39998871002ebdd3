"""Which sides of which leaves are rotated, and in how many tiles."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from adablock_optax._src.axes import doubts, guesses
from adablock_optax._src.axes.matrices import Matrices
from adablock_optax._src.axes.roles import Axes, Matrix, Role
from adablock_optax._src.basics import checks, messages, trees

SidesName: TypeAlias = Literal["outputs", "inputs", "both"]

USUAL_TILE = 1024
"""With no `max_size`, a longer side is cut into tiles, unless that would make them shorter than the other side."""
MOST_RATIO = 9
"""A side may be this many times as long as the other, as the inputs of a 3 × 3 convolution are. Its two matrices
then hold 18 floats a weight, like blocks of 32."""
ALWAYS_FITS = 64**2
"""Bases with so few entries, over the leaf's whole stack, cost 33 kB at most, however thin their matrices are."""
INPUTS, OUTPUTS = -2, -1
"""Where the two sides lie in a stack of matrices."""
NAMES = {INPUTS: "inputs", OUTPUTS: "outputs"}
OTHER = {INPUTS: OUTPUTS, OUTPUTS: INPUTS}


class Side(NamedTuple):
    """A rotated side, which is cut into `tiles` with a basis each. 1,025 outputs in 2 tiles are padded to 2 × 513."""

    axis: int
    length: int
    tiles: int

    @property
    def tile_length(self) -> int:
        """The order of each basis."""
        return math.ceil(self.length / self.tiles)


@dataclasses.dataclass(frozen=True)
class Frame(Matrices):
    """A leaf's matrices, with those of their `sides` that are rotated."""

    sides: tuple[Side, ...] = ()

    def side(self, axis: int) -> Side | None:
        """The inputs or the outputs, if they are rotated."""
        return next((side for side in self.sides if side.axis == axis), None)

    @property
    def padded_lengths(self) -> tuple[int, ...]:
        """The numbers of inputs and of outputs, once the last tile of each rotated side is filled."""
        return tuple(side.tiles * side.tile_length if (side := self.side(x)) else self.lengths[x] for x in NAMES)

    def as_matrices(self, leaf: jax.Array) -> jax.Array:
        """From the leaf's shape to `[count, inputs, outputs]`, with zeros to fill each side's last tile."""
        matrices = super().as_matrices(leaf)
        missing = [padded - length for padded, length in zip(self.padded_lengths, self.lengths, strict=True)]
        return jnp.pad(matrices, [(0, 0), (0, missing[0]), (0, missing[1])]) if any(missing) else matrices

    def as_leaf(self, matrices: jax.Array) -> jax.Array:
        """The inverse of `as_matrices`."""
        inputs, outputs = self.lengths
        return super().as_leaf(matrices[:, :inputs, :outputs])


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `rotate` that settle which sides it rotates."""

    sides: SidesName
    max_size: int | None
    axes: Axes | None

    @classmethod
    def checked(
        cls, sides: SidesName, max_size: int | None, axes: Mapping[str, Role] | None, name: str = "sides"
    ) -> "Request":
        """From the arguments as the user gave them. `name` is what the user calls `sides`."""
        if not isinstance(sides, str) or sides not in ("outputs", "inputs", "both"):
            raise ValueError(f"`{name}` must be 'outputs', 'inputs' or 'both', got {messages.shown(sides)}.")
        max_size = None if max_size is None else checks.static_int("max_size", max_size, 1)
        return cls(sides, max_size, None if axes is None else Axes(axes))

    @property
    def wanted(self) -> list[int]:
        """`INPUTS`, `OUTPUTS` or both."""
        return [axis for axis, name in NAMES.items() if self.sides in (name, "both")]

    def frames(self, tree: trees.PyTree) -> dict[trees.Path, Frame]:
        """Those of the leaves that are rotated. The others pass through."""
        frames = {path: self.frame(path, trees.shape_of(leaf)) for path, leaf in trees.leaves_by_path(tree).items()}
        return {path: frame for path, frame in frames.items() if frame}

    def frame(self, path: trees.Path, shape: tuple[int, ...]) -> Frame | None:
        """None for a leaf that is not rotated."""
        role = guesses.matrix(path, shape) if self.axes is None else self.axes.role_of(path, shape)
        if not isinstance(role, Matrix) or 0 in shape:
            return None
        # With its axes in the leaf's order, a side has the same basis however its role is spelled.
        inputs, outputs = (tuple(sorted(axis % len(shape) for axis in side)) for side in (role.inputs, role.outputs))
        groups = (role.groups[0] % len(shape), role.groups[1]) if role.groups else ()
        frame, sides = Frame(shape, inputs, outputs, groups), []
        for axis in self.wanted:
            length, other = frame.lengths[axis], frame.lengths[OTHER[axis]]
            side = Side(axis, length, self._tiles(length, other))
            if side.tile_length > 1 and (length <= MOST_RATIO * other or frame.count * length**2 <= ALWAYS_FITS):
                sides.append(side)
        return dataclasses.replace(frame, sides=tuple(sides)) if sides else None

    def doubts(self, frames: Mapping[trees.Path, Frame]) -> dict[trees.Path, str]:
        """Why the sides of some of these leaves may have been guessed wrongly."""
        found = {path: doubts.about_axes(path, frame.shape) for path, frame in frames.items() if self.axes is None}
        return {path: doubt for path, doubt in found.items() if doubt}

    def _tiles(self, length: int, other: int) -> int:
        """By default, 3,072 beside 768 gives 3 tiles, 8,192 beside 2,048 gives 4, and a square is never cut."""
        if self.max_size is not None:
            return math.ceil(length / self.max_size)
        return max(1, min(math.ceil(length / USUAL_TILE), length // other))
