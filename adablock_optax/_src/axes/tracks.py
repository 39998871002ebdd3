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
    """A factor of one dimension's length, with the leaf's axes that vary along it. There may be none.

    Where a reshape has split an axis into several parts, only the slowest `leads`.
    """

    axes: tuple[int, ...]
    length: int
    leads: bool = True


Dimension = tuple[Part, ...]
"""A dimension's parts, from the slowest to the fastest."""


class Stage(enum.Enum):
    """What has become of the leaf so far."""

    WEIGHT = "It has only been moved, cast or scaled."
    ROWS = "Rows were picked from it. It is a table, unless they turn out to be whole matrices, as experts are."
    FACTOR = "It was multiplied by another weight, as in LoRA. What their product does is yet to be seen."
    RESULT = "It has been applied to the data. Its outputs are followed, in case the model takes some of them apart."
    SCORES = "As a factor, it has met the data. Axis 0 now marks the data's rows, in case a softmax runs along them."


@dataclasses.dataclass(frozen=True)
class Track:
    """One leaf in one array.

    Attributes:
        leaf: The leaf's index.
        dimensions: One for each of the array's.
        spent: The leaf's axes that were indexed (ROWS), summed against another weight (FACTOR), or that are not among
            its outputs (RESULT).
        repeated: Whether it has been broadcast, as a bias is and a kernel seldom is.
        merged: Whether it has been added to another whole matrix, as LoRA's product is to the frozen weight.
        singled_out: The leaf's axes of which a slice has left one index.
    """

    leaf: int
    dimensions: tuple[Dimension, ...]
    stage: Stage = Stage.WEIGHT
    spent: tuple[int, ...] = ()
    repeated: bool = False
    merged: bool = False
    singled_out: frozenset[int] = frozenset()

    @classmethod
    def start(cls, leaf: int, shape: Shape) -> "Track":
        """The track of the leaf in itself."""
        return cls(leaf, tuple((Part((axis,), length),) for axis, length in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        """The array's."""
        return tuple(map(length_of, self.dimensions))

    @property
    def has_met_data(self) -> bool:
        """Whether the array is an activation, and no longer a weight."""
        return self.stage in (Stage.RESULT, Stage.SCORES)

    def parts_in(self, dimensions: Iterable[int]) -> Dimension:
        """The parts of these dimensions, end to end."""
        return tuple(part for dimension in dimensions for part in self.dimensions[dimension])

    def axes_in(self, dimensions: Iterable[int]) -> tuple[int, ...]:
        """The leaf's axes that lie in these dimensions, in their order."""
        return axes_of(self.parts_in(dimensions))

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
        """The track after a pad, a strided slice or the like, which keep every dimension's meaning."""
        return self.moved(range(len(shape)), shape)

    def sliced(self, shape: Shape) -> "Track":
        """The track in a slice of consecutive entries.

        Of a dimension with the parts `(axis 0, length 3), (axis 2, length 16)`, a slice of 16 holds only axis 2.
        """

        def within(parts: Dimension, length: int) -> Dimension:
            while 0 < length < length_of(parts) and len(parts) > 1 and length_of(parts[1:]) % length == 0:
                parts = parts[1:]
            return parts

        def varying(track: Track) -> set[int]:
            return set(axes_of(part for parts in track.dimensions for part in parts if part.length > 1))

        cut = self.with_dimensions(map(within, self.dimensions, shape)).resized(shape)
        return dataclasses.replace(cut, singled_out=self.singled_out | (varying(self) - varying(cut)))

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
        return self.with_dimensions(regrouped(self.parts_in(range(len(self.shape))), shape))


def regrouped(parts: Dimension, shape: Shape) -> list[Dimension]:
    """The parts, dealt out to dimensions of these lengths."""
    spans = list(zip(parts, _spans(part.length for part in parts), strict=True))

    def dimension(start: int, stop: int) -> Dimension:
        pieces, divides = [], True
        for part, (begins, ends) in spans:
            first, last = max(start, begins), min(stop, ends)
            if first < last:
                pieces.append(Part(part.axes, last // first, part.leads and first == begins))
                divides &= last % first == 0
        # A reshape from [6, 4] to [4, 6] does not divide the axes, but mingles them.
        return tuple(pieces) if divides else (Part(axes_of(pieces), stop // start),)

    return list(itertools.starmap(dimension, _spans(shape)))


def _spans(lengths: Iterable[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(lengths, operator.mul, initial=1)))


def length_of(parts: Iterable[Part]) -> int:
    """The length of a dimension that has these parts."""
    return math.prod(part.length for part in parts)


def axes_of(parts: Iterable[Part]) -> tuple[int, ...]:
    """The leaf's axes that vary along these parts, in their order."""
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
