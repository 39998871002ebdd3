"""Reads the roles of leaves from the products that they enter: dots, ragged dots and convolutions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

from adablock_optax._src.axes.ledger import Evidence, Ledger, Use
from adablock_optax._src.axes.moves import picked, shape_of
from adablock_optax._src.axes.roles import Matrix, Unclear
from adablock_optax._src.axes.tracks import Origin, Shape, Stage, Track, Value, joined


class Side(NamedTuple):
    """One operand of a product, with its dimensions by what they would mean if it were the weight.

    Attributes:
        inputs: Those summed over, in the other operand's order. That is the same however the weight is laid out.
        outputs: Those that it alone gives to the result.
        places: For each of the result's dimensions, this operand's or None. Only a plain dot has them.
    """

    value: Value
    shape: Shape
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    places: tuple[int | None, ...] | None = None

    @property
    def is_only_weights(self) -> bool:
        """Whether it is surely a weight: leaves that have met no data, and were neither broadcast nor indexed."""
        whole = (not track.repeated and track.stage in (Stage.WEIGHT, Stage.FACTOR) for track in self.value.tracks)
        return self.value.origin <= Origin.GIVEN and any(whole)

    @property
    def may_be_a_frozen_layer(self) -> bool:
        """Whether it could be a weight that is not among the parameters."""
        has_outputs = any(self.shape[dimension] > 1 for dimension in self.outputs)
        return has_outputs and Origin.MADE < self.value.origin < Origin.ACTIVATION and not self.value.one_hot


def _in_order_of(partners: Sequence[int], dimensions: Sequence[int]) -> tuple[int, ...]:
    return tuple(dimension for _, dimension in sorted(zip(partners, dimensions, strict=True)))


def _dot_sides(
    values: Sequence[Value], shapes: Sequence[Shape], numbers: jax.lax.DotDimensionNumbers, groups: Sequence[int] = ()
) -> list[Side]:
    """A dot's result has the batch dimensions, then the left operand's free ones, and then the right's."""
    summed, batch = numbers
    free = [
        tuple(index for index in range(len(shapes[own])) if index not in (*summed[own], *batch[own], *left_out))
        for own, left_out in enumerate([(), groups])
    ]
    places = (*batch[0], *free[0], *[None] * len(free[1])), (*batch[1], *[None] * len(free[0]), *free[1])
    inputs = [_in_order_of(summed[1 - own], summed[own]) for own in (0, 1)]
    return [Side(values[own], shapes[own], inputs[own], free[own], places[own]) for own in (0, 1)]


def _without_groups(kernel: Track, dimension: int, groups: int) -> Track:
    """`vmap` folds a stack of kernels into the output channels, as that many more groups. This unfolds it."""
    parts = kernel.dimensions[dimension]
    while len(parts) > 1 and groups % parts[0].length == 0:
        groups, parts = groups // parts[0].length, parts[1:]
    return kernel.with_dimensions(parts if index == dimension else own for index, own in enumerate(kernel.dimensions))


def _convolution_sides(values: Sequence[Value], shapes: Sequence[Shape], equation: JaxprEqn) -> list[Side]:
    """Both specs list the dimension that goes to the result, the channels that are summed over, and the window."""
    image, kernel = values
    specs, groups = equation.params["dimension_numbers"][:2], equation.params["feature_group_count"]
    kernel = kernel._replace(tracks=tuple(_without_groups(track, specs[1][0], groups) for track in kernel.tracks))
    return [
        Side(value, shape, (*_in_order_of(specs[0][2:], window), channels), (kept,))
        for value, shape, (kept, channels, *window) in zip((image, kernel), shapes, specs, strict=True)
    ]


def _sides(equation: JaxprEqn, values: Sequence[Value]) -> list[Side]:
    shapes = [shape_of(operand) for operand in equation.invars[:2]]
    if equation.primitive.name == "conv_general_dilated":
        return _convolution_sides(values, shapes, equation)
    if equation.primitive.name == "ragged_dot_general":
        ragged = equation.params["ragged_dot_dimension_numbers"]
        sides = _dot_sides(values, shapes, ragged.dot_dimension_numbers, ragged.rhs_group_dimensions)
        return [side._replace(places=None) for side in sides]
    return _dot_sides(values, shapes, equation.params["dimension_numbers"])


