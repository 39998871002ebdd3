"""RAdaBlock: the block update on a few random leaves a step."""

from typing import Unpack

import optax

from adablock_optax._src.aliases.arguments import AdamOptions, Rate, alias
from adablock_optax._src.aliases.chain import clip_toward_sgd, optimizer
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.stages.mask import random_layer_mask


@alias()
def radablock(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    num_layers: int = 2,
    seed: int = 0,
    **shared: Unpack[AdamOptions],
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock on a few random leaves in each step, and Adam on the others.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate (V̂^½ + eps I)⁻¹ m̂

    Each step draws `num_layers` of the leaves that have blocks. Those are solved as above, and the others use only V's
    diagonal, as Adam does. Every V is still updated, so this saves time where the solve is slow, and no memory.

    Examples:
        >>> tx, params = ab.radablock(0.1, num_layers=1), [{"kernel": jnp.ones((4, 1))}] * 3
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> sorted(round(float(layer["kernel"][0, 0]), 2) for layer in updates)  # Two are Adam's steps.
        [-0.1, -0.1, -0.05]
    """
    return optimizer(learning_rate, b1, b2, eps, before_solve=[random_layer_mask(num_layers, seed)], **shared)


@alias(weight_decay=1e-4)
def radablockw(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    num_layers: int = 2,
    seed: int = 0,
    **shared: Unpack[AdamOptions],
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock on a few random leaves in each step and Adam on the others, with decoupled weight decay.

    It takes `radablock`'s step, and also subtracts `learning_rate * weight_decay * x` from each weight x.

    Examples:
        >>> tx, params = ab.radablockw(0.1, num_layers=1), [{"kernel": jnp.ones((4, 1))}] * 3
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> sorted(round(float(layer["kernel"][0, 0]), 2) for layer in updates)  # Two are Adam's steps.
        [-0.1, -0.1, -0.05]
    """
    return optimizer(learning_rate, b1, b2, eps, before_solve=[random_layer_mask(num_layers, seed)], **shared)


@alias(weight_decay=0.0)
def radablock_clip(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    num_layers: int = 2,
    seed: int = 0,
    final_learning_rate: Scalar = 0.1,
    gamma: Scalar = 1e-3,
    base_learning_rate: Scalar | None = None,
    **shared: Unpack[AdamOptions],
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock on a few random leaves in each step and Adam on the others, turning gradually into momentum SGD.

    It takes `radablock`'s step, but on every leaf the eigenvalues of `learning_rate (V̂^½ + eps I)⁻¹` are clipped as in
    `adablock_clip`. At step t, the bounds are

        α [1 - 1/(gamma t + 1),  1 + 1/(gamma t)],   α = final_learning_rate * learning_rate(t) / base_learning_rate.

    Examples:
        >>> tx, params = ab.radablock_clip(0.1, num_layers=1), [{"kernel": jnp.ones((4, 1))}] * 3
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> sorted(round(float(layer["kernel"][0, 0]), 2) for layer in updates)  # Two are Adam's steps.
        [-0.1, -0.1, -0.05]
    """
    clip = clip_toward_sgd(learning_rate, final_learning_rate, gamma, base_learning_rate)
    return optimizer(learning_rate, b1, b2, eps, before_solve=[random_layer_mask(num_layers, seed), clip], **shared)
