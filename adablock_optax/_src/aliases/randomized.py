"""RAdaBlock: the block update on a few random leaves a step."""

from collections.abc import Mapping

import jax
import optax

from adablock_optax._src.aliases.arguments import documented
from adablock_optax._src.aliases.chain import Averages, Blocking, Mask, WeightDecay, clip_toward_sgd, optimizer
from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.partitions.resolve import Partition
from adablock_optax._src.solvers.dispatch import SolverName
from adablock_optax._src.stages.mask import random_layer_mask


@documented
def radablock(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    num_layers: int = 2,
    seed: int = 0,
    weight_decay: WeightDecay = None,
    mask: Mask = None,
    axes: Mapping[str, Role] | None = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock on a few random leaves in each step, and Adam on the others.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate (V̂^½ + eps I)⁻¹ m̂

    Each step draws `num_layers` of the leaves that have blocks. Those are solved as above, and the others use only V's
    diagonal, as Adam does. Every V is still updated, so this saves time where the solve is slow, and no memory.

    Examples:
        >>> tx, params = ab.radablock(0.1, num_layers=1), [jnp.ones((4, 1))] * 3
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> sorted(round(float(update[0, 0]), 2) for update in updates)  # Two of Adam's steps, and one block step.
        [-0.1, -0.1, -0.05]
    """
    averages = Averages(b1, b2, nesterov, bias_correction, mu_dtype)
    blocking = Blocking.of(axes, block_size, partition, solver, nu_bits)
    draw = random_layer_mask(num_layers, seed)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps, before_solve=[draw])


@documented
def radablockw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    num_layers: int = 2,
    seed: int = 0,
    weight_decay: WeightDecay = 1e-4,
    mask: Mask = None,
    axes: Mapping[str, Role] | None = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock on a few random leaves in each step and Adam on the others, with decoupled weight decay.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate ((V̂^½ + eps I)⁻¹ m̂ + weight_decay x)

    Each step draws `num_layers` of the leaves that have blocks. Those are solved as above, and the others use only V's
    diagonal, as Adam does. Every V is still updated, so this saves time where the solve is slow, and no memory.

    Examples:
        >>> tx, params = ab.radablockw(0.1, num_layers=1), [jnp.ones((4, 1))] * 3
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> sorted(round(float(update[0, 0]), 2) for update in updates)  # Two of Adam's steps, and one block step.
        [-0.1, -0.1, -0.05]
    """
    averages = Averages(b1, b2, nesterov, bias_correction, mu_dtype)
    blocking = Blocking.of(axes, block_size, partition, solver, nu_bits)
    draw = random_layer_mask(num_layers, seed)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps, before_solve=[draw])


@documented
def radablock_clip(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    num_layers: int = 2,
    seed: int = 0,
    final_learning_rate: Scalar = 0.1,
    gamma: Scalar = 1e-3,
    base_learning_rate: Scalar | None = None,
    weight_decay: WeightDecay = 0.0,
    mask: Mask = None,
    axes: Mapping[str, Role] | None = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock on a few random leaves in each step and Adam on the others, turning gradually into momentum SGD.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate ((V̂^½ + eps I)⁻¹ m̂ + weight_decay x)

    Each step draws `num_layers` of the leaves that have blocks. Those are solved as above, and the others use only V's
    diagonal, as Adam does. Every V is still updated, so this saves time where the solve is slow, and no memory.

    On every leaf, the eigenvalues of `learning_rate (V̂^½ + eps I)⁻¹` are clipped to

        α [1 - 1/(gamma t + 1),  1 + 1/(gamma t)],   α = final_learning_rate * learning_rate(t) / base_learning_rate.

    Examples:
        >>> tx, params = ab.radablock_clip(0.1, num_layers=1), [jnp.ones((4, 1))] * 3
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> sorted(round(float(update[0, 0]), 2) for update in updates)  # Two of Adam's steps, and one block step.
        [-0.1, -0.1, -0.05]
    """
    averages = Averages(b1, b2, nesterov, bias_correction, mu_dtype)
    blocking = Blocking.of(axes, block_size, partition, solver, nu_bits)
    draw = random_layer_mask(num_layers, seed)
    clip = clip_toward_sgd(learning_rate, final_learning_rate, gamma, base_learning_rate)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps, before_solve=[draw, clip])
