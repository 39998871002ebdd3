"""The two operands of a dot, a ragged dot or a convolution, in terms that are the same for all three."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

from adablock_optax._src.axes.moves import shape_of
from adablock_optax._src.axes.tracks import Dimension, Origin, Part, Shape, Stage, Track, Value, length_of, regrouped

PRODUCTS = {"dot_general", "scaled_dot", "ragged_dot_general", "conv_general_dilated"}


class Side(NamedTuple):
    """One operand of a product, with its dimensions by what they would mean if it were the weight.

    Attributes:
        inputs: Those summed over, in the other operand's order. That is the same however the weight is laid out.
        outputs: Those that it alone gives to the result.
        places: For each of the result's dimensions, this operand's or None. A ragged dot has none.
        is_dot: Whether the product is a plain dot.
        groups: Into how many runs a convolution cuts the outputs. Each run has inputs of its own.
    """

    value: Value
    shape: Shape
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    places: tuple[int | None, ...]
    is_dot: bool = True
    groups: int = 1

    @property
    def shared(self) -> list[int]:
        """The dimensions for each of whose indices the product has a matrix of its own."""
        return [index for index in range(len(self.shape)) if index not in self.inputs + self.outputs]

    def parts_of(self, track: Track) -> tuple[Dimension, Dimension, Dimension]:
        """The track's parts among the inputs, among the outputs, and those that tell one matrix from another.

        A convolution's groups are of the last kind. So is a stack of kernels, which `vmap` folds into more groups.
        """
        inputs, outputs, shared = (track.parts_in(own) for own in (self.inputs, self.outputs, self.shared))
        if self.groups == 1:
            return inputs, outputs, shared
        groups, within = regrouped(outputs, (self.groups, length_of(outputs) // self.groups))
        return inputs, within or (Part(groups[-1].axes, 1, leads=False),), shared + groups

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


def _convolution_sides(values: Sequence[Value], shapes: Sequence[Shape], equation: JaxprEqn) -> list[Side]:
    """An operand's spec lists the dimension that goes to the result, the channels that are summed, and the window."""
    *specs, result_spec = equation.params["dimension_numbers"]
    groups = 1, equation.params["feature_group_count"] * equation.params["batch_group_count"]
    sides = []
    for own, (kept, channels, *window) in enumerate(specs):
        inputs = (*_in_order_of(specs[0][2:], window), channels)
        places = tuple(kept if index == result_spec[own] else None for index in range(len(result_spec)))
        sides.append(Side(values[own], shapes[own], inputs, (kept,), places, is_dot=False, groups=groups[own]))
    return sides


def sides_of(equation: JaxprEqn, values: Sequence[Value]) -> list[Side]:
    """The left and the right operand of one of `PRODUCTS`."""
    shapes = [shape_of(operand) for operand in equation.invars[:2]]
    if equation.primitive.name == "conv_general_dilated":
        return _convolution_sides(values, shapes, equation)
    if equation.primitive.name == "ragged_dot_general":
        ragged = equation.params["ragged_dot_dimension_numbers"]
        sides = _dot_sides(values, shapes, ragged.dot_dimension_numbers, ragged.rhs_group_dimensions)
        return [side._replace(places=(), is_dot=False) for side in sides]
    return _dot_sides(values, shapes, equation.params["dimension_numbers"])
