"""Sums up each leaf's blocks, bases or sketch in a few numbers."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics import checks, states, trees
from adablock_optax._src.basics.arithmetic import nan_unless, ratio
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.execution import explicit_axes
from adablock_optax._src.inspection import fit, measures
from adablock_optax._src.inspection.given import Given
from adablock_optax._src.partitions.layouts import Layout
from adablock_optax._src.partitions.resolve import Partition
from adablock_optax._src.rotation.sides import Request
from adablock_optax._src.rotation.state import RotationState, check_version, rotated_sides
from adablock_optax._src.sketch.ada_fd import AdaFDState
from adablock_optax._src.sketch.directions import escaped_root
from adablock_optax._src.solvers import diagonal, problem
from adablock_optax._src.solvers.problem import Operands, Scalars
from adablock_optax._src.stages import history
from adablock_optax._src.stages.clip import ClipSpectrumState
from adablock_optax._src.stages.moment_states import MOMENTS_STATES, MomentsState
from adablock_optax._src.stages.pending import narrowed
from adablock_optax._src.stages.precondition import PreconditionState
from adablock_optax._src.storage.encoding import Coded
from adablock_optax._src.storage.packing import is_variance

Report = Iterator[tuple[trees.Path, dict[str, jax.Array]]]


def _compare(ours: jax.Array, adams: jax.Array, within: tuple[int, ...]) -> dict[str, jax.Array]:
    def length(x: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.square(x).sum(within, keepdims=True))

    unit = jnp.abs(adams).max(within, keepdims=True)
    lengths = [length(ratio(x, unit)) * unit for x in (ours, adams)]
    chord = length(ratio(ours, lengths[0]) - ratio(adams, lengths[1]))
    return {"angle_to_adam": jnp.degrees(2 * jnp.arcsin(jnp.minimum(chord / 2, 1))), "rms_over_adam": ratio(*lengths)}


def _summary(found: measures.Measures, adams: jax.Array | None, stack: tuple[int, ...]) -> dict[str, jax.Array]:
    """Each figure, as an array over the `stack` axes. With none of those, it is a scalar for the whole leaf."""
    within = tuple(axis for axis in range(found.counted.ndim) if axis not in stack)

    def total(values: jax.Array) -> jax.Array:
        return jnp.where(found.counted > 0, values, 0).sum(within, keepdims=True)

    def mean(values: jax.Array) -> jax.Array:
        return ratio(total(values), total(found.counted))

    report = {
        "log_det": total(found.log_eigenvalue),
        "log_det_gap": total(found.log_variance - found.log_eigenvalue),
        "gap_per_weight": mean(found.log_variance - found.log_eigenvalue),
        "condition": jnp.exp(mean(found.log_condition)),
        "floored": mean(found.floored),
        "clipped": mean(found.clipped),
    }
    if adams is not None:
        report |= _compare(found.update, adams, within)
    return {name: value.squeeze(within) for name, value in report.items()}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _block_leaf(
    layout: Layout, momentum: bool, stack: tuple[int, ...], operands: Operands, scalars: Scalars
) -> dict[tuple[int, ...], dict[str, jax.Array]]:
    """The figures by layer: the whole leaf's under `()`, and each layer's under its index in the stack."""
    scalars = jax.tree.map(lambda x: jnp.asarray(x, operands.direction.dtype), scalars)
    found = layout.apply(measures.measure, operands, scalars)
    adams = diagonal.solve(operands._replace(peaks=None), scalars._replace(bounds=None))[0] if momentum else None
    reports: dict[tuple[int, ...], dict[str, jax.Array]] = {(): _summary(found, adams, ())}
    if stack:
        layers = explicit_axes.replicated(_summary(found, adams, stack))
        for index in np.ndindex(*(layout.shape[axis] for axis in stack)):
            reports[index] = {name: values[index] for name, values in layers.items()}
    return reports


def _magnitudes(moment: jax.Array | Coded) -> jax.Array | Coded:
    """V with no negative variances, which a new leaf has for its first steps."""
    if isinstance(moment, Coded):
        return moment._replace(variance=jnp.abs(moment.variance))
    return jnp.where(is_variance(moment), jnp.abs(moment), moment)


def _bounds_and_peaks(later: list[optax.OptState]) -> tuple[trees.PyTree, trees.PyTree]:
    """What the stages between the moments and their solve add to it. `later` holds the states after the moments'."""
    bounds = None
    for stage in later:
        if isinstance(stage, PreconditionState):
            return bounds, stage.peaks
        if isinstance(stage, ClipSpectrumState):
            bounds = narrowed(bounds, states.unboxed(stage.lower), states.unboxed(stage.upper))
    return bounds, None


