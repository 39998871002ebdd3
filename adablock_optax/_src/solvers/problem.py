"""What every solver is given, and what it must do with it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.storage.encoding import Coded


class Operands(NamedTuple):
    """The arrays of a solve.

    Attributes:
        direction: m, in the leaf's shape.
        moment: V, packed: the leaf's shape and one more axis. Only the built-in solvers are given it in codes.
        peaks: For AMSGrad, each block's largest eigenvalues of V̂ so far, ascending along the block.
    """

    direction: jax.Array
    moment: jax.Array | Coded
    peaks: jax.Array | None = None


class Scalars(NamedTuple):
    """The numbers of a solve.

    Attributes:
        scale: V̂ = scale * V.
        eps: Added to the root of each eigenvalue.
        bounds: The least and greatest eigenvalue that `(sqrt(V̂) + eps I)⁻¹` may have.
        reach: A block's result is cut back to this length, or to that of Adam's if that is longer.
        shrinkage: The share by which V's correlations are lowered. Only the built-in solvers are given one.
    """

    scale: jax.Array
    eps: jax.Array
    bounds: tuple[jax.Array, jax.Array] | None = None
    reach: jax.Array | None = None
    shrinkage: jax.Array | None = None


Solution = tuple[jax.Array, jax.Array | None]
"""The preconditioned direction, and the new peaks."""


MOST_NOISE = 2**-9
"""Rounding to bfloat16 cannot take an eigenvalue further below 0 than this share of the trace. An edit of V can."""


def variance_of(moment: jax.Array | Coded) -> jax.Array:
    """V's diagonal, in the leaf's shape."""
    return moment.variance if isinstance(moment, Coded) else moment[..., 0]


def floor(dtype: jnp.dtype) -> float:
    """Eigenvalues under `floor * trace(V)` are rounding noise, and are raised to that."""
    return 8 * float(jnp.finfo(dtype).eps)


def ordinary_drift(dtype: jnp.dtype) -> float:
    """Rounding alone leaves no eigenvalue further below 0 than this share of the trace."""
    return 8 * floor(dtype)


def least_trace(dtype: jnp.dtype) -> float:
    """A smaller trace counts as this, so that the floor stays above what V loses to underflow."""
    return 1024 * float(jnp.finfo(dtype).tiny) / floor(dtype)


def largest_trace(dtype: jnp.dtype) -> float:
    """A block of V̂ with a larger trace has no solution, since the trace's inverse would underflow."""
    return 1 / float(jnp.finfo(dtype).tiny)


def inverse_root(root: jax.Array, scalars: Scalars) -> jax.Array:
    """The preconditioner's eigenvalue, from the root of V̂'s."""
    inverse = 1 / (root + scalars.eps)
    return inverse if scalars.bounds is None else jnp.clip(inverse, *scalars.bounds)
