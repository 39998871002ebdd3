"""Repairs V in floats after an edit from outside, which shows in the variances.

Before a gradient is added, each coordinate is given a trust, which decides what it keeps of its old correlations.

| The variance is | It keeps | Because |
|---|---|---|
| 0 | Nothing | The weight's state was reset, but half of its correlations lie in its partners' slots. |
| Negative | Nothing | The leaf is new, as in `newcomers.py`. |
| Exact in bfloat16 | Nearly all | V was rounded, which can take its least eigenvalues to 0 or below. |
| Anything else | All | |

No update leaves a variance that is exact in bfloat16, so a sound V is never touched, and a rounded one only once.
`csrc/algorithm/products.h` is the native version.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from adablock_optax._src.basics.arithmetic import leading_bits
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.storage.packing import is_variance

BFLOAT16_FRACTION = 7
NONE, ROUNDED, FULL = np.int8(0), np.int8(1), np.int8(2)
"""The levels of trust. They take a byte a weight, since they have to be stored while V is updated."""


def of(variance: jax.Array, carry: Scalar) -> jax.Array:
    """The trust in each coordinate. With a `carry` of 0, there is none in any."""
    return jnp.where((variance <= 0) | (carry == 0), NONE, jnp.where(_looks_rounded(variance), ROUNDED, FULL))


def repaired(moment: jax.Array, own: jax.Array, partners: jax.Array, size: int) -> jax.Array:
    """V in blocks of up to `size`, from the trust in each coordinate and in each slot's partner.

    An entry is lowered only if both its variances look rounded. In a state from version 0.1.0, one may by chance.
    """
    both = jnp.where(is_variance(moment), FULL, own[..., None] * partners)
    # Rounding errs by up to 2⁻⁸ of each entry, which moves an eigenvalue by about √size times that.
    return jnp.where(both == NONE, 0, jnp.where(both == ROUNDED, moment * (1 - math.sqrt(size) / 256), moment))


def marked_as_sound(moment: jax.Array) -> jax.Array:
    """V, with one bit added to each entry that would otherwise look rounded."""
    return jnp.where(_looks_rounded(moment), moment * (1 + float(jnp.finfo(moment.dtype).eps)), moment)


def _looks_rounded(values: jax.Array) -> jax.Array:
    return leading_bits(values, BFLOAT16_FRACTION) == values
