"""Muon's orthogonalization, as a stage with no momentum of its own."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

from adablock_optax._src.axes import muon, warning
from adablock_optax._src.axes.matrices import Matrices
from adablock_optax._src.axes.roles import Axes, Role
from adablock_optax._src.basics import checks, trees
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import named_stage
from adablock_optax._src.execution import explicit_axes
from adablock_optax._src.stages.pending import check_solved

MOST_STRETCH = 4.0
"""`exact_rms` lengthens an update by at most this. Otherwise one of very low rank would take a huge step along it."""


def _orthogonal(update: jax.Array, matrices: Matrices | None, rms: Scalar, exact: bool) -> jax.Array:
    if matrices is None or update.size == 0:
        return update
    shape, inputs, outputs = matrices.cut()
    numbers = MuonDimensionNumbers(inputs, outputs)
    # With no momentum, Optax's stage only orthogonalizes, and its state need not be kept.
    stage = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=numbers)
    # A matrix whose singular values are all 1 has a root mean square of 1 / √(its longer side).
    longest = max(matrices.lengths)

    def whole_matrices(x: jax.Array, no_scalars: tuple[()]) -> jax.Array:
        grouped = x.reshape(shape)
        orthogonal, _ = stage.update(grouped, stage.init(grouped))
        if exact:
            mean_square = jnp.mean(jnp.abs(orthogonal) ** 2, axis=inputs + outputs, keepdims=True)
            orthogonal *= jax.lax.rsqrt(jnp.maximum(longest * mean_square, 1 / MOST_STRETCH**2))
        return orthogonal.reshape(x.shape)

    unit = explicit_axes.left_to_compiler(whole_matrices, update.astype(trees.state_dtype(update.dtype)), ())
    return (rms * math.sqrt(longest) * unit).astype(update.dtype)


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

    def init(params: optax.Params) -> optax.EmptyState:
        warning.note(muon.passed_over(dimension_numbers, roles, params))
        return optax.EmptyState()

    def update(
        updates: optax.Updates, state: optax.EmptyState, params: optax.Params | None
    ) -> tuple[optax.Updates, optax.EmptyState]:
        check_solved("orthogonalize", updates)
        leaves, structure = jax.tree.flatten(updates)
        pairs = zip(leaves, muon.matrices_by_leaf(dimension_numbers, roles, updates), strict=True)
        results = [_orthogonal(leaf, matrices, consistent_rms, exact_rms) for leaf, matrices in pairs]
        return jax.tree.unflatten(structure, results), state

    return warning.given_once(named_stage("orthogonalize", init, update))
