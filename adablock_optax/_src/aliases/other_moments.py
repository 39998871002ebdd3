"""Block-diagonal forms of other adaptive methods."""

# ruff: noqa: D417 (`documented` adds the shared arguments.)

from collections.abc import Mapping

import jax
import optax

from adablock_optax._src.aliases.arguments import documented
from adablock_optax._src.aliases.chain import Averages, Blocking, Mask, WeightDecay, optimizer
from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.partitions.resolve import Partition
from adablock_optax._src.solvers.dispatch import SolverName


@documented
def block_rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    *,
    weight_decay: WeightDecay = None,
    mask: Mask = None,
    axes: Mapping[str, Role] | None = None,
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
        decay: The decay rate of the second moment V.

    Examples:
        >>> tx, params = ab.block_rmsprop(1.0, 0.75, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-1.2, -1.6]
    """
    checks.decay_rate("decay", decay)
    averages = Averages(b1=None, b2=decay, bias_correction=False)
    blocking = Blocking.of(axes, block_size, partition, solver, nu_bits)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps)


@documented
def block_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: Scalar = 1e-8,
    *,
    weight_decay: WeightDecay = None,
    mask: Mask = None,
    axes: Mapping[str, Role] | None = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
) -> optax.GradientTransformationExtraArgs:
    """AdaGrad with a block-diagonal sum of squares.

    The weights are split into small blocks. For each block x with gradient g:

        V = V + g gᵀ
        x = x - learning_rate (V^½ + eps I)⁻¹ g

    The sum starts at 0 and `eps` is outside the root. `optax.adagrad` starts at 0.1 and puts `eps` inside.

    Examples:
        >>> tx, params = ab.block_adagrad(1.0, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.6, -0.8]
    """
    averages = Averages(b1=None, b2=None)
    blocking = Blocking.of(axes, block_size, partition, solver)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps)


@documented
def block_adafom(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    eps: Scalar = 1e-8,
    *,
    weight_decay: WeightDecay = None,
    mask: Mask = None,
    axes: Mapping[str, Role] | None = None,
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

    Examples:
        >>> tx, params = ab.block_adafom(1.0, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.06, -0.08]
    """
    averages = Averages(b1, b2=None, bias_correction=False, mu_dtype=mu_dtype)
    blocking = Blocking.of(axes, block_size, partition, solver)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps)


@documented
def block_amsgrad(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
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
    """AMSGrad with a block-diagonal second moment, whose eigenvalues never fall.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        V̂ = U Σ Uᵀ,   P = max(P, Σ), with both sorted
        x = x - learning_rate U (P^½ + eps I)⁻¹ Uᵀ m̂

    The maxima P take one more float a weight than `adablock` keeps.

    Examples:
        >>> tx, params = ab.block_amsgrad(1.0, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.6, -0.8]
    """
    averages = Averages(b1, b2, nesterov, bias_correction, mu_dtype)
    blocking = Blocking.of(axes, block_size, partition, solver, nu_bits)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps, amsgrad=True)


@documented
def block_adabelief(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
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
    """AdaBelief with a block-diagonal second moment, which tracks how far gradients are from their average.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,                   m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) (g - m)(g - m)ᵀ,     V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate (V̂^½ + eps I)⁻¹ m̂

    `eps` is only outside the root. As in any AdaBelief, steps grow long while the gradient hardly changes.

    Examples:
        >>> tx, params = ab.block_adabelief(0.9, partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.6, -0.8]
    """
    averages = Averages(b1, b2, nesterov, bias_correction, mu_dtype, belief=True)
    blocking = Blocking.of(axes, block_size, partition, solver, nu_bits)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps)
