"""Reads the roles of leaves from the products that they enter: dots, ragged dots and convolutions."""

import dataclasses
import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from adablock_optax._src.axes.ledger import Evidence, Ledger, Use
from adablock_optax._src.axes.moves import picked, shape_of
from adablock_optax._src.axes.roles import Matrix, Unclear
from adablock_optax._src.axes.sides import Side, sides_of
from adablock_optax._src.axes.tracks import (
    Dimension,
    Origin,
    Part,
    Shape,
    Stage,
    Track,
    Value,
    axes_of,
    joined,
    length_of,
)

MAY_MAP_QUERIES = Unclear("may map learned queries, or be a factor of a layer, with its inputs on the other side")


def _matrix(shape: Shape, inputs: Dimension, outputs: Dimension, shared: Dimension) -> Matrix | Unclear:
    """The role of a leaf of this shape, from where its parts lie in a product.

    A `[4, 1, 16]` kernel in a convolution of 8 groups has a part of axis 2 with length 8 in `shared`, and one with
    length 2 in `outputs`. So that axis holds 8 matrices, each with 2 outputs.
    """
    if both := sorted(set(axes_of(inputs)) & set(axes_of(outputs))):
        return Unclear(f"is reshaped so that its axis {both[0]} holds both inputs and outputs")
    groups: tuple[int, ...] = ()
    for axis in axes_of(shared):
        within = [part for part in inputs + outputs if axis in part.axes]
        count, rest = divmod(shape[axis], length_of(within))
        if within and count > 1 and not rest:
            if groups or any(part.leads for part in within):
                return Unclear(f"holds separate matrices that are interleaved along its axis {axis}")
            groups = axis, count
    return Matrix(axes_of(inputs), sorted(axes_of(outputs)), groups=groups)


