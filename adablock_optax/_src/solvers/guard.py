"""Keeps each block's step within reason, whatever the state holds. `csrc/algorithm/guard.h` is the native version.

A state that was rounded, edited or restored under other arguments can hold an m and a V that no gradients could have
made together. Adam's step from m and V's diagonal is still sound then, so it is the measure:

1. A block that has no solution takes Adam's step. Its V has overflowed, or is far from positive semidefinite,
   as a new leaf's is too.
2. A step that is longer than both Adam's and `Scalars.reach` is cut back to the longer of the two.
"""

import jax
import jax.numpy as jnp

from adablock_optax._src.solvers import diagonal
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution


def guarded(solution: Solution, operands: Operands, scalars: Scalars) -> Solution:
    """Takes blocks shaped `[..., size]`. A solver says that a block has no solution by giving it NaN."""
    result, peaks = solution
    adams, _ = diagonal.solve(operands._replace(peaks=None), scalars)
    is_solved = jnp.isfinite(_squared_length(result))
    result = jnp.where(is_solved, result, 0)
    if scalars.reach is not None:
        limit = jnp.maximum(jnp.square(scalars.reach), _squared_length(adams))
        if scalars.bounds is not None:  # A lower bound lengthens the step on purpose.
            limit += _squared_length(scalars.bounds[0] * operands.direction)
        result = _cut_back(result, limit)
    if peaks is not None and operands.peaks is not None:
        peaks = jnp.where(is_solved, peaks, operands.peaks)
    return jnp.where(is_solved, result, adams), peaks


def _squared_length(blocks: jax.Array) -> jax.Array:
    return jnp.square(blocks).sum(-1, keepdims=True)


def _cut_back(blocks: jax.Array, squared_limit: jax.Array) -> jax.Array:
    square = _squared_length(blocks)
    too_long = square > squared_limit
    return blocks * jnp.sqrt(jnp.where(too_long, squared_limit, 1) / jnp.where(too_long, square, 1))
