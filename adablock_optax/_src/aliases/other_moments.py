"""Block-diagonal forms of other adaptive methods."""

# ruff: noqa: D417 (`alias` adds the shared arguments.)

from typing import Unpack

import jax
import optax

from adablock_optax._src.aliases.arguments import AdamOptions, Options, Rate, alias
from adablock_optax._src.aliases.chain import optimizer
from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar


@alias()
def block_rmsprop(
    learning_rate: Rate,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    *,
    nu_bits: int | None = None,
    **shared: Unpack[Options],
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
    return optimizer(learning_rate, b1=None, b2=decay, eps=eps, bias_correction=False, nu_bits=nu_bits, **shared)


@alias()
def block_adagrad(
    learning_rate: Rate, eps: Scalar = 1e-8, **shared: Unpack[Options]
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
    return optimizer(learning_rate, b1=None, b2=None, eps=eps, **shared)


@alias()
def block_adafom(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    eps: Scalar = 1e-8,
    *,
    mu_dtype: jax.typing.DTypeLike | None = None,
    **shared: Unpack[Options],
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
    return optimizer(learning_rate, b1, b2=None, eps=eps, bias_correction=False, mu_dtype=mu_dtype, **shared)


@alias()
def block_amsgrad(
    learning_rate: Rate, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8, **shared: Unpack[AdamOptions]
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
    return optimizer(learning_rate, b1, b2, eps, amsgrad=True, **shared)


@alias()
def block_adabelief(
    learning_rate: Rate, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8, **shared: Unpack[AdamOptions]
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
    return optimizer(learning_rate, b1, b2, eps, belief=True, **shared)
