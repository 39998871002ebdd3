"""AdaBlock followed by Muon's orthogonalization."""

from collections.abc import Mapping

import jax
import optax

from adablock_optax._src.aliases.parts import Mask, adam_moments, decay_weights
from adablock_optax._src.axes.muon import DimensionNumbers
from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.partitions.resolve import Partition, partition_and_axes
from adablock_optax._src.solvers.dispatch import SolverName
from adablock_optax._src.stages.orthogonalize import orthogonalize
from adablock_optax._src.stages.precondition import precondition
from adablock_optax._src.stages.slow_momentum import add_slow_momentum


def adablock_muon(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    axes: Mapping[str, Role] | None = None,
    muon_weight_dimension_numbers: DimensionNumbers = None,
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
    """AdaBlock whose update of each matrix is then orthogonalized, as in Muon.

    The weights are split into small blocks, and each keeps Adam's first moment m and a matrix V, the average of g gᵀ.
    With u the blocks' updates `(V̂^½ + eps I)⁻¹ m̂` put back together, each weight matrix W takes the step

        W = W - learning_rate (consistent_rms √(W's longer side) orthogonalize(u) + weight_decay W).

    Other leaves use u as it is. Without `slow_decay`, the state is `block_size // 2 + 2` floats a weight.

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: The decay rate of the first moment m.
        b2: The decay rate of the second moment V.
        eps: Added to the root of V, so that nothing is divided by 0.
        weight_decay: Each step also subtracts `learning_rate * weight_decay * x`. Unless it is 0, `update` needs the
            parameters.
        mask: Which leaves decay: a pytree prefix of booleans, or a function from the parameters to one. By default all
            do.
        axes: From `trace_axes`. Blocks then run along each matrix's inputs, and every matrix but the output layer is
            orthogonalized, each layer of a stack apart. `partition` and `muon_weight_dimension_numbers` each override
            their half of that.
        muon_weight_dimension_numbers: As in `optax.contrib.muon`: a pytree prefix of `MuonDimensionNumbers`, with None
            for leaves to pass over, or a function from the updates to one. Without it or `axes`, every leaf of rank 2
            is orthogonalized. It is usual to pass over embeddings and the output layer. A function needs `static_args`
            under `optax.inject_hyperparams`.
        consistent_rms: The root mean square of an orthogonalized update, roughly. At 0.2, AdamW's rates carry over.
        block_size: The most weights in a block. It is short for `partition=fan_in(block_size)`, and is 16 by default.
        partition: Which weights form blocks: a rule for all leaves, a chooser such as `fan_in`, or a pytree prefix of
            those. By default, a block holds weights that feed one output unit.
        solver: `"native"` is the C++ or CUDA solver. `"portable"` and `"eigh"` are plain JAX, and far slower. `"auto"`
            is native wherever that works, and portable on a TPU. An `ab.Solver` is taken too.
        nesterov: Whether m̂ looks one step ahead, as in `optax.nadam`.
        bias_correction: Whether m and V are corrected for their start at 0.
        mu_dtype: The dtype in which m is stored, by default float32 or wider. With fewer bits, the solve lowers V's
            correlations a little, so that it does not enlarge m's rounding errors.
        nu_bits: 8 or 16 stores V in integers of so many bits. With blocks of 16, that saves 24 or 16 bytes a weight.
            None means 32: V in floats.
        exact_rms: Whether each orthogonalized update is then scaled to exactly `consistent_rms`.
        slow_decay: With a value such as 0.985, a long moving average of the updates is added to each, before the
            orthogonalization. That keeps one more float a weight. Lower `b1` to about 0.5 with it.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> matrices = {"hidden": optax.contrib.MuonDimensionNumbers(), "head": None}
        >>> tx = ab.adablock_muon(1e-2, block_size=32, muon_weight_dimension_numbers=matrices)

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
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
