"""Follows leaves through the operations that move or change entries without summing them."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from adablock_optax._src.axes.ledger import Ledger
from adablock_optax._src.axes.tracks import Origin, Part, Shape, Stage, Track, Value, joined

# Primitives go by name, since few have a public object, and some exist only in later versions of JAX.
LINEAR = {"add", "add_any", "sub", "mul", "div", "neg", "select_n", "fma", "fmuladd", "convert_element_type"}
NONLINEAR = {
    *("abs", "sign", "floor", "ceil", "round", "rem", "max", "min", "clamp", "nextafter"),
    *("square", "one_minus_square", "sqrt", "rsqrt", "cbrt", "pow", "integer_pow"),
    *("exp", "exp2", "expm1", "exp2m1", "log", "log2", "log1p", "log2p1", "logistic"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinpi", "cospi", "tanpi"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma"),
    *("polygamma", "zeta", "igamma", "igammac", "regularized_incomplete_beta", "bessel_i0e", "bessel_i1e"),
    *("complex", "real", "imag", "conj", "polynomial", "Frexp", "Ldexp"),
    # Only a function with its own derivative passes a gradient through these, as softplus and quantizers do.
    *("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "is_finite", "and", "or", "xor", "not"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count", "clz"),
}
EACH_ALONE = {
    *("copy", "name", "stage", "reduce_precision", "optimization_barrier", "stop_gradient"),
    *("device_put", "sharding_constraint", "layout_constraint", "reshard", "relayout"),
    *("pvary", "pbroadcast", "preduced", "psum", "psum_invariant", "ppermute"),
}
"""These give each operand back in its own shape."""
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod"}

Move = Callable[[Track, JaxprEqn, Shape], Track]
"""From an operand's track to the track in a result of this shape."""


def name_of(equation: JaxprEqn) -> str:
    """The primitive's name. Later versions of JAX put several behind one, and tell them apart by a class."""
    name = equation.primitive.name
    return type(equation.params["_prim"]).__name__ if name == "call_hi_primitive" else name


def shape_of(variable: Var | Literal) -> Shape:
    """The shape of a jaxpr's variable. A token has none."""
    return tuple(getattr(variable.aval, "shape", ()))


def _without(track: Track, dropped: Sequence[int], shape: Shape) -> Track:
    return track.moved([index for index in range(len(track.shape)) if index not in dropped], shape)


def _with_new(track: Track, new: int, shape: Shape) -> Track:
    return track.moved([*range(new), None, *range(new, len(track.shape))], shape)


def _entry_by_entry(track: Track, equation: JaxprEqn, shape: Shape) -> Track:
    return track if track.shape == shape else track.broadcast(range(len(track.shape)), shape)


def _resize(track: Track, equation: JaxprEqn, shape: Shape) -> Track:
    return track.resized(shape) if len(track.shape) == len(shape) else track.broadcast((), shape)  # Or a pad's value.


def _slice(track: Track, equation: JaxprEqn, shape: Shape) -> Track:
    is_strided = any(stride != 1 for stride in equation.params.get("strides") or ())
    return track.resized(shape) if is_strided else track.sliced(shape)


def _reshape(track: Track, equation: JaxprEqn, shape: Shape) -> Track:
    order = equation.params.get("dimensions") or range(len(track.shape))
    return track.with_dimensions(track.dimensions[index] for index in order).reshaped(shape)


def _tile(track: Track, equation: JaxprEqn, shape: Shape) -> Track:
    return dataclasses.replace(track.resized(shape), repeated=track.repeated or shape != track.shape)


def _all_gather(track: Track, equation: JaxprEqn, shape: Shape) -> Track:
    if equation.params["tiled"]:
        return track.resized(shape)
    return _with_new(track, equation.params["all_gather_dimension"], shape)


MOVES: dict[str, Move] = {
    **dict.fromkeys(LINEAR | NONLINEAR, _entry_by_entry),
    **dict.fromkeys(("slice", "split"), _slice),
    **dict.fromkeys(("concatenate", "pad", "rev", "dynamic_update_slice", "all_to_all"), _resize),
    **dict.fromkeys(("all_gather", "all_gather_invariant", "all_gather_reduced"), _all_gather),
    "reshape": _reshape,
    "tile": _tile,
    "transpose": lambda track, equation, shape: track.moved(equation.params["permutation"], shape),
    "broadcast_in_dim": lambda track, equation, shape: track.broadcast(equation.params["broadcast_dimensions"], shape),
    "squeeze": lambda track, equation, shape: _without(track, equation.params["dimensions"], shape),
    "unstack": lambda track, equation, shape: _without(track, [equation.params["axis"]], shape),
    "stack": lambda track, equation, shape: _with_new(track, equation.params["axis"], shape),
}


def _adds_another_matrix(equation: JaxprEqn, values: Sequence[Value], factor: Track) -> bool:
    """Whether a product of weights is added to something of its own shape that is neither a bias nor made from it."""
    return name_of(equation) in ("add", "sub") and any(
        shape_of(operand) == factor.shape and not any(own.repeated or own.leaf == factor.leaf for own in value.tracks)
        for operand, value in zip(equation.invars, values, strict=True)
    )


