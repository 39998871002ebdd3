"""Block-diagonal forms of other adaptive methods."""

import jax
import optax

from adablock_optax._src.aliases.parts import adam_moments
from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.partitions.resolve import Partition
from adablock_optax._src.solvers.dispatch import SolverName
from adablock_optax._src.stages.moments import block_moments
from adablock_optax._src.stages.precondition import precondition


def block_rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    *,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """RMSProp with a block-diagonal second moment. It has no momentum and no bias correction.

    The weights are split into small blocks. For each block x with gradient g:

        V = decay V + (1 - decay) g gᵀ
        x = x - learning_rate (V^½ + eps I)⁻¹ g

    `eps` is outside the root, as in `optax.rmsprop(eps_in_sqrt=False)`. Optax's default puts it inside.

    Args:
        learning_rate: A number, or a schedule of the step count.
        decay: The decay rate of the second moment V.
        eps: Added to the root of V, so that nothing is divided by 0.
        block_size: The most weights in a block. It is short for `partition=fan_in(block_size)`, and is 16 by default.
        partition: Which weights form blocks: a rule for all leaves, a chooser such as `fan_in`, or a pytree prefix of
            those. By default, a block holds weights that feed one output unit.
        solver: `"native"` is the C++ or CUDA solver. `"portable"` and `"eigh"` are plain JAX, and far slower. `"auto"`
            is native wherever that works, and portable on a TPU. An `ab.Solver` is taken too.
        nu_bits: 8 or 16 stores V in integers of so many bits. With blocks of 16, that saves 24 or 16 bytes a weight.
            None means 32: V in floats.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx, params = ab.block_rmsprop(1.0, 0.75, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-1.2, -1.6]

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
    """
    checks.decay_rate("decay", decay)
    return optax.chain(
        block_moments(
            None,
            decay,
            block_size=block_size,
            partition=partition,
            bias_correction=False,
            nu_bits=nu_bits,
            solver=solver,
        ),
        precondition(eps, solver=solver),
        optax.scale_by_learning_rate(learning_rate),
    )


def block_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: Scalar = 1e-8,
    *,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
) -> optax.GradientTransformationExtraArgs:
    """AdaGrad with a block-diagonal sum of squares.

    The weights are split into small blocks. For each block x with gradient g:

        V = V + g gᵀ
        x = x - learning_rate (V^½ + eps I)⁻¹ g

    The sum starts at 0 and `eps` is outside the root. `optax.adagrad` starts at 0.1 and puts `eps` inside.

    Args:
        learning_rate: A number, or a schedule of the step count.
        eps: Added to the root of V, so that nothing is divided by 0.
        block_size: The most weights in a block. It is short for `partition=fan_in(block_size)`, and is 16 by default.
        partition: Which weights form blocks: a rule for all leaves, a chooser such as `fan_in`, or a pytree prefix of
            those. By default, a block holds weights that feed one output unit.
        solver: `"native"` is the C++ or CUDA solver. `"portable"` and `"eigh"` are plain JAX, and far slower. `"auto"`
            is native wherever that works, and portable on a TPU. An `ab.Solver` is taken too.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx, params = ab.block_adagrad(1.0, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.6, -0.8]

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
    """
    return optax.chain(
        block_moments(None, None, block_size=block_size, partition=partition),
        precondition(eps, solver=solver),
        optax.scale_by_learning_rate(learning_rate),
    )


def block_adafom(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    eps: Scalar = 1e-8,
    *,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    mu_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaFom with a block-diagonal sum of squares. That is AdaGrad with momentum, and no bias correction.

    The weights are split into small blocks. For each block x with gradient g:

        m = b1 m + (1 - b1) g
        V = V + g gᵀ
        x = x - learning_rate (V^½ + eps I)⁻¹ m

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: The decay rate of the first moment m.
        eps: Added to the root of V, so that nothing is divided by 0.
        block_size: The most weights in a block. It is short for `partition=fan_in(block_size)`, and is 16 by default.
        partition: Which weights form blocks: a rule for all leaves, a chooser such as `fan_in`, or a pytree prefix of
            those. By default, a block holds weights that feed one output unit.
        solver: `"native"` is the C++ or CUDA solver. `"portable"` and `"eigh"` are plain JAX, and far slower. `"auto"`
            is native wherever that works, and portable on a TPU. An `ab.Solver` is taken too.
        mu_dtype: The dtype in which m is stored, by default float32 or wider. With fewer bits, the solve lowers V's
            correlations a little, so that it does not enlarge m's rounding errors.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx, params = ab.block_adafom(1.0, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.06, -0.08]

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
    """
    return optax.chain(
        block_moments(b1, None, block_size=block_size, partition=partition, bias_correction=False, mu_dtype=mu_dtype),
        precondition(eps, solver=solver),
        optax.scale_by_learning_rate(learning_rate),
    )


def block_amsgrad(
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
    """AMSGrad with a block-diagonal second moment, whose eigenvalues never fall.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        V̂ = U Σ Uᵀ,   P = max(P, Σ), with both sorted
        x = x - learning_rate U (P^½ + eps I)⁻¹ Uᵀ m̂

    The maxima P take one more float a weight than `adablock` keeps.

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
        >>> tx, params = ab.block_amsgrad(1.0, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.6, -0.8]

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
    """
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        precondition(eps, solver=solver, amsgrad=True),
        optax.scale_by_learning_rate(learning_rate),
    )


def block_adabelief(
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
    """AdaBelief with a block-diagonal second moment, which tracks how far gradients are from their average.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,                   m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) (g - m)(g - m)ᵀ,     V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate (V̂^½ + eps I)⁻¹ m̂

    `eps` is only outside the root. As in any AdaBelief, steps grow long while the gradient hardly changes.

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
        >>> tx, params = ab.block_adabelief(0.9, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.6, -0.8]

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
    """
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver, belief=True),
        precondition(eps, solver=solver),
        optax.scale_by_learning_rate(learning_rate),
    )
