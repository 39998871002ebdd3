"""AdaBlock, with weight decay and with spectrum clipping."""

from typing import Unpack

import optax

from adablock_optax._src.aliases.arguments import AdamOptions, Rate, StepOptions, alias
from adablock_optax._src.aliases.chain import block_step, clip_toward_sgd, optimizer
from adablock_optax._src.axes import warning
from adablock_optax._src.basics.checks import Scalar


@alias()
def scale_by_adablock(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8, **shared: Unpack[StepOptions]
) -> optax.GradientTransformationExtraArgs:
    """Rescales updates as AdaBlock does, with no learning rate and no change of sign.

    It is to `adablock` what `optax.scale_by_adam` is to `optax.adam`.
    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        update = (V̂^½ + eps I)⁻¹ m̂

    Examples:
        >>> tx, params = ab.scale_by_adablock(partition=ab.Full()), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]  # Adam's would be [1, 1].
        [0.6, 0.8]
    """
    return warning.given_once(optax.chain(*block_step(b1, b2, eps, **shared)))


@alias()
def adablock(
    learning_rate: Rate, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8, **shared: Unpack[AdamOptions]
) -> optax.GradientTransformationExtraArgs:
    """Adam with a block-diagonal second moment, which learns how small groups of weights move together.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate (V̂^½ + eps I)⁻¹ m̂

    With blocks of one it is `optax.adam`. The state is `block_size // 2 + 2` floats a weight.

    Examples:
        >>> tx = ab.adablock(0.1)
        >>> params = {"kernel": jnp.ones((4, 2))}
        >>> updates, state = tx.update(params, tx.init(params))  # The gradient of ½‖x‖² is x.
        >>> print(f"{optax.apply_updates(params, updates)['kernel'][0, 0]:.2f}")
        0.95
    """
    return optimizer(learning_rate, b1, b2, eps, **shared)


@alias(weight_decay=1e-4)
def adablockw(
    learning_rate: Rate, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8, **shared: Unpack[AdamOptions]
) -> optax.GradientTransformationExtraArgs:
    """AdamW with a block-diagonal second moment: AdaBlock with decoupled weight decay.

    The weights are split into small blocks. For each block x with gradient g, at step t:

        m = b1 m + (1 - b1) g,      m̂ = m / (1 - b1ᵗ)
        V = b2 V + (1 - b2) g gᵀ,   V̂ = V / (1 - b2ᵗ)
        x = x - learning_rate ((V̂^½ + eps I)⁻¹ m̂ + weight_decay x)

    With blocks of one it is `optax.adamw`, whose defaults it shares. The state is `block_size // 2 + 2` floats a
    weight.

    Examples:
        >>> tx, params = ab.adablockw(0.1, weight_decay=0.5), {"kernel": jnp.ones((4, 2))}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates)['kernel'][0, 0]:.2f}")  # Step and decay are 0.05 each.
        0.90
    """
    return optimizer(learning_rate, b1, b2, eps, **shared)


@alias(weight_decay=0.0)
def adablock_clip(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    final_learning_rate: Scalar = 0.1,
    gamma: Scalar = 1e-3,
    base_learning_rate: Scalar | None = None,
    **shared: Unpack[AdamOptions],
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock with spectrum clipping, which turns it gradually into momentum SGD.

    It takes `adablock`'s step, but at step t the eigenvalues of `learning_rate (V̂^½ + eps I)⁻¹` are clipped to

        α [1 - 1/(gamma t + 1),  1 + 1/(gamma t)],   α = final_learning_rate * learning_rate(t) / base_learning_rate.

    With `partition=Diagonal()` it has AdaBound's bounds, and becomes AdaBound after some tens of steps. Until then
    its clipped steps are up to `1 / (1 - b1)` times as long, since it corrects m's bias outside the bounds, and
    AdaBound inside them.

    Examples:
        >>> schedule = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 500, 20_000)
        >>> tx = ab.adablock_clip(schedule, base_learning_rate=1e-3, final_learning_rate=1.0, gamma=10 / 20_000)
    """
    clip = clip_toward_sgd(learning_rate, final_learning_rate, gamma, base_learning_rate)
    return optimizer(learning_rate, b1, b2, eps, before_solve=[clip], **shared)