def follow_move(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value]) -> list[Value]:
    """Carries each operand's tracks into the results of one of `MOVES` or of an elementwise function, or ends them.

    A track ends where it meets an activation, as a bias does, or where it is broadcast over another array, as a
    norm's scale is. It goes on through scalars, masks and other weights.
    """
    name = name_of(equation)
    arrays = {index: values[index] for index, operand in enumerate(equation.invars) if math.prod(shape_of(operand)) > 1}
    origin, _, _, one_hot = joined(list(arrays.values()) or values)

    def goes_on(track: Track, others: Sequence[Value]) -> bool:
        if track.stage == Stage.RESULT:
            return True
        if track.stage in (Stage.FACTOR, Stage.SCORES) and (name in NONLINEAR or name not in MOVES):
            return False
        return not any(track.repeated or other.origin == Origin.ACTIVATION for other in others)

    def result(shape: Shape) -> Value:
        kept, uses = [], 0
        for index, value in enumerate(values):
            others = [other for place, other in arrays.items() if place != index]
            uses |= value.uses
            for track in value.tracks:
                moved = MOVES.get(name, _entry_by_entry)(track, equation, shape)
                if goes_on(moved, others):
                    if track.stage == Stage.FACTOR and _adds_another_matrix(equation, values, track):
                        moved = dataclasses.replace(moved, merged=True)
                    kept.append(moved)
                else:
                    uses |= ledger.end([track])
        return Value(origin, tuple(dict.fromkeys(kept)), uses, one_hot)

    return [result(shape) if all(shape) else Value(origin) for shape in map(shape_of, equation.outvars)]


def picked(track: Track, indexed: Sequence[int], sources: Sequence[int | None], shape: Shape) -> Track:
    """The track in rows that were picked along the `indexed` dimensions. `sources` is as in `Track.moved`."""
    moved, spent = track.moved(sources, shape), track.axes_in(indexed)
    if not spent or track.has_met_data:
        return moved
    return dataclasses.replace(moved, stage=Stage.ROWS, spent=track.spent + spent)


def follow_dynamic_slice(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value]) -> list[Value]:
    """Where its start comes from the data, a slice picks rows. Where it comes from a counter, it picks a layer."""
    (operand, *starts), shape = values, shape_of(equation.outvars[0])
    indexed = [
        index
        for index, (start, length) in enumerate(zip(starts, shape_of(equation.invars[0]), strict=False))
        if start.origin >= Origin.ARGUMENT and shape[index] < length
    ]
    tracks = tuple(
        picked(track, indexed, range(len(shape)), shape) if indexed and not track.has_met_data else track.sliced(shape)
        for track in operand.tracks
    )
    return [operand._replace(origin=Origin.ACTIVATION if indexed else operand.origin, tracks=tracks)]


def follow_gather(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value]) -> list[Value]:
    """A gather picks rows. If its indices are fixed, it may only be reordering an axis, which then lives on."""
    (operand, indices), numbers = values, equation.params["dimension_numbers"]
    lengths, shape = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    indexed = [index for index in numbers.start_index_map if equation.params["slice_sizes"][index] < lengths[index]]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sources = dict(zip(numbers.offset_dims, (i for i in range(len(lengths)) if i not in dropped), strict=True))
    by_data = indices.origin >= Origin.ARGUMENT

    def follow(track: Track) -> Track:
        rows = picked(track, indexed, [sources.get(index) for index in range(len(shape))], shape)
        reordered = () if by_data else track.axes_in(indexed)
        return rows.with_dimensions(
            parts if index in sources else (Part(reordered, shape[index]),)
            for index, parts in enumerate(rows.dimensions)
        )

    origin = Origin.ACTIVATION if by_data else max(operand.origin, indices.origin)
    return [Value(origin, tuple(map(follow, operand.tracks)), operand.uses)]


def follow_scatter(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value]) -> list[Value]:
    """The operand keeps its axes, as in `kernel.at[0].set(0)`. What is written into it does not."""
    operand, _, updates = values
    lost = None if operand.origin == Origin.ACTIVATION else "is scattered into another array"
    whole = joined(values)
    return [Value(whole.origin, operand.tracks, whole.uses | ledger.end(updates.tracks, lost))]


def follow_comparison(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value]) -> list[Value]:
    """`eq` of indices is how `one_hot` begins. `eye` begins so too, but compares only counters."""
    if not jnp.issubdtype(equation.invars[0].aval.dtype, jnp.integer):  # type: ignore[attr-defined]
        return follow_move(ledger, equation, values)
    origin = joined(values).origin
    return [Value(origin, one_hot=origin > Origin.MADE)]


def follow_unknown(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value]) -> list[Value]:
    """Every track ends. A sum or a maximum is an elementwise use, and anything else leaves the role unclear."""
    name, whole = name_of(equation), joined(values)
    lost = None if name in REDUCTIONS else f"is lost in the primitive `{name}`"
    return [Value(whole.origin, (), whole.uses | ledger.end(whole.tracks, lost))] * len(equation.outvars)


def follow_bitcast(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value]) -> list[Value]:
    """Between types of one width, each entry stays in its place."""
    same_width = shape_of(equation.invars[0]) == shape_of(equation.outvars[0])
    return list(values) if same_width else follow_unknown(ledger, equation, values)


def follow_maximum(ledger: Ledger, equation: JaxprEqn, values: Sequence[Value]) -> list[Value]:
    """A softmax begins with a maximum. Attention takes it along the data's rows, and an output layer does not."""
    for track in values[0].tracks:
        if track.stage == Stage.SCORES and all(track.axes_in([dimension]) for dimension in equation.params["axes"]):
            ledger.query_layers.add(track.leaf)
    return follow_unknown(ledger, equation, values)


Follow = Callable[[Ledger, JaxprEqn, Sequence[Value]], list[Value]]

FOLLOW: dict[str, Follow] = {
    **dict.fromkeys(MOVES, follow_move),
    **dict.fromkeys(EACH_ALONE, lambda ledger, equation, values: list(values)),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-mul"), follow_scatter),
    "dynamic_slice": follow_dynamic_slice,
    "gather": follow_gather,
    "bitcast_convert_type": follow_bitcast,
    "eq": follow_comparison,
    "reduce_max": follow_maximum,
    "random_bits": lambda ledger, equation, values: [Value(Origin.MADE)],
}
