"""Muon's orthogonalization, as a stage with no momentum of its own."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

from adablock_optax._src.axes import muon
from adablock_optax._src.axes.roles import Axes, Role
from adablock_optax._src.basics import checks, messages, trees
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import named_stage
from adablock_optax._src.execution import explicit_axes
from adablock_optax._src.partitions import doubts
from adablock_optax._src.stages.pending import check_solved

MOST_STRETCH = 4.0
"""`exact_rms` lengthens an update by at most this. Otherwise one of very low rank would take a huge step along it."""


def _groups_apart(shape: tuple[int, ...], matrices: muon.Matrices) -> tuple[tuple[int, ...], MuonDimensionNumbers]:
    """The shape and the sides with an axis for the groups. In 2 groups of outputs, `[3, 4, 16]` is `[3, 4, 2, 8]`."""
    if not matrices.groups:
        return shape, matrices.numbers
    cut, count = matrices.groups[0] % len(shape), matrices.groups[1]
    numbers = jax.tree.map(lambda axis: axis % len(shape) + (axis % len(shape) >= cut), matrices.numbers)
    return (*shape[:cut], count, shape[cut] // count, *shape[cut + 1 :]), numbers


def _orthogonal(update: jax.Array, matrices: muon.Matrices | None, rms: Scalar, exact: bool) -> jax.Array:
    if matrices is None or update.size == 0:
        return update
    shape, numbers = _groups_apart(update.shape, matrices)
    # With no momentum, Optax's stage only orthogonalizes, and its state need not be kept.
    stage = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=numbers)
    # A matrix whose singular values are all 1 has a root mean square of 1 / √(its longer side).
    longest = max(math.prod(shape[axis] for axis in jax.tree.leaves(side)) for side in numbers)

    def whole_matrices(x: jax.Array, no_scalars: tuple[()]) -> jax.Array:
        grouped = x.reshape(shape)
        orthogonal, _ = stage.update(grouped, stage.init(grouped))
        if exact:
            mean_square = jnp.mean(jnp.abs(orthogonal) ** 2, axis=jax.tree.leaves(numbers), keepdims=True)
            orthogonal *= jax.lax.rsqrt(jnp.maximum(longest * mean_square, 1 / MOST_STRETCH**2))
        return orthogonal.reshape(x.shape)

    unit = explicit_axes.left_to_compiler(whole_matrices, update.astype(trees.state_dtype(update.dtype)), ())
    return (rms * math.sqrt(longest) * unit).astype(update.dtype)


def _passed_over_stacks(params: optax.Params) -> str | None:
    """The warning for stacked kernels, which the default of rank 2 misses."""
    shapes = {path: trees.shape_of(leaf) for path, leaf in trees.leaves_by_path(params).items()}
    stacks = [f"'{trees.name_of(path)}'" for path in shapes if doubts.is_stack_of_matrices(path, shapes)]
    if not stacks:
        return None
    return (
        f"Only leaves of rank 2 are orthogonalized, which passes over what look like stacked kernels: "
        f"{trees.listed(stacks)}. To find every matrix, pass axes=ab.trace_axes(loss, params, batch)."
    )


def orthogonalize(
    muon_weight_dimension_numbers: muon.DimensionNumbers = None,
    *,
    axes: Mapping[str, Role] | None = None,
    consistent_rms: Scalar = 0.2,
    exact_rms: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Makes the singular values of each matrix's update about equal, by Muon's five Newton-Schulz steps.

    It keeps no state, and takes plain updates: put it after `precondition`, or after any Optax stage, and before the
    weight decay and the learning rate. Leaves that are not matrices pass through unchanged.

    Args:
        muon_weight_dimension_numbers: As in `optax.contrib.muon`: a pytree prefix of `MuonDimensionNumbers`, with
            None for leaves to pass over, or a function from the updates to one. Without it or `axes`, every leaf of
            rank 2 is orthogonalized.
        axes: From `trace_axes`. Every matrix but the output layer is then orthogonalized, and each layer of a stack
            or group of a convolution apart. `muon_weight_dimension_numbers` overrides it.
        consistent_rms: The root mean square of an orthogonalized update, roughly. At 0.2, AdamW's rates carry over.
        exact_rms: Five steps leave the smallest singular values short of 1, by an amount that varies with the layer
            and the step. True makes up for that, by scaling each matrix to exactly `consistent_rms`. It lengthens
            none by more than four times.

    Examples:
        >>> tx = optax.chain(ab.block_moments(), ab.precondition(), ab.orthogonalize(), optax.scale(-0.01))
        >>> uneven = jnp.diag(jnp.array([100.0, 1.0]))
        >>> update, _ = ab.orthogonalize().update(uneven, optax.EmptyState())
        >>> round(float(update[0, 0] / update[1, 1]), 1)
        1.0
    """
    checks.positive("consistent_rms", consistent_rms)
    dimension_numbers, roles = muon_weight_dimension_numbers, None if axes is None else Axes(axes)
    warn = messages.warn_once()

    def init(params: optax.Params) -> optax.EmptyState:
        if dimension_numbers is None and roles is None:
            warn(_passed_over_stacks(params))
        return optax.EmptyState()

    def update(
        updates: optax.Updates, state: optax.EmptyState, params: optax.Params | None
    ) -> tuple[optax.Updates, optax.EmptyState]:
        check_solved("orthogonalize", updates)
        leaves, structure = jax.tree.flatten(updates)
        pairs = zip(leaves, muon.matrices_by_leaf(dimension_numbers, roles, updates), strict=True)
        results = [_orthogonal(leaf, matrices, consistent_rms, exact_rms) for leaf, matrices in pairs]
        return jax.tree.unflatten(structure, results), state

    return named_stage("orthogonalize", init, update)
