"""AdaBlock followed by Muon's orthogonalization."""

import math
from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from adablock_optax import checks, sharding, trees
from adablock_optax.aliases.parts import adam_moments, decay_weights
from adablock_optax.checks import Scalar
from adablock_optax.partitions.resolve import Partition
from adablock_optax.scopes import named_stage
from adablock_optax.solvers.dispatch import SolverName
from adablock_optax.stages.precondition import precondition


def _orthogonal(keys: jax.tree_util.KeyPath, update: jax.Array, axes: MuonDimensionNumbers, rms: Scalar) -> jax.Array:
    sides = [jax.tree.leaves(side) for side in (axes.reduction_axis, axes.output_axis)]
    if not all(-update.ndim <= axis < update.ndim for side in sides for axis in side):
        name = trees.name_of(trees.path_of(keys))
        raise ValueError(f"`muon_weight_dimension_numbers` gives {axes} to '{name}', of shape {update.shape}.")
    if update.size == 0:
        return update
    # With no momentum, Optax's stage only orthogonalizes, and its state need not be kept.
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=axes)
    wide = update.astype(trees.state_dtype(update.dtype))
    longest = max(math.prod(update.shape[axis] for axis in side) for side in sides)
    unit = sharding.with_auto_axes(lambda x, _: muon.update(x, muon.init(x))[0], wide, ())
    return (rms * math.sqrt(longest) * unit).astype(update.dtype)


def _orthogonalize(dimension_numbers: Any, rms: Scalar) -> optax.GradientTransformation:
    def subtree(prefix: jax.tree_util.KeyPath, axes: MuonDimensionNumbers | None, updates: Any) -> Any:
        if axes is None:
            return updates
        if not isinstance(axes, MuonDimensionNumbers):
            raise TypeError(f"`muon_weight_dimension_numbers` must hold MuonDimensionNumbers or None, got {axes!r}.")
        return jax.tree.map_with_path(lambda keys, x: _orthogonal(prefix + keys, x, axes, rms), updates)

    def update(updates: optax.Updates, params: optax.Params | None) -> optax.Updates:
        specs = dimension_numbers(updates) if callable(dimension_numbers) else dimension_numbers
        if dimension_numbers is None:
            specs = jax.tree.map(lambda x: MuonDimensionNumbers() if x.ndim == 2 else None, updates)
        return jax.tree.map_with_path(
            subtree, specs, updates, is_leaf=lambda x: x is None or isinstance(x, MuonDimensionNumbers)
        )

    return named_stage("orthogonalize", *optax.stateless(update))


def adablock_muon(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Scalar = 0.2,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = True,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`adablockw` with Nesterov momentum, whose update of each matrix is then orthogonalized as in Muon.

    It keeps no more state than `adablock`. Leaves that are not orthogonalized take AdaBlock's update as it is.

    Args:
        muon_weight_dimension_numbers: As in `optax.contrib.muon`: a pytree prefix of `MuonDimensionNumbers`, with
            None for leaves to pass over, or a function from the updates to one. By default, every leaf of rank 2.
            It is usual to pass over embeddings and the output layer. A function needs `static_args` under
            `optax.inject_hyperparams`.
        consistent_rms: The root mean square of an orthogonalized update. At 0.2, AdamW's rates roughly carry over.

    Example:
        >>> matrices = {"hidden": optax.contrib.MuonDimensionNumbers(), "head": None}
        >>> tx = ab.adablock_muon(1e-2, block_size=32, muon_weight_dimension_numbers=matrices)
    """
    checks.positive("consistent_rms", consistent_rms)
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype),
        precondition(eps, solver=solver),
        _orthogonalize(muon_weight_dimension_numbers, consistent_rms),
        decay_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
