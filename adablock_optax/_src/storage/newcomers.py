"""Finds the variances of a leaf that `migrate` has added in the middle of a run.

All leaves share one count, whose bias correction no longer makes up for a V that starts at 0. And nothing is known of
the new leaf's gradients yet. So its variances start out negative, which marks them as being measured:

- Their magnitudes follow g² with a short memory, at the weight that the other leaves' V has by now.
- The leaf has no correlations meanwhile, and the guard gives it Adam's step from those magnitudes.
- They turn positive when the count reaches a multiple of `STEPS`. `migrate` rounds the count down to the one before.

`csrc/algorithm/newcomers.h` is the native version.
"""

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.checks import Scalar

STEPS, DECAY = 32, 0.9
"""How long the measuring takes, and its decay. That leaves the steps of each weight within about a sixth of true."""
UNMEASURED = -1e-30
"""The variance with which a new leaf starts."""


def signed_weight(count: jax.Array, b2: Scalar | None) -> jax.Array:
    """`Rates.measuring` at step `count`."""
    total = count if b2 is None else 1 - b2**count
    return jnp.where(count % STEPS == 0, 1, -1) * (1 - DECAY) * total


def measured(old: jax.Array, new: jax.Array, square: jax.Array, weight: Scalar) -> jax.Array:
    """The new variances, from the old ones and from what an ordinary update made of those."""
    decayed = jnp.where(weight < 0, DECAY * old, -DECAY * old)
    return jnp.where(old < 0, decayed + weight * square, new)
