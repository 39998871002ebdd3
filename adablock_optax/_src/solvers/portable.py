"""The native solvers' algorithm in plain JAX, for devices that have no native solver. It has never run on a TPU."""

import dataclasses
import functools

import jax.numpy as jnp

from adablock_optax._src.execution.deferred import deferred
from adablock_optax._src.execution.opaque import with_derivative_of
from adablock_optax._src.solvers import chunks, eigh, guard, resolvents, spectral
from adablock_optax._src.solvers.interface import CodeSolver
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution, variance_of
from adablock_optax._src.storage import encoding
from adablock_optax._src.storage.encoding import Coded, Rates, Sample

CHUNK_ENTRIES = 2**20
"""The entries of a chunk's dense matrices on one device. They take 4 MB in float32, and hold 4,096 blocks of 16."""


@dataclasses.dataclass(frozen=True)
class PortableSolver(CodeSolver):
    """Takes any block size and dtype, and makes no custom call.

    Attributes:
        only_on: The one platform on which to use it, or None for all.
    """

    name = "portable"
    slow_to_compile = True
    finds_eigenvalues = False
    only_on: str | None = None

    def runs_on(self, platform: str) -> bool:
        """Any platform, unless one is named."""
        return self.only_on in (None, platform)

    def solve(self, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str) -> Solution:
        """Solves one chunk of blocks after another. Derivatives come from the eigh solver."""

        def by_resolvents(operands: Operands, scalars: Scalars) -> Solution:
            return chunks.map_split_blocks(lambda chunk: _solve(chunk, scalars), operands, size, axis, _limit(size))

        by_eigh = functools.partial(eigh.plain, spectral.solve, platform, size=size, axis=axis)
        return with_derivative_of(by_eigh, deferred(by_resolvents, _like_a_solution))(operands, scalars)

    def accumulate_codes(self, sample: Sample, rates: Rates, size: int, axis: int, platform: str) -> Coded:
        """Decodes, updates and encodes one chunk of blocks after another."""
        accumulate = functools.partial(encoding.accumulate, rates=rates)
        return chunks.map_split_blocks(accumulate, sample, size, axis, _limit(size))


def _like_a_solution(operands: Operands, scalars: Scalars) -> Solution:
    """Has the type of a solution: in `shard_map`, it varies wherever any of the arguments does."""
    return operands.direction * variance_of(operands.moment) * scalars.scale * scalars.eps, None


def _limit(size: int) -> int:
    """The blocks in a chunk."""
    return max(1, CHUNK_ENTRIES // size**2)


def _solve(operands: Operands, scalars: Scalars) -> Solution:
    """Solves blocks shaped `[..., blocks, size]`."""
    matrix, direction, unseen, context = spectral.normalize(operands, scalars)

    # The resolvents need a trace and an eps of at most 1, so a larger eps sets the unit.
    unit = jnp.maximum(context.unit, scalars.eps)
    matrix = matrix * jnp.square(context.unit / unit)[..., None]

    # Blocks go last, where they fill a TPU's lanes: V is `[size, size, ..., blocks]`, and m `[size, ..., blocks]`.
    matrix, direction = jnp.moveaxis(matrix, (-2, -1), (0, 1)), jnp.moveaxis(direction / unit, -1, 0)
    result = resolvents.solve(matrix, direction, scalars.eps / unit[..., 0])
    return guard.guarded((jnp.where(unseen, 0, jnp.moveaxis(result, 0, -1)), None), operands, scalars)