def _block_report(
    state: MomentsState, bounds: trees.PyTree, peaks: trees.PyTree, given: Given, eps: Scalar, by_layer: bool
) -> Report:
    leaves, moments, _, valid = given.read(state)
    scalars = Scalars(history.scale_of(state), eps, bounds)  # type: ignore[arg-type]
    columns = (jax.tree.leaves(tree) or [None] * len(leaves) for tree in (state.mu, peaks))
    for (path, _, layout), moment, mu, peak in zip(leaves, moments, *columns, strict=True):
        if 0 not in layout.shape:
            moment = _magnitudes(moment)
            variance = problem.variance_of(moment)
            direction = variance if mu is None else mu.astype(variance.dtype)
            operands = Operands(direction, moment, jax.tree.map(trees.widened, peak))
            named = given.axes.role_of(path, layout.shape).stack if by_layer and given.axes is not None else ()
            stack = tuple(sorted(axis % len(layout.shape) for axis in named))
            for index, report in _block_leaf(layout, mu is not None, stack, operands, scalars).items():
                yield (*path, *map(str, index)), {name: nan_unless(valid, value) for name, value in report.items()}


def _sketch_report(state: AdaFDState) -> Report:
    for keys, sketch in jax.tree.leaves_with_path(state.sketch):
        if sketch.size:
            root, unit = escaped_root(sketch), jnp.abs(sketch).max()
            dropped, kept = sketch.shape[-1] * ratio(root, unit) ** 2, jnp.square(ratio(sketch[..., :-1], unit)).sum()
            yield trees.path_of(keys), {"escaped": root**2, "escaped_share": ratio(dropped, dropped + kept)}


def _of_each_member(
    report: Callable[..., Report], state: MomentsState | AdaFDState | RotationState, *others: trees.PyTree
) -> dict[trees.Path, dict[str, jax.Array]]:
    """The report, mapped over the axes that `vmap` has put before every array of an ensemble's state."""

    def collect(*arguments: trees.PyTree) -> dict[trees.Path, dict[str, jax.Array]]:
        found: dict[trees.Path, dict[str, jax.Array]] = collections.OrderedDict()  # `vmap` would sort a plain dict.
        for path, figures in report(*arguments):
            found.setdefault(path, {}).update(figures)
        return found

    for _ in trees.shape_of(states.unboxed(state.steps if isinstance(state, RotationState) else state.count)):
        collect = jax.vmap(collect)
    return collect(state, *others)


