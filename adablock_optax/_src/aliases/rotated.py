"""AdaBlock and Adam in rotated coordinates."""

# ruff: noqa: D417 (`documented` adds the shared arguments.)

from collections.abc import Callable, Mapping

import jax
import optax

from adablock_optax._src.aliases.arguments import documented
from adablock_optax._src.aliases.chain import Averages, Blocking, Mask, Stage, WeightDecay, optimizer
from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.partitions.resolve import Partition
from adablock_optax._src.partitions.rules import Diagonal
from adablock_optax._src.rotation.momentum import Reader
from adablock_optax._src.rotation.rotate import rotation
from adablock_optax._src.rotation.sides import Request
from adablock_optax._src.solvers.dispatch import SolverName


@documented
def rotated_adablock(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: WeightDecay = 0.0,
    mask: Mask = None,
    axes: Mapping[str, Role] | None = None,
    every: int | jax.Array = 1,
    max_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = True,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock that also sees how each matrix's outputs move together.

    A block holds weights that feed one output. Here the outputs are first turned into the eigenbasis R of the moving
    average of GᵀG, where G is the matrix's gradient, shaped `[inputs, outputs]`. Each matrix W takes the step

        W = W - learning_rate (adablock(G R) Rᵀ + weight_decay W).

    R is refreshed by matrix products alone, and the momentum is turned with it. A weight of a matrix stays where it is
    while its gradient is 0.

    Vectors and lookup tables are not rotated. On a square matrix, the state is `block_size // 2 + 4` floats a weight.
    The default decays are those that won on physics-informed networks. There, `block_size=32` is better still.

    Args:
        b2: The decay rate of the second moment V, and of GᵀG.

    Examples:
        >>> tx, params = ab.rotated_adablock(0.01, block_size=32), {"kernel": jnp.ones((64, 8))}
        >>> updates, state = tx.update(params, tx.init(params))
        >>> updates["kernel"].shape
        (64, 8)

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
        Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.
        Lin et al., "Understanding and Improving Shampoo and SOAP via Kullback-Leibler Minimization", 2025.
    """
    averages = Averages(b1, b2, nesterov, bias_correction, mu_dtype)
    blocking = Blocking.of(axes, block_size, partition, solver, nu_bits)
    rotate = _rotation(Request.checked("outputs", max_size, blocking.axes), Reader(b2, mu_dtype), every, precision)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps, rotation=rotate)


@documented
def rotated_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: WeightDecay = 0.0,
    mask: Mask = None,
    axes: Mapping[str, Role] | None = None,
    every: int | jax.Array = 1,
    max_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    nesterov: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    tilt: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam in the eigenbases of both sides of each matrix, which is the idea of SOAP.

    L and R follow the eigenvectors of the moving averages of G Gᵀ and GᵀG, where G is a matrix's gradient. Each matrix
    W takes the step

        W = W - learning_rate (L adam(Lᵀ G R) Rᵀ + weight_decay W).

    Vectors and lookup tables take Adam's. It needs no native library. On a square matrix, the state is 6 floats a
    weight, a third of what blocks of 32 keep. The default decays lie between those that won on small Transformers,
    which are lower, and on physics-informed networks.

    Unlike SOAP, it takes no factorization. The bases start as the identity, and each step turns them a little by matrix
    products, and the momentum with them. As in KL-Shampoo, each side's average has the other side's variances divided
    out. A weight of a matrix stays where it is while its gradient is 0.

    Args:
        b2: The decay rate of the second moment, and of G Gᵀ and GᵀG.
        tilt: Moves each matrix's step toward the outputs whose gradients vary least, and keeps its length. Each rotated
            output's step is divided by its variance to this power. On Transformers up to 256 wide, 0.2 saves a few
            steps. None means 0.

    Examples:
        >>> tx, params = ab.rotated_adam(0.01), {"kernel": jnp.ones((16, 8))}
        >>> updates, state = tx.update(params, tx.init(params))
        >>> updates["kernel"].shape
        (16, 8)

    References:
        Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.
        Lin et al., "Understanding and Improving Shampoo and SOAP via Kullback-Leibler Minimization", 2025.
    """
    if tilt is not None:
        checks.decay_rate("tilt", tilt)
    averages = Averages(b1, b2, nesterov, mu_dtype=mu_dtype)
    blocking = Blocking.of(axes, block_size=None, partition=Diagonal())
    moments = Reader(b2, mu_dtype, is_diagonal=True)
    rotate = _rotation(Request.checked("both", max_size, blocking.axes), moments, every, precision, tilt)
    return optimizer(learning_rate, weight_decay, mask, averages, blocking, eps, rotation=rotate)


def _rotation(
    request: Request,
    moments: Reader,
    every: int | jax.Array,
    precision: jax.lax.PrecisionLike,
    tilt: Scalar | None = None,
) -> Callable[[Stage], Stage]:
    """Puts a block step under a rotation that turns its momentum, and whose Gram matrices decay as its V does."""
    return lambda inner: rotation(inner, request, moments.b2, every, precision, moments, tilt)
