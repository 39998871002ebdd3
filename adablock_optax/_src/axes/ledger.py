"""Records every use of every leaf in a forward pass, and settles each leaf's role from them."""

import collections
import enum
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from adablock_optax._src.axes.roles import Elementwise, Lookup, Matrix, Role, Unclear
from adablock_optax._src.axes.tracks import Shape, Stage, Track


class Evidence(enum.IntEnum):
    """How much a use says about its leaf. Only a leaf's strongest uses count."""

    ELEMENTWISE = 0  # As in weight decay, which says nothing against another use.
    LOST = 1  # It went into an operation that is not known here.
    BACKWARD = 2  # In a gradient that the function itself takes, where inputs and outputs trade places.
    WITH_A_WEIGHT = 3  # Multiplied by another weight, with no sign of which side the data enters.
    AS_A_FACTOR = 4  # Its product with another weight was applied to the data.
    DIRECT = 5  # It was applied to the data.
    LOOKUP = 6  # A table stays one when it is also the output layer.


class Use(NamedTuple):
    """One thing done with a leaf. `site` tells one product from another."""

    leaf: int
    evidence: Evidence
    role: Role
    site: Hashable = None


class Ledger:
    """Each use gets one bit of an int, so that a set of them is cheap to carry through a large jaxpr.

    Attributes:
        shapes: The leaves'.
        hidden: The uses whose results went on into another layer, and so are not output layers.
        kept_apart: For each leaf, the axes that looked like outputs until the model took the result apart along them,
            or a later layer had a matrix for each index.
        query_layers: The leaves that looked like a factor of a layer, until they proved to map learned queries.
    """

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.shapes = shapes
        self.hidden = 0
        self.kept_apart: dict[int, set[int]] = collections.defaultdict(set)
        self.query_layers: set[int] = set()
        self._bits: dict[int, dict[Use, int]] = collections.defaultdict(dict)
        self._count = 0

    def record(self, use: Use) -> int:
        """The use's bit. A loop's body is walked several times, and gets the same bit each time."""
        known = self._bits[use.leaf]
        if use not in known:
            known[use], self._count = 1 << self._count, self._count + 1
        return known[use]

    def end(self, tracks: Iterable[Track], lost: str | None = None) -> int:
        """Records tracks that go no further, and returns their bits. `lost` says why a weight's role is unclear."""
        bits = 0
        for track in tracks:  # A track that has been through a product was recorded there.
            if track.stage == Stage.RESULT:
                self.kept_apart[track.leaf].update(self._indexed_away(track), track.singled_out)
            elif track.stage == Stage.ROWS:
                bits |= self.record(Use(track.leaf, Evidence.LOOKUP, Lookup(self._indexed_away(track))))
            elif track.stage == Stage.WEIGHT and lost and not track.repeated and self.long_axes(track.leaf):
                bits |= self.record(Use(track.leaf, Evidence.LOST, Unclear(lost)))
            elif track.stage == Stage.WEIGHT:
                bits |= self.record(Use(track.leaf, Evidence.ELEMENTWISE, Elementwise(self._indexed_away(track))))
        return bits

    def long_axes(self, leaf: int, among: Iterable[int] | None = None) -> tuple[int, ...]:
        """The leaf's axes that are longer than 1."""
        shape = self.shapes[leaf]
        return tuple(axis for axis in (range(len(shape)) if among is None else among) if shape[axis] > 1)

    def _indexed_away(self, track: Track) -> tuple[int, ...]:
        """The axes that a `scan` or an index has taken off, which are a stack's."""
        present = track.axes_in(range(len(track.dimensions))) + track.spent
        return tuple(axis for axis in self.long_axes(track.leaf) if axis not in present)

    def role(self, leaf: int, live: int) -> Role:
        """The leaf's role. `live` holds the uses that reach the function's result."""
        if 0 in self.shapes[leaf]:
            return Elementwise()
        bits = self._bits[leaf]
        uses = [use for use, bit in bits.items() if bit & live]
        if not uses:
            return Unclear("is unused: no gradient reaches it")
        if any(use.evidence == Evidence.BACKWARD for use in uses):
            uses = list(bits)  # A loss on derivatives alone may drop the forward pass's result.
        if leaf in self.query_layers:
            uses = [use for use in uses if use.evidence != Evidence.AS_A_FACTOR] or uses
        strongest = max(use.evidence for use in uses)
        uses = [use for use in uses if use.evidence == strongest]
        if unclear := [use.role for use in uses if isinstance(use.role, Unclear)]:
            return unclear[0]
        if matrices := [use.role for use in uses if isinstance(use.role, Matrix)]:
            return self._one_matrix(leaf, matrices, head=not any(bits[use] & self.hidden for use in uses))
        stack = sorted({axis for use in uses for axis in use.role.stack})
        return Lookup(stack) if strongest == Evidence.LOOKUP else Elementwise(stack)

    def _one_matrix(self, leaf: int, matrices: Sequence[Matrix], head: bool) -> Role:
        """The matrix on which the uses agree. An axis is an output only if it is one in all of them."""
        inputs = matrices[0].inputs
        for other in matrices:
            if set(self.long_axes(leaf, other.inputs)) != set(self.long_axes(leaf, inputs)):
                return Unclear(f"is used in conflicting ways: with inputs on axes {inputs}, and on {other.inputs}")
        outputs = set.intersection(*(set(matrix.outputs) for matrix in matrices))
        outputs = outputs - self.kept_apart[leaf] or outputs
        stack = [axis for axis in range(len(self.shapes[leaf])) if axis not in (*inputs, *outputs)]
        groups = (matrix.groups for matrix in matrices if matrix.groups and matrix.groups[0] not in stack)
        return Matrix(inputs, sorted(outputs), stack, head, max(groups, key=lambda own: own[1], default=()))
