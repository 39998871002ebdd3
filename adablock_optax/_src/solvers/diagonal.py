"""Blocks of one coordinate: Adam's update."""

import dataclasses

import jax.numpy as jnp

from adablock_optax._src.solvers.interface import Solver
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution, inverse_root, variance_of


@dataclasses.dataclass(frozen=True)
class DiagonalSolver(Solver):
    """What blocks of one get, whichever solver was asked for."""

    name = "diagonal"

    def solve(self, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str) -> Solution:
        """Divides by the root of each variance."""
        return solve(operands, scalars)


def solve(operands: Operands, scalars: Scalars) -> Solution:
    """Preconditions by V's diagonal alone."""
    variance = jnp.abs(variance_of(operands.moment)) * scalars.scale  # It is negative while a new leaf is measured.
    unseen = variance == 0
    peaks = None
    if operands.peaks is not None:
        variance = peaks = jnp.maximum(variance, operands.peaks)
    root = jnp.sqrt(jnp.where(unseen, 1, variance))  # The inner `where` keeps the derivative finite.
    return jnp.where(unseen, 0, operands.direction * inverse_root(root, scalars)), peaks
