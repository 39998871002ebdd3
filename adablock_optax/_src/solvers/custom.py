"""Runs a user's own solver, and does around it what the built-in ones do for themselves."""

import jax
import jax.numpy as jnp

from adablock_optax._src.solvers import eigh, guard
from adablock_optax._src.solvers.interface import Solver
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution, variance_of
from adablock_optax._src.storage import encoding, packing
from adablock_optax._src.storage.encoding import Coded


def solve(solver: Solver, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str) -> Solution:
    """Hands the solver V in floats, with its correlations lowered, and guards what comes back."""
    moment = operands.moment
    if isinstance(moment, Coded):
        moment = decoded(moment, (), size, axis)
    if scalars.shrinkage is not None:
        moment *= jnp.where(packing.is_variance(moment), 1, 1 - scalars.shrinkage)
    solution = solver.solve(operands._replace(moment=moment), scalars._replace(shrinkage=None), size, axis, platform)
    diagonal_only = operands._replace(moment=variance_of(moment)[..., None])
    return eigh.in_chunks(
        lambda chunk: guard.guarded(chunk[0], chunk[1], scalars), (solution, diagonal_only), size, axis
    )


def decoded(moment: Coded, scalars: tuple[()], size: int, axis: int) -> jax.Array:
    """The kernel that takes a whole leaf's V from codes to packed floats. No built-in solver needs it."""
    slots = moment.codes.shape[-1] + 1
    return eigh.in_chunks(lambda chunk: packing.pack(encoding.decode(chunk), slots), moment, size, axis)
