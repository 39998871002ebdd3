"""Runs a user's own solver, and does around it what the built-in ones do for themselves."""

import jax.numpy as jnp

from adablock_optax._src.solvers import conversion, eigh, guard, spectral
from adablock_optax._src.solvers.interface import Solver
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution, variance_of
from adablock_optax._src.storage.encoding import Coded
from adablock_optax._src.storage.packing import is_variance


def solve(solver: Solver, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str) -> Solution:
    """Hands the solver V in floats, with its correlations lowered, and guards what comes back."""
    moment = operands.moment
    if isinstance(moment, Coded):
        moment = conversion.decoded(moment, (), size, axis)
    if scalars.shrinkage is not None:
        moment *= jnp.where(is_variance(moment), 1, 1 - scalars.shrinkage)
    solution = solver.solve(operands._replace(moment=moment), scalars._replace(shrinkage=None), size, axis, platform)
    diagonal_only = operands._replace(moment=variance_of(moment)[..., None])
    return eigh.plain(_guard, "other", (solution, diagonal_only), scalars, size, axis)


def _guard(_: spectral.Eigh, chunk: tuple[Solution, Operands], scalars: Scalars) -> Solution:
    return guard.guarded(*chunk, scalars)
