"""AdaBlock, with weight decay and with spectrum clipping."""

import jax
import optax

from adablock_optax._src.aliases.parts import Mask, adam_moments, clip_toward_sgd, decay_weights
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.partitions.resolve import Partition
from adablock_optax._src.solvers.dispatch import SolverName
from adablock_optax._src.stages.precondition import precondition


def scale_by_adablock(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rescales updates as AdaBlock does, with no learning rate and no change of sign.

    It is to `adablock` what `optax.scale_by_adam` is to `optax.adam`.
    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        update = (V̂^½ + eps I)⁻¹ m̂

    Args:
        b1: The decay rate of the first moment m.
        b2: The decay rate of the second moment V.
        eps: Added to the root of V, so that nothing is divided by 0.
        block_size: The most weights in a block. It is short for `partition=fan_in(block_size)`, and is 16 by default.
        partition: Which weights form blocks: a rule for all leaves, a chooser such as `fan_in`, or a pytree prefix of
            those. By default, a block holds weights that feed one output unit.
        solver: `"native"` is the C++ or CUDA solver. `"portable"` and `"eigh"` are plain JAX, and far slower. `"auto"`
            is native wherever that works, and portable on a TPU. An `ab.Solver` is taken too.
        nesterov: Whether m̂ looks one step ahead, as in `optax.nadam`.
        bias_correction: Whether m and V are corrected for their start at 0. False gives the paper's Algorithm 1.
        mu_dtype: The dtype in which m is stored, by default float32 or wider. With fewer bits, the solve lowers V's
            correlations a little, so that it does not enlarge m's rounding errors.
        nu_bits: 8 or 16 stores V in integers of so many bits. With blocks of 16, that saves 24 or 16 bytes a weight.
            None means 32: V in floats.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx, params = ab.scale_by_adablock(partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]  # Adam's would be [1, 1].
        [0.6, 0.8]

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
    """
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        precondition(eps, solver=solver),
    )


def adablock(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with a block-diagonal second moment, which learns how small groups of weights move together.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate (V̂^½ + eps I)⁻¹ m̂

    With blocks of one it is `optax.adam`. The state is `block_size // 2 + 2` floats a weight.

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: The decay rate of the first moment m.
        b2: The decay rate of the second moment V.
        eps: Added to the root of V, so that nothing is divided by 0.
        block_size: The most weights in a block. It is short for `partition=fan_in(block_size)`, and is 16 by default.
        partition: Which weights form blocks: a rule for all leaves, a chooser such as `fan_in`, or a pytree prefix of
            those. By default, a block holds weights that feed one output unit.
        solver: `"native"` is the C++ or CUDA solver. `"portable"` and `"eigh"` are plain JAX, and far slower. `"auto"`
            is native wherever that works, and portable on a TPU. An `ab.Solver` is taken too.
        nesterov: Whether m̂ looks one step ahead, as in `optax.nadam`.
        bias_correction: Whether m and V are corrected for their start at 0. False gives the paper's Algorithm 1.
        mu_dtype: The dtype in which m is stored, by default float32 or wider. With fewer bits, the solve lowers V's
            correlations a little, so that it does not enlarge m's rounding errors.
        nu_bits: 8 or 16 stores V in integers of so many bits. With blocks of 16, that saves 24 or 16 bytes a weight.
            None means 32: V in floats.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx = ab.adablock(0.1)
        >>> params = {"kernel": jnp.ones((4, 2))}
        >>> updates, state = tx.update(params, tx.init(params))  # The gradient of ½‖x‖² is x.
        >>> print(f"{optax.apply_updates(params, updates)['kernel'][0, 0]:.2f}")
        0.95

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
    """
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        precondition(eps, solver=solver),
        optax.scale_by_learning_rate(learning_rate),
    )


