"""Block-diagonal forms of other adaptive methods. Their shared arguments are `adablock`'s."""

import jax
import optax

from adablock_optax import checks
from adablock_optax.aliases.parts import adam_moments
from adablock_optax.checks import Scalar
from adablock_optax.partitions.resolve import Partition
from adablock_optax.solvers.dispatch import SolverName
from adablock_optax.stages.moments import block_moments
from adablock_optax.stages.precondition import precondition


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
    """RMSProp with blocks: no momentum and no bias correction, and V decays by `decay`.

    `eps` is outside the root, as in `optax.rmsprop(eps_in_sqrt=False)`. Optax's default puts it inside.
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
    """AdaGrad with blocks: no momentum, and V is the sum of g gᵀ.

    The sum starts at 0 and `eps` is outside the root. `optax.adagrad` starts at 0.1 and puts `eps` inside.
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
    """AdaFom with blocks: `block_adagrad` with momentum, and no bias correction."""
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
    """AMSGrad with blocks: V̂ = U Σ Uᵀ becomes U max(Σ, earlier maxima) Uᵀ, with both spectra sorted.

    The maxima take one more float a weight.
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
    """AdaBelief with blocks: V averages (g - m)(g - m)ᵀ.

    `eps` is only outside the root. As in any AdaBelief, steps grow long while the gradient hardly changes.
    """
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver, belief=True),
        precondition(eps, solver=solver),
        optax.scale_by_learning_rate(learning_rate),
    )