@dataclasses.dataclass
class _Product:
    """One product being read. It gathers the result's uses and tracks.

    Attributes:
        site: Tells this product from all others.
        backward: Whether it belongs to a gradient that the function takes.
        shape: The result's.
    """

    ledger: Ledger
    site: int
    backward: bool
    shape: Shape
    uses: int
    tracks: list[Track] = dataclasses.field(default_factory=list)

    def multiply_weights(self, side: Side, other: Side) -> None:
        """Both operands are weights, as LoRA's factors are. Their tracks go on, to see where the data enters."""
        for track in side.value.tracks:
            inputs, outputs, shared = side.parts_of(track)
            if any(track.leaf == partner.leaf for partner in other.value.tracks):
                self.uses |= self.ledger.end([track], "is multiplied by itself" if self.shape else None)
            elif track.stage in (Stage.WEIGHT, Stage.FACTOR) and not track.repeated:
                if track.stage == Stage.WEIGHT and axes_of(inputs) and axes_of(outputs):
                    role = _matrix(self.ledger.shapes[track.leaf], inputs, outputs, shared)
                    self._record(track, Evidence.WITH_A_WEIGHT, role)
                else:  # A learned vector that feeds a layer, such as a cell's first state.
                    self.uses |= self.ledger.end([track])
                moved = track.moved(side.places, self.shape)
                self.tracks.append(dataclasses.replace(moved, stage=Stage.FACTOR, spent=track.spent + axes_of(inputs)))
            else:
                self.uses |= self.ledger.end([track])

    def apply_to_data(self, side: Side, other: Side) -> bool:
        """Records each leaf of `side` that is a matrix here, and ends the others. Returns whether there was one."""
        found = False
        for track in side.value.tracks:
            shape = self.ledger.shapes[track.leaf]
            inputs, outputs, shared = side.parts_of(track)
            if track.stage == Stage.FACTOR:  # What it summed against the other factor is the side that it lacks.
                spent = tuple(Part((axis,), shape[axis]) for axis in track.spent)
                if axes_of(inputs):
                    outputs += spent
                elif axes_of(outputs):
                    inputs = spent
            if other.value.one_hot and side.is_dot and not track.has_met_data:
                self.tracks.append(picked(track, side.inputs, side.places, self.shape))
            elif axes_of(inputs) and self._is_the_weight(track, side, other, bool(axes_of(outputs))):
                found = True
                role = _matrix(shape, inputs, outputs, shared)
                if track.stage == Stage.FACTOR:
                    self._record_factor(track, side, other, role)
                else:
                    self._record(track, Evidence.DIRECT, role)
                self._follow_outputs(track, side, axes_of(outputs))
            else:
                self.uses |= self.ledger.end([track])
        return found

    def _record_factor(self, track: Track, side: Side, other: Side, role: Matrix | Unclear) -> None:
        """In `(a @ b) @ keys.T`, the data may enter at `b`. Or `a` may be learned queries, which `b` maps.

        A softmax along the keys shows the second, so the data's rows are followed to look for one.
        """
        if track.axes_in(side.inputs) and side.is_dot:
            if self._may_be_queries(side, other):
                role = MAY_MAP_QUERIES
            rows = [(0,) if place in other.outputs else () for place in other.places]
            dimensions = tuple((Part(axes, length),) for axes, length in zip(rows, self.shape, strict=True))
            self.tracks.append(Track(track.leaf, dimensions, Stage.SCORES))
        self._record(track, Evidence.AS_A_FACTOR, role)

    def _may_be_queries(self, side: Side, other: Side) -> bool:
        """Whether a product of weights meets an activation, and has neither a low rank nor a weight that it adapts."""
        shortest = min(math.prod(side.shape[index] for index in own) for own in (side.inputs, side.outputs))
        return other.value.origin == Origin.ACTIVATION and any(
            math.prod(self.ledger.shapes[track.leaf][axis] for axis in track.spent) >= shortest
            for track in side.value.tracks
            if track.stage == Stage.FACTOR and not track.merged and track.axes_in(side.inputs)
        )

    def _follow_outputs(self, track: Track, side: Side, outputs: tuple[int, ...]) -> None:
        """With several axes among the outputs, the result may yet show that one is a stack, as in a fused kernel."""
        if side.places and len(self.ledger.long_axes(track.leaf, outputs)) > 1:
            others = tuple(set(self.ledger.long_axes(track.leaf)) - set(track.axes_in(side.outputs)))
            moved = track.moved(side.places, self.shape)
            self.tracks.append(dataclasses.replace(moved, stage=Stage.RESULT, spent=others))

    @staticmethod
    def _is_the_weight(track: Track, side: Side, other: Side, has_outputs: bool) -> bool:
        """A leaf that was masked, broadcast or indexed may be part of the data. It must look like a whole matrix."""
        if track.has_met_data:
            return False
        if side.is_only_weights and not track.repeated and track.stage != Stage.ROWS:
            return True
        meets_data = max(side.value.origin, other.value.origin) >= Origin.ARGUMENT
        return has_outputs and meets_data and not other.is_only_weights

    def _record(self, track: Track, evidence: Evidence, role: Matrix | Unclear) -> None:
        use = Use(track.leaf, Evidence.BACKWARD if self.backward else evidence, role, self.site)
        self.uses |= self.ledger.record(use)

    def note_earlier_layers(self, layer: Side, data: Side) -> None:
        """What fed this layer is no output layer. And where this one has a matrix for each index, so had that."""
        self.ledger.hidden |= data.value.uses
        if data.is_dot and not self._may_be_queries(layer, data):  # Queries have a matrix for each head.
            for track in data.value.tracks:
                if track.stage == Stage.RESULT:
                    self.ledger.kept_apart[track.leaf].update(track.axes_in(data.shared))


def follow_product(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value], backward: bool) -> list[Value]:
    """Records what one of `sides.PRODUCTS` shows of the leaves in its two operands."""
    left, right = sides_of(equation, values)
    whole, shape = joined(values), shape_of(equation.outvars[0])
    product = _Product(ledger, id(equation), backward, shape, whole.uses | ledger.end(joined(values[2:]).tracks))
    of_weights = left.is_only_weights and right.is_only_weights
    if of_weights and not left.is_dot:  # A learned image under a learned kernel.
        product.uses |= ledger.end(left.value.tracks)
        left, of_weights = left._replace(value=Value(Origin.ACTIVATION, (), left.value.uses)), False
    for side, other in ((left, right), (right, left)):
        if of_weights:
            product.multiply_weights(side, other)
        is_a_layer = of_weights or product.apply_to_data(side, other) or side.may_be_a_frozen_layer
        if is_a_layer and not backward:
            product.note_earlier_layers(side, other)
    tracks = tuple(dict.fromkeys(product.tracks)) if math.prod(shape) else ()
    return [Value(Origin.GIVEN if of_weights else Origin.ACTIVATION, tracks, product.uses)]
