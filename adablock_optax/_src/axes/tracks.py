"""Where a leaf's axes lie in an array that was computed from it.

A kernel shaped `[64, 4, 16]` starts with its axes 0, 1 and 2 in the array's three dimensions. Reshaped to `[64, 64]`
and transposed, it has the parts `(axis 1, length 4), (axis 2, length 16)` in its first dimension, and axis 0 in its
second. A product that sums over the second dimension then shows that axis 0 holds the inputs.
"""

import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Part(NamedTuple):
    """A factor of one dimension's length, with the leaf's axes that vary along it. There may be none."""

    axes: tuple[int, ...]
    length: int


Dimension = tuple[Part, ...]
"""A dimension's parts, from the slowest to the fastest."""


class Stage(enum.Enum):
    """What has become of the leaf so far."""

    WEIGHT = "It has only been moved, cast or scaled."
    ROWS = "Rows were picked from it. It is a table, unless they turn out to be whole matrices, as experts are."
    FACTOR = "It was multiplied by another weight, as in LoRA. What their product does is yet to be seen."
    RESULT = "It has been applied to the data. Its outputs are followed, in case some prove to be experts."


@dataclasses.dataclass(frozen=True)
class Track:
    """One leaf in one array.

    Attributes:
        leaf: The leaf's index.
        dimensions: One for each of the array's.
        spent: The leaf's axes that were indexed (ROWS), or summed against another weight (FACTOR).
        repeated: Whether it has been broadcast, as a bias is and a kernel seldom is.
    """

    leaf: int
    dimensions: tuple[Dimension, ...]
    stage: Stage = Stage.WEIGHT
    spent: tuple[int, ...] = ()
    repeated: bool = False

    @classmethod
    def start(cls, leaf: int, shape: Shape) -> "Track":
        """The track of the leaf in itself."""
        return cls(leaf, tuple((Part((axis,), length),) for axis, length in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        """The array's."""
        return tuple(math.prod(part.length for part in parts) for parts in self.dimensions)

    def axes_in(self, dimensions: Iterable[int]) -> tuple[int, ...]:
        """The leaf's axes that lie in these dimensions, in their order."""
        return _axes_of(part for dimension in dimensions for part in self.dimensions[dimension])

    def with_dimensions(self, dimensions: Iterable[Dimension]) -> "Track":
        """The same track in an array with these dimensions."""
        return dataclasses.replace(self, dimensions=tuple(dimensions))

    def moved(self, sources: Iterable[int | None], shape: Shape) -> "Track":
        """The track in an array whose dimension i is all, some or more of our dimension `sources[i]`, or is new."""

        def dimension(source: int | None, length: int) -> Dimension:
            if source is not None and self.shape[source] == length:
                return self.dimensions[source]
            return (Part(() if source is None else self.axes_in([source]), length),)

        return self.with_dimensions(map(dimension, sources, shape))

    def resized(self, shape: Shape) -> "Track":
        """The track after a slice, a pad or the like, which keep every dimension's meaning."""
        return self.moved(range(len(shape)), shape)

    def broadcast(self, places: Sequence[int], shape: Shape) -> "Track":
        """The track after our dimension i has become `places[i]` of an array of this shape."""
        sources = {place: source for source, place in enumerate(places) if self.shape[source] == shape[place]}
        grown = self.moved(map(sources.get, range(len(shape))), shape)
        return dataclasses.replace(grown, repeated=self.repeated or math.prod(shape) > math.prod(self.shape))

    def reshaped(self, shape: Shape) -> "Track":
        """The track after a reshape.

        Lay the parts end to end, and mark where each begins by the product of the lengths before it. `[6, 4]` has the
        marks 1, 6 and 24, and `[2, 12]` has 1, 2 and 24. So the new second dimension, from 2 to 24, takes a part of
        length 3 from the old first one, and all of the old second one.
        """
        if shape == self.shape:
            return self
        parts = [part for dimension in self.dimensions for part in dimension]
        spans = list(zip(parts, _spans(part.length for part in parts), strict=True))

        def dimension(start: int, stop: int) -> Dimension:
            overlaps = [(part, max(start, first), min(stop, last)) for part, (first, last) in spans]
            overlaps = [(part, first, last) for part, first, last in overlaps if first < last]
            if any(last % first for _, first, last in overlaps):  # As from [6, 4] to [4, 6], which mingles the axes.
                return (Part(_axes_of(part for part, _, _ in overlaps), stop // start),)
            return tuple(Part(part.axes, last // first) for part, first, last in overlaps)

        return self.with_dimensions(itertools.starmap(dimension, _spans(shape)))


def _spans(lengths: Iterable[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(lengths, operator.mul, initial=1)))


def _axes_of(parts: Iterable[Part]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(axis for part in parts for axis in part.axes))


class Origin(enum.IntEnum):
    """How close an array is to the data. The result of several is the highest of theirs."""

    MADE = 0  # From literals, counters and random numbers.
    GIVEN = 1  # From the parameters, or from arrays that the function closes over.
    ARGUMENT = 2  # From the other arguments: data, but perhaps a frozen weight or a mask.
    ACTIVATION = 3  # It has been through a layer.


class Value(NamedTuple):
    """What is known of one array in the forward pass.

    Attributes:
        tracks: The leaves whose axes can still be found in it.
        uses: A bit for each use of a leaf, as the ledger numbers them, to which a gradient can flow back from here.
        one_hot: Whether it came from comparing indices, so that a product with it picks rows.
    """

    origin: Origin
    tracks: tuple[Track, ...] = ()
    uses: int = 0
    one_hot: bool = False


def joined(values: Sequence[Value]) -> Value:
    """The value that could be any of these."""
    origin, uses = Origin.MADE, 0
    for value in values:
        origin, uses = max(origin, value.origin), uses | value.uses
    tracks = tuple(dict.fromkeys(track for value in values for track in value.tracks))
    return Value(origin, tracks, uses, bool(values) and all(value.one_hot for value in values))
