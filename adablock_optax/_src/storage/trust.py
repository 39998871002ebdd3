"""Repairs V in floats after an edit from outside, which shows in the variances.

Before a gradient is added, each coordinate is given a trust: the share of its old correlations that it keeps.

| The variance is | Trust | Because |
|---|---|---|
| 0 | 0 | The weight's state was reset, but half of its correlations lie in its partners' slots. |
| Negative | 0 | The leaf is new, as in `newcomers.py`. |
| Exact in bfloat16 | A little under 1 | V was rounded, which can take its least eigenvalues to 0 or below. |
| Anything else | 1 | |

No update leaves a variance that is exact in bfloat16, so a sound V is never touched, and a rounded one only once.
`csrc/algorithm/products.h` is the native version.
"""

import math

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import leading_bits
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.storage.packing import is_variance

BFLOAT16_FRACTION = 7


def of(variance: jax.Array, size: int, carry: Scalar) -> jax.Array:
    """The trust in each coordinate, in blocks of `size`. With a `carry` of 0, there is none in any."""
    # Rounding errs by up to 2⁻⁸ in each entry, which moves an eigenvalue by about √size times that.
    if_rounded = jnp.asarray(1 - math.sqrt(size) / 256, variance.dtype)
    return jnp.where(variance <= 0, 0, carry * jnp.where(_looks_rounded(variance), if_rounded, 1))


def repaired(moment: jax.Array, own: jax.Array, partners: jax.Array) -> jax.Array:
    """V, from the trust in each coordinate and in each slot's partner.

    An entry is lowered only if both its variances look rounded. In a state from version 0.1.0, one may by chance.
    """
    own = own[..., None]
    kept = jnp.where(own * partners == 0, 0, jnp.where(own > partners, own, partners))
    kept = jnp.where(is_variance(moment), 1, kept)
    return jnp.where(kept == 0, 0, moment * kept)  # An entry that has overflowed is dropped too.


def marked_as_sound(moment: jax.Array) -> jax.Array:
    """V, with one bit added to each entry that would otherwise look rounded."""
    return jnp.where(_looks_rounded(moment), moment * (1 + float(jnp.finfo(moment.dtype).eps)), moment)


def _looks_rounded(values: jax.Array) -> jax.Array:
    return leading_bits(values, BFLOAT16_FRACTION) == values