PRODUCTS = {"dot_general", "scaled_dot", "ragged_dot_general", "conv_general_dilated"}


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
            inputs, outputs = track.axes_in(side.inputs), track.axes_in(side.outputs)
            if any(track.leaf == partner.leaf for partner in other.value.tracks):
                self.uses |= self.ledger.end([track], "is multiplied by itself" if self.shape else None)
            elif track.stage in (Stage.WEIGHT, Stage.FACTOR) and not track.repeated:
                if track.stage == Stage.WEIGHT and inputs and outputs:
                    self._record(track, Evidence.WITH_A_WEIGHT, inputs, outputs)
                else:  # A learned vector that feeds a layer, such as a cell's first state.
                    self.uses |= self.ledger.end([track])
                moved = track.moved(side.places or (), self.shape)
                self.tracks.append(dataclasses.replace(moved, stage=Stage.FACTOR, spent=track.spent + inputs))
            else:
                self.uses |= self.ledger.end([track])

    def apply_to_data(self, side: Side, other: Side) -> bool:
        """Records each leaf of `side` that is a matrix here, and ends the others. Returns whether there was one."""
        found = False
        for track in side.value.tracks:
            inputs, outputs = track.axes_in(side.inputs), track.axes_in(side.outputs)
            if track.stage == Stage.FACTOR:  # What it summed against the other factor is the side that it lacks.
                inputs, outputs = (inputs, outputs + track.spent) if inputs else (outputs and track.spent, outputs)
            if other.value.one_hot and side.places is not None and track.stage != Stage.RESULT:
                self.tracks.append(picked(track, side.inputs, side.places, self.shape))
            elif inputs and self._is_the_weight(track, side, other, bool(outputs)):
                found = True
                self._record(
                    track, Evidence.AS_A_FACTOR if track.stage == Stage.FACTOR else Evidence.DIRECT, inputs, outputs
                )
                if side.places and len(self.ledger.long_axes(track.leaf, outputs)) > 1:
                    self.tracks.append(dataclasses.replace(track.moved(side.places, self.shape), stage=Stage.RESULT))
            else:
                self.uses |= self.ledger.end([track])
        return found

    @staticmethod
    def _is_the_weight(track: Track, side: Side, other: Side, has_outputs: bool) -> bool:
        """A leaf that was masked, broadcast or indexed may be part of the data. It must look like a whole matrix."""
        if track.stage == Stage.RESULT:
            return False
        if side.is_only_weights and not track.repeated and track.stage != Stage.ROWS:
            return True
        meets_data = max(side.value.origin, other.value.origin) >= Origin.ARGUMENT
        return has_outputs and meets_data and not other.is_only_weights

    def _record(self, track: Track, evidence: Evidence, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        role: Matrix | Unclear
        if both := sorted(set(inputs) & set(outputs)):
            role = Unclear(f"is reshaped so that its axis {both[0]} holds both inputs and outputs")
        else:
            role = Matrix(tuple(dict.fromkeys(inputs)), sorted(set(outputs)))
        self.uses |= self.ledger.record(
            Use(track.leaf, Evidence.BACKWARD if self.backward else evidence, role, self.site)
        )

    def note_earlier_layers(self, data: Side) -> None:
        """What fed this layer is no output layer. And where this one has a matrix for each index, so had that."""
        self.ledger.hidden |= data.value.uses
        shared = [index for index in range(len(data.shape)) if index not in data.inputs + data.outputs]
        for track in data.value.tracks:
            if track.stage == Stage.RESULT and data.places:
                self.ledger.experts[track.leaf].update(track.axes_in(shared))


def follow_product(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value], backward: bool) -> list[Value]:
    """Records what one of `PRODUCTS` shows of the leaves in its two operands."""
    left, right = _sides(equation, values)
    whole, shape = joined(values), shape_of(equation.outvars[0])
    product = _Product(ledger, id(equation), backward, shape, whole.uses | ledger.end(joined(values[2:]).tracks))
    of_weights = left.is_only_weights and right.is_only_weights
    if of_weights and left.places is None:  # A learned image under a learned kernel.
        product.uses |= ledger.end(left.value.tracks)
        left, of_weights = left._replace(value=Value(Origin.ACTIVATION, (), left.value.uses)), False
    for side, other in ((left, right), (right, left)):
        if of_weights:
            product.multiply_weights(side, other)
        is_a_layer = of_weights or product.apply_to_data(side, other) or side.may_be_a_frozen_layer
        if is_a_layer and not backward:
            product.note_earlier_layers(other)
    tracks = tuple(dict.fromkeys(product.tracks)) if math.prod(shape) else ()
    return [Value(Origin.GIVEN if of_weights else Origin.ACTIVATION, tracks, product.uses)]
