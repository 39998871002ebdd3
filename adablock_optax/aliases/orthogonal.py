"""AdaBlock followed by Muon's orthogonalization."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from adablock_optax import checks
from adablock_optax.aliases.parts import adam_moments, decay_weights
from adablock_optax.axes.roles import Role
from adablock_optax.checks import Scalar
from adablock_optax.partitions.resolve import Partition, partition_and_axes
from adablock_optax.solvers.dispatch import SolverName
from adablock_optax.stages.orthogonalize import orthogonalize
from adablock_optax.stages.precondition import precondition
from adablock_optax.stages.slow_momentum import add_slow_momentum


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
    exact_rms: bool = False,
    slow_decay: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`adablockw` with Nesterov momentum, whose update of each matrix is then orthogonalized as in Muon.

    Without `slow_decay` it keeps no more state than `adablock`. Leaves that are not orthogonalized skip only that step.

    Args:
        axes: From `trace_axes`. Blocks then run along each matrix's inputs, and every matrix but the output layer is
            orthogonalized. `partition` overrides the first, and `muon_weight_dimension_numbers` the second.
        muon_weight_dimension_numbers: As in `optax.contrib.muon`: a pytree prefix of `MuonDimensionNumbers`, with
            None for leaves to pass over, or a function from the updates to one. Without it or `axes`, every
            leaf of rank 2. It is usual to pass over embeddings and the output layer. A function needs `static_args`
            under `optax.inject_hyperparams`.
        consistent_rms: The root mean square of an orthogonalized update. At 0.2, AdamW's rates roughly carry over.
        exact_rms: As in `orthogonalize`.
        slow_decay: With a value such as 0.985, every leaf's update goes through `add_slow_momentum` before the
            orthogonalization. That keeps one more float a weight.

    Example:
        >>> matrices = {"hidden": optax.contrib.MuonDimensionNumbers(), "head": None}
        >>> tx = ab.adablock_muon(1e-2, block_size=32, muon_weight_dimension_numbers=matrices)
    """
    partition, axes = partition_and_axes(block_size, partition, axes)
    slow_momentum = []  # Without a decay, the chain and its state have no place for it.
    if slow_decay is not None:
        checks.decay_rate("slow_decay", slow_decay)
        slow_momentum = [add_slow_momentum(slow_decay)]
    return optax.chain(
        adam_moments(b1, b2, None, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        precondition(eps, solver=solver),
        *slow_momentum,
        orthogonalize(muon_weight_dimension_numbers, axes=axes, consistent_rms=consistent_rms, exact_rms=exact_rms),
        decay_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
