"""AdaBlock followed by Muon's orthogonalization."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from adablock_optax import checks, sharding, trees
from adablock_optax.aliases.parts import adam_moments, decay_weights
from adablock_optax.axes import muon
from adablock_optax.axes.roles import Role
from adablock_optax.checks import Scalar
from adablock_optax.partitions import doubts
from adablock_optax.partitions.resolve import Partition, partition_and_axes
from adablock_optax.scopes import named_stage
from adablock_optax.solvers.dispatch import SolverName
from adablock_optax.stages.precondition import precondition


def _orthogonal(update: jax.Array, numbers: MuonDimensionNumbers | None, rms: Scalar) -> jax.Array:
    if numbers is None or update.size == 0:
        return update
    # With no momentum, Optax's stage only orthogonalizes, and its state need not be kept.
    stage = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=numbers)
    wide = update.astype(trees.state_dtype(update.dtype))
    longest = max(math.prod(update.shape[axis] for axis in jax.tree.leaves(side)) for side in numbers)
    unit = sharding.with_auto_axes(lambda x, _: stage.update(x, stage.init(x))[0], wide, ())
    return (rms * math.sqrt(longest) * unit).astype(update.dtype)


def _passed_over_stacks(params: optax.Params) -> str | None:
    """The warning for stacked kernels, which the default of rank 2 misses."""
    shapes = {path: trees.shape_of(leaf) for path, leaf in trees.leaves_by_path(params).items()}
    stacks = [f"'{trees.name_of(path)}'" for path in shapes if doubts.is_stack_of_matrices(path, shapes)]
    if not stacks:
        return None
    return (
        f"adablock_muon orthogonalizes only leaves of rank 2, and passes over what look like stacked kernels: "
        f"{trees.listed(stacks)}. To find every matrix, give it axes=ab.trace_axes(loss, params, batch)."
    )


def _orthogonalize(dimension_numbers: Any, rms: Scalar) -> optax.GradientTransformation:
    warn = checks.warn_once()

    def init(params: optax.Params) -> optax.EmptyState:
        if dimension_numbers is None:
            warn(_passed_over_stacks(params))
        return optax.EmptyState()

    def update(updates: optax.Updates, state: optax.EmptyState, params: optax.Params | None) -> tuple[Any, Any]:
        numbers = iter(muon.numbers_by_leaf(dimension_numbers, updates))
        return jax.tree.map(lambda x: _orthogonal(x, next(numbers), rms), updates), state

    return named_stage("orthogonalize", init, update)


def adablock_muon(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    axes: Mapping[str, Role] | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Scalar = 0.2,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = True,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`adablockw` with Nesterov momentum, whose update of each matrix is then orthogonalized as in Muon.

    It keeps no more state than `adablock`. Leaves that are not orthogonalized take AdaBlock's update as it is.

    Args:
        axes: From `trace_axes`. Blocks then run along each matrix's inputs, and every matrix but the output layer is
            orthogonalized. `partition` overrides the first, and `muon_weight_dimension_numbers` the second.
        muon_weight_dimension_numbers: As in `optax.contrib.muon`: a pytree prefix of `MuonDimensionNumbers`, with
            None for leaves to pass over, or a function from the updates to one. Without it or `axes`, every
            leaf of rank 2. It is usual to pass over embeddings and the output layer. A function needs `static_args`
            under `optax.inject_hyperparams`.
        consistent_rms: The root mean square of an orthogonalized update. At 0.2, AdamW's rates roughly carry over.

    Example:
        >>> matrices = {"hidden": optax.contrib.MuonDimensionNumbers(), "head": None}
        >>> tx = ab.adablock_muon(1e-2, block_size=32, muon_weight_dimension_numbers=matrices)
    """
    checks.positive("consistent_rms", consistent_rms)
    partition, axes = partition_and_axes(block_size, partition, axes)
    if muon_weight_dimension_numbers is None and axes is not None:
        muon_weight_dimension_numbers = muon.muon_dimension_numbers(axes)
    return optax.chain(
        adam_moments(b1, b2, None, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        precondition(eps, solver=solver),
        _orthogonalize(muon_weight_dimension_numbers, consistent_rms),
        decay_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
