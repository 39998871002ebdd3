"""Rules: how one leaf splits into blocks."""

import abc
import dataclasses
import math

import jax
import numpy as np

from adablock_optax._src.basics import checks
from adablock_optax._src.partitions.layouts import Labelled, Layout, Runs


class Rule(abc.ABC):
    """How one leaf splits into blocks. Rules are frozen and hashable."""

    @abc.abstractmethod
    def layout(self, shape: tuple[int, ...]) -> Layout:
        """The blocks of a leaf of this shape. Raises `ValueError` if the rule does not suit it."""


@dataclasses.dataclass(frozen=True)
class Diagonal(Rule):
    """Every coordinate is its own block, as in Adam."""

    def layout(self, shape: tuple[int, ...]) -> Layout:
        """The diagonal layout."""
        return Layout(shape)


@dataclasses.dataclass(frozen=True)
class Blocks(Rule):
    """Runs of `size` consecutive coordinates along `axis`.

    The size need not divide anything: a shorter last run is a smaller block.

    Args:
        size: The block size, or None for the whole run.
        axis: An axis, or a tuple of axes that are flattened in the order given.

    Examples:
        >>> ab.Blocks(4, axis=0).layout((10, 3)).count  # 4 + 4 + 2 rows, in each of 3 columns
        9
    """

    size: int | None
    axis: int | tuple[int, ...]

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", checks.static_int("size", self.size, 1))
        if isinstance(self.axis, tuple | list):
            if not self.axis:
                raise ValueError("`axis` must name at least one axis, got ().")
            object.__setattr__(self, "axis", tuple(checks.static_int("axis", axis) for axis in self.axis))
        else:
            object.__setattr__(self, "axis", checks.static_int("axis", self.axis))

    def layout(self, shape: tuple[int, ...]) -> Layout:
        """The runs, on the fewest axes that give the same blocks."""
        given = self.axis if isinstance(self.axis, tuple) else (self.axis,)
        for axis in given:
            if not -len(shape) <= axis < len(shape):
                raise ValueError(f"axis {axis} is out of range")
        axes = [axis % len(shape) for axis in given]
        if len(set(axes)) < len(axes):
            raise ValueError(f"axis {self.axis} names an axis twice")
        run = math.prod(shape[axis] for axis in axes)
        size = min(self.size or run, run)
        if size == 1 or 0 in shape:
            return Layout(shape)
        while math.prod(shape[axis] for axis in axes[1:]) % size == 0:
            del axes[0]
        return Runs(shape, size, tuple(axis for axis in axes if shape[axis] > 1))


@dataclasses.dataclass(frozen=True)
class Full(Rule):
    """The whole leaf is one block: full-matrix Adam. A leaf of d weights, at most 8,192, keeps about d²/2 floats."""

    def layout(self, shape: tuple[int, ...]) -> Layout:
        """One run over all axes."""
        return Blocks(None, tuple(range(len(shape)))).layout(shape) if shape else Layout(shape)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Groups(Rule):
    """Any partition: coordinates with equal labels form a block.

    Under `optax.flatten` the model is one leaf, so groups can span layers. The state is sized for the largest
    group, each distinct group size is compiled apart, and the solve is not split across devices.

    Args:
        labels: An integer array of the leaf's shape.

    Examples:
        >>> ab.Groups([[0, 0, 1], [1, 0, 2]])
        Groups(3 groups of up to 3)
    """

    _layout: Labelled

    def __init__(self, labels: jax.typing.ArrayLike | list) -> None:
        if checks.is_traced(labels):
            raise TypeError("`labels` fixes shapes, so it cannot be traced. Build it with NumPy, or outside jit.")
        array = np.asarray(labels)
        if not np.issubdtype(array.dtype, np.integer):
            raise TypeError(f"`labels` must be an integer array, got {array.dtype}.")
        object.__setattr__(self, "_layout", Labelled.of(array))

    def __repr__(self) -> str:
        return f"Groups({self._layout.count} groups of up to {self._layout.size})"

    def layout(self, shape: tuple[int, ...]) -> Layout:
        """The labelled blocks."""
        if shape != self._layout.shape:
            raise ValueError(f"`labels` has shape {self._layout.shape}")
        return self._layout if self._layout.size > 1 else Layout(shape)