def adablockw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with a block-diagonal second moment: AdaBlock with decoupled weight decay.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate ((V̂^½ + eps I)⁻¹ m̂ + weight_decay x)

    With blocks of one it is `optax.adamw`, whose defaults it shares. The state is `block_size // 2 + 2` floats a
    weight.

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: The decay rate of the first moment m.
        b2: The decay rate of the second moment V.
        eps: Added to the root of V, so that nothing is divided by 0.
        weight_decay: Each step also subtracts `learning_rate * weight_decay * x`. Unless it is 0, `update` needs the
            parameters.
        mask: Which leaves decay: a pytree prefix of booleans, or a function from the parameters to one. By default all
            do.
        block_size: The most weights in a block. It is short for `partition=fan_in(block_size)`, and is 16 by default.
        partition: Which weights form blocks: a rule for all leaves, a chooser such as `fan_in`, or a pytree prefix of
            those. By default, a block holds weights that feed one output unit.
        solver: `"native"` is the C++ or CUDA solver. `"portable"` and `"eigh"` are plain JAX, and far slower. `"auto"`
            is native wherever that works, and portable on a TPU. An `ab.Solver` is taken too.
        nesterov: Whether m̂ looks one step ahead, as in `optax.nadam`.
        bias_correction: Whether m and V are corrected for their start at 0. False gives the paper's Algorithm 1.
        mu_dtype: The dtype in which m is stored, by default float32 or wider. With fewer bits, the solve lowers V's
            correlations a little, so that it does not enlarge m's rounding errors.
        nu_bits: 8 or 16 stores V in integers of so many bits. With blocks of 16, that saves 24 or 16 bytes a weight.
            None means 32: V in floats.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx, params = ab.adablockw(0.1, weight_decay=0.5), {"kernel": jnp.ones((4, 2))}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates)['kernel'][0, 0]:.2f}")  # Step and decay are 0.05 each.
        0.90

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
    """
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        precondition(eps, solver=solver),
        decay_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def adablock_clip(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    final_learning_rate: Scalar = 0.1,
    gamma: Scalar = 1e-3,
    base_learning_rate: Scalar | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock with spectrum clipping, which turns it gradually into momentum SGD.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate ((V̂^½ + eps I)⁻¹ m̂ + weight_decay x)

    Here the eigenvalues of `learning_rate (V̂^½ + eps I)⁻¹` are clipped to

        α [1 - 1/(gamma t + 1),  1 + 1/(gamma t)],   α = final_learning_rate * learning_rate(t) / base_learning_rate.

    With `partition=Diagonal()` it has AdaBound's bounds, and becomes AdaBound after some tens of steps. Until then
    its clipped steps are up to `1 / (1 - b1)` times as long, since it corrects m's bias outside the bounds, and
    AdaBound inside them.

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: The decay rate of the first moment m.
        b2: The decay rate of the second moment V.
        eps: Added to the root of V, so that nothing is divided by 0.
        final_learning_rate: Training ends as `optax.sgd(final_learning_rate * (1 - b1), momentum=b1)`, since m is an
            average where SGD's is a sum. So to end as SGD at 0.1 with momentum 0.9, pass 1.0.
        gamma: How fast the bounds close. They are within a factor of 2 of α after `1 / gamma` steps, and within 10%
            after `10 / gamma`. For a run of T steps that should end as SGD, start from `10 / T`.
        base_learning_rate: The schedule's peak. It is required unless `learning_rate` is a Python number, and so always
            under `optax.inject_hyperparams`.
        weight_decay: Each step also subtracts `learning_rate * weight_decay * x`. Unless it is 0, `update` needs the
            parameters.
        mask: Which leaves decay: a pytree prefix of booleans, or a function from the parameters to one. By default all
            do.
        block_size: The most weights in a block. It is short for `partition=fan_in(block_size)`, and is 16 by default.
        partition: Which weights form blocks: a rule for all leaves, a chooser such as `fan_in`, or a pytree prefix of
            those. By default, a block holds weights that feed one output unit.
        solver: `"native"` is the C++ or CUDA solver. `"portable"` and `"eigh"` are plain JAX, and far slower. `"auto"`
            is native wherever that works, and portable on a TPU. An `ab.Solver` is taken too.
        nesterov: Whether m̂ looks one step ahead, as in `optax.nadam`.
        bias_correction: Whether m and V are corrected for their start at 0. False gives the paper's Algorithm 1.
        mu_dtype: The dtype in which m is stored, by default float32 or wider. With fewer bits, the solve lowers V's
            correlations a little, so that it does not enlarge m's rounding errors.
        nu_bits: 8 or 16 stores V in integers of so many bits. With blocks of 16, that saves 24 or 16 bytes a weight.
            None means 32: V in floats.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> schedule = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 500, 20_000)
        >>> tx = ab.adablock_clip(schedule, base_learning_rate=1e-3, final_learning_rate=1.0, gamma=10 / 20_000)

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
    """
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        clip_toward_sgd(learning_rate, final_learning_rate, gamma, base_learning_rate),
        precondition(eps, solver=solver),
        decay_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
