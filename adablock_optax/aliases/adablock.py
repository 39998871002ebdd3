"""AdaBlock, with weight decay and with spectrum clipping."""

from typing import Any

import jax
import optax

from adablock_optax.aliases.parts import adam_moments, clip_toward_sgd, decay_weights
from adablock_optax.checks import Scalar
from adablock_optax.partitions.resolve import Partition
from adablock_optax.solvers.dispatch import SolverName
from adablock_optax.stages.precondition import precondition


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
    """`adablock` with no learning rate and no change of sign, as `optax.scale_by_adam` is to `optax.adam`."""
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
    """Adam with a block-diagonal second moment.

    For each block of coordinates, at every step t:

        m = b1 m + (1 - b1) g
        V = b2 V + (1 - b2) g gᵀ
        x = x - learning_rate (V̂^½ + eps I)⁻¹ m̂,   m̂ = m / (1 - b1ᵗ),  V̂ = V / (1 - b2ᵗ)

    With blocks of one it is `optax.adam`. The state is `block_size // 2 + 2` floats a weight.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of m.
        b2: The decay of V.
        eps: Added outside the root.
        block_size: Short for `partition=fan_in(block_size)`.
        partition: A rule for all leaves, a chooser, or a pytree prefix of those. `fan_in()` if None.
        solver: `"auto"`, `"native"` or `"eigh"`. See `precondition`.
        nesterov: Whether to form m̂ as `optax.nadam` does.
        bias_correction: False gives the paper's Algorithm 1, with m̂ = m and V̂ = V.
        mu_dtype: The dtype in which m is stored. See `block_moments`.
        nu_bits: 8 or 16 keeps V in integers. With blocks of 16, the state is then 16 or 24 bytes a weight in place
            of 40. None means 32: V in floats.

    Example:
        >>> tx = ab.adablock(0.1)
        >>> params = {"kernel": jnp.ones((4, 2))}
        >>> updates, state = tx.update(params, tx.init(params))  # The gradient of ½‖x‖² is x.
        >>> print(f"{optax.apply_updates(params, updates)['kernel'][0, 0]:.2f}")
        0.95

    Reference:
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
    mask: Any = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`adablock` with decoupled weight decay, as in `optax.adamw`. Its `update` needs the parameters.

    Args:
        weight_decay: Each step also subtracts `learning_rate * weight_decay * x`.
        mask: Which leaves decay: a pytree prefix of booleans, or a function from the parameters to one.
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
    mask: Any = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`adablock` with spectrum clipping, which turns it gradually into momentum SGD.

    At step t, the eigenvalues of `learning_rate (V̂^½ + eps I)⁻¹` are clipped to

        α [1 - 1/(gamma t + 1),  1 + 1/(gamma t)],   α = final_learning_rate * learning_rate(t) / base_learning_rate.

    With `partition=Diagonal()` it has AdaBound's bounds, and becomes AdaBound after some tens of steps. Until then
    its clipped steps are up to `1 / (1 - b1)` times as long, since it corrects m's bias outside the bounds, and
    AdaBound inside them. The other arguments are `adablockw`'s.

    Args:
        final_learning_rate: Training ends as `optax.sgd(final_learning_rate * (1 - b1), momentum=b1)`, since m is
            an average where SGD's is a sum. So to end as SGD at 0.1 with momentum 0.9, pass 1.0.
        gamma: How fast the bounds close. They are within a factor of 2 of α after `1 / gamma` steps, and within
            10% after `10 / gamma`. For a run of T steps that should end as SGD, start from `10 / T`.
        base_learning_rate: The schedule's peak. Required unless `learning_rate` is a Python number, and so always
            under `optax.inject_hyperparams`.

    Example:
        >>> schedule = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 500, 20_000)
        >>> tx = ab.adablock_clip(schedule, base_learning_rate=1e-3, final_learning_rate=1.0, gamma=10 / 20_000)
    """
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        clip_toward_sgd(learning_rate, final_learning_rate, gamma, base_learning_rate),
        precondition(eps, solver=solver),
        decay_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
