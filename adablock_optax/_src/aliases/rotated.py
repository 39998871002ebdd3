"""AdaBlock and Adam in rotated coordinates."""

# ruff: noqa: D417 (`alias` adds the shared arguments.)

from collections.abc import Mapping
from functools import partial
from typing import Unpack

import jax
import optax

from adablock_optax._src.aliases.arguments import AdamOptions, Mask, Rate, alias
from adablock_optax._src.aliases.chain import axes_in, optimizer
from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.partitions.rules import Diagonal
from adablock_optax._src.rotation.momentum import Reader
from adablock_optax._src.rotation.rotate import rotation
from adablock_optax._src.rotation.sides import Request


@alias(weight_decay=0.0, nesterov=True)
def rotated_adablock(
    learning_rate: Rate,
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    every: int | jax.Array = 1,
    max_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    **shared: Unpack[AdamOptions],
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
    _check_decays(b1, b2)
    request, moments = Request.checked("outputs", max_size, axes_in(shared)), Reader(b2, shared["mu_dtype"])
    rotated = partial(rotation, request=request, decay=b2, every=every, precision=precision, moments=moments)
    return optimizer(learning_rate, b1, b2, eps, rotation=rotated, **shared)


@alias()
def rotated_adam(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Rate | None = 0.0,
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
    _check_decays(b1, b2)
    if tilt is not None:
        checks.decay_rate("tilt", tilt)
    request, moments = Request.checked("both", max_size, axes), Reader(b2, mu_dtype, is_diagonal=True)
    rotated = partial(rotation, request=request, decay=b2, every=every, precision=precision, moments=moments, tilt=tilt)
    adam = partial(optimizer, partition=Diagonal(), nesterov=nesterov, mu_dtype=mu_dtype)
    return adam(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=mask, rotation=rotated)


def _check_decays(b1: Scalar, b2: Scalar) -> None:
    """`block_moments` takes None for either, but a rotation turns m, and its Gram matrices decay as V does."""
    checks.decay_rate("b1", b1)
    checks.decay_rate("b2", b2)
