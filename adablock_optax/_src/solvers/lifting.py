"""Keeps one large coordinate from stopping the rest of its block.

Eigenvalues under the floor are raised to it, and the floor is relative to the block's trace. A coordinate whose
variance is near the floor would therefore barely move, though its variance is known to full precision. So it is
lifted first. With a = √V̂[i, i] + eps, which is what Adam divides by, and the level L = √(32 floor × trace):

    s = max(1, L / a)

multiplies its entry of m, its row and column of V, and a. The result is not scaled back. The block's gradient is
still whitened, a lifted coordinate that is uncorrelated with the others gets Adam's step, and a block with no
variance under L² is unchanged.

With variances of 1e8 and 1 in float32, L is 55. The second coordinate is solved as if its gradients were 55 times
what they are.
"""

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.solvers import problem
from adablock_optax._src.solvers.problem import Scalars

LEVEL_IN_FLOORS = 32


def factors(variance: jax.Array, trace: jax.Array, scalars: Scalars) -> jax.Array:
    """Each coordinate's s, from V's diagonal `[..., size]` and its trace `[..., 1]`.

    Under spectrum clipping, 1 / L and 1 / a are clipped first, so that s lifts no further than the bounds allow.
    """
    share = LEVEL_IN_FLOORS * problem.floor(variance.dtype)
    lifted = (variance * scalars.scale != 0) & (variance < share * trace)
    root_of_scale = jnp.sqrt(scalars.scale)
    level = jnp.sqrt(share * trace) * root_of_scale
    # A variance that is close to underflow is not known to full precision after all.
    least = (share * problem.least_trace(variance.dtype)) ** 0.5 * root_of_scale
    own = jnp.maximum(jnp.sqrt(jnp.where(lifted, variance, trace)) * root_of_scale + scalars.eps, least)
    if scalars.bounds is not None:
        lower, upper = scalars.bounds
        level, own = (_clip_inverse(x, lower, upper) for x in (level, own))
    return jnp.where(lifted, jnp.maximum(ratio(level, own), 1), 1)


def _clip_inverse(x: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    """1 / clip(1 / x, lower, upper), exactly x within the bounds and with no infinity at a bound of 0."""
    return jnp.where(x * lower > 1, ratio(1, lower), jnp.where(x * upper < 1, ratio(1, upper), x))


def lifted_root(root: jax.Array, factor: jax.Array, eps: jax.Array) -> jax.Array:
    """The root that, with eps added, is `factor` times as large."""
    return factor * root + (factor - 1) * eps


def unlifted_root(root: jax.Array, factor: jax.Array, eps: jax.Array) -> jax.Array:
    """The inverse of `lifted_root`, or 0 where that is negative."""
    return jnp.maximum(root - (factor - 1) * eps, 0) / factor


def lift(matrix: jax.Array, factor: jax.Array, eps: jax.Array) -> jax.Array:
    """Lifts matrices `[..., size, size]` by factors `[..., size]`. `eps` is in the units of the matrices' root."""
    scaled = matrix * factor[..., :, None] * factor[..., None, :]
    lifted, identity = factor > 1, jnp.eye(factor.shape[-1], dtype=bool)
    root = lifted_root(jnp.sqrt(jnp.where(lifted, jnp.diagonal(matrix, 0, -2, -1), 1)), factor, eps)
    return jnp.where(identity & lifted[..., None], (root * root)[..., None], scaled)


def by_rank(factor: jax.Array, unseen: jax.Array) -> jax.Array:
    """The factor that goes with each ascending eigenvalue: the smallest were lifted the most.

    Coordinates that have had no gradient give eigenvalues of 0, which come first, and take the largest factor.
    """
    return jnp.sort(jnp.where(unseen, factor.max(-1, keepdims=True), factor), descending=True)