@standard_promotion
def diagnostics(
    opt_state: optax.OptState,
    *,
    block_size: int | None = None,
    partition: Partition = None,
    eps: Scalar = 1e-8,
    axes: Mapping[str, Role] | None = None,
    by_layer: bool = False,
    max_size: int | None = None,
) -> dict[str, jax.Array]:
    """Measures each leaf's state. Returns scalars under keys like `Dense_0/kernel/condition`, ready for a logger.

    It can be jitted, and finds its states inside any chain or wrapper. It costs as much as a step of the eigh
    solver, so call it now and then. Coordinates that have had no gradient are left out.

    | Key | Meaning |
    |---|---|
    | `log_det` | The log-determinant of V̂, after the floor. |
    | `log_det_gap` | That of V̂'s diagonal, less `log_det`: the paper's measure of what blocks gain. |
    | `gap_per_weight` | The gap over the leaf's size. Compare layers by it: near 0, `Diagonal()` does as well. |
    | `condition` | The geometric mean of the blocks' condition numbers. |
    | `floored`, `clipped` | The share of eigenvalues raised to the floor, and held by `clip_spectrum`. |
    | `angle_to_adam` | Degrees between the block update and Adam's, both from the stored m. Absent without m. |
    | `rms_over_adam` | The ratio of their sizes. Absent without m. |
    | `escaped` | For ADA-FD, Δ: the most that the sketch has dropped from any direction. |
    | `escaped_share` | For ADA-FD, τΔ over the sum of squared gradients. Near 1, the sketch is too small. |
    | `inputs_off_diagonal`, `outputs_off_diagonal` | How badly a rotated side's basis fits, from 0 to 1. |

    Until V has averaged many times more gradients than a block has weights, chance alone gives a gap. For an ensemble's
    state, as `vmap` or `pmap` makes it, each figure is an array with one entry a member.

    A rotated leaf's figures are those of its rotated gradients, and have keys like `Dense_0/kernel/rotated/condition`.
    A basis's figure is the share of its Gram matrix's squared entries that lies off the diagonal, averaged over a
    stack. Noise in the gradients keeps it above 0.

    Repeat only those of the arguments below that you gave to the optimizer.

    Args:
        opt_state: Any optimizer state that holds one of ours.
        block_size: As given to the optimizer.
        partition: As given to the optimizer. The wrong one raises, or gives NaN under jit or for an ensemble. If the
            state holds several block optimizers with different partitions, pass each one's part of it in turn.
        eps: As given to the optimizer.
        axes: As given to the optimizer. Beside a `partition`, they only say which axes are stacks.
        by_layer: Whether to also report each layer or expert of a stack, under keys like `layers/kernel/3/condition`.
            It needs axes, here or in `partition=fan_in(axes=...)`. ADA-FD has one sketch for a whole stack.
        max_size: As given to a rotation. With another, or with other `axes`, a basis's figure may be NaN.

    Examples:
        >>> tx, gradient = ab.adablock(0.1), {"kernel": jnp.ones((4, 2))}
        >>> _, state = tx.update(gradient, tx.init(gradient))
        >>> print(ab.diagnostics(state)["kernel/floored"])  # One gradient gives each block of 4 one direction.
        0.75
    """
    given = Given.of(partition, block_size, axes)
    if by_layer and given.axes is None:
        raise ValueError("`by_layer` needs `axes`, which say where the layers are. See trace_axes.")
    checks.at_least("eps", eps, 0)
    request = Request.checked("both", max_size, given.axes)
    check_version(opt_state)
    kinds = *MOMENTS_STATES, ClipSpectrumState, PreconditionState, AdaFDState
    found = [node for _, node in (*states.find(opt_state, *kinds), *states.find(opt_state, RotationState))]
    if not any(isinstance(state, MomentsState | AdaFDState | RotationState) for state in found):
        raise ValueError("`opt_state` holds no state of `block_moments`, of ADA-FD or of a rotation.")
    result: dict[str, jax.Array] = {}
    rotated = rotated_sides(opt_state)
    for index, state in enumerate(found):
        if isinstance(state, MomentsState):
            report = functools.partial(_block_report, given=given, eps=eps, by_layer=by_layer)
            reports = _of_each_member(report, state, *_bounds_and_peaks(found[index + 1 :]))
        elif isinstance(state, RotationState):
            reports = _of_each_member(functools.partial(fit.report, request=request), state._replace(inner_state=None))
        else:
            reports = _of_each_member(_sketch_report, state) if isinstance(state, AdaFDState) else {}
        for path, values in reports.items():
            is_rotated = any(path[:length] in rotated for length in range(len(path) + 1))
            named = {"/".join((*path, *["rotated"] * is_rotated, name)): value for name, value in values.items()}
            if not result.keys().isdisjoint(named):
                raise ValueError(f"`opt_state` holds two states for '{trees.name_of(path)}'. Pass each in turn.")
            result |= named
    return result
