"""What the CPU's and the GPU's native solvers share: the calls to their library, on each device's own blocks."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from adablock_optax._src.execution.opaque import opaque
from adablock_optax._src.solvers import eigh, spectral
from adablock_optax._src.solvers.interface import CodeSolver
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.storage import encoding, products
from adablock_optax._src.storage.encoding import Coded, Rates, Sample


@dataclasses.dataclass(frozen=True)
class NativeSolver(CodeSolver):
    """A solver in a library. `csrc/boundary.h` reads the calls that this makes.

    Attributes:
        path: The library.
        platform: Where it runs.
        target: The name of its custom call.
    """

    name = "native"
    path: Path
    platform: str
    target: str

    def runs_on(self, platform: str) -> bool:
        """Only its own platform."""
        return platform == self.platform

    def scratch(self, size: int, swept_blocks: int) -> list[jax.ShapeDtypeStruct]:
        """The memory that a call takes from XLA, as results before its own, for QL sweeps on so many blocks."""
        return []

    def solve(self, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str) -> Solution:
        """Has each device solve its own blocks. Derivatives come from the eigh solver."""
        local = functools.partial(self.solve_locally, size=size, axis=axis)
        by_eigh = functools.partial(eigh.plain, spectral.solve, platform, size=size, axis=axis)
        grain = eigh.grain(operands.direction.ndim, size, axis)
        return opaque(local, by_eigh, grain, f"solve by {self.target}")(operands, scalars)

    def accumulate_floats(self, arrays: tuple[jax.Array, jax.Array], rates: Rates, size: int, axis: int) -> jax.Array:
        """`products.accumulate`, which stands in under differentiation."""
        local = functools.partial(self.accumulate_floats_locally, size=size, axis=axis)
        plain = functools.partial(products.accumulate, size=size, axis=axis)
        grain = eigh.grain(arrays[0].ndim, size, axis)
        return opaque(local, plain, grain, f"floats by {self.target}", loop=False)(arrays, rates)

    def accumulate_codes(self, sample: Sample, rates: Rates, size: int, axis: int, platform: str) -> Coded:
        """Has each device add to its own codes. Nothing differentiates this, so nothing need stand in for it."""
        local = functools.partial(self.accumulate_codes_locally, size=size, axis=axis)
        grain = eigh.grain(sample.vector.ndim, size, axis)
        return opaque(local, local, grain, f"codes by {self.target}")(sample, rates)

    def solve_locally(self, operands: Operands, scalars: Scalars, size: int, axis: int) -> Solution:
        """Solves one device's blocks."""
        direction, stored, peaks = operands
        vectors = [direction] if peaks is None else [direction, peaks]
        # Beside codes, the diagonal is V's only slot.
        moment, codes = (stored.variance[..., None], [stored.codes]) if isinstance(stored, Coded) else (stored, [])

        no_limit = jnp.finfo(direction.dtype).max  # An infinity would trip `jax.debug_infs`.
        bounds, reach = scalars.bounds or (0.0, no_limit), no_limit if scalars.reach is None else scalars.reach
        kept = 1.0 if scalars.shrinkage is None else 1 - scalars.shrinkage
        if codes:
            kept *= 1 - encoding.shrinkage(*codes)
        numbers = jnp.stack([scalars.scale, scalars.eps, *bounds, reach, kept], dtype=direction.dtype)

        # Eigenvalues take QL sweeps in place of resolvents.
        spectrum = scalars.bounds is not None or peaks is not None
        run = direction.shape[axis]
        blocks = direction.size // run * math.ceil(run / size)
        scratch = self.scratch(size, blocks if spectrum else 0)
        results = jax.ffi.ffi_call(self.target, [*scratch, *map(jax.typeof, vectors)])(
            numbers, moment, *vectors, *codes, **_placement(size, axis), spectrum=spectrum
        )[len(scratch) :]
        return results[0], None if peaks is None else results[1]

    def accumulate_floats_locally(
        self, arrays: tuple[jax.Array, jax.Array], rates: Rates, size: int, axis: int
    ) -> jax.Array:
        """Adds a gradient to V on one device."""
        vector, moment = arrays
        return self._accumulate(rates, [moment], [vector], size, axis)[0]

    def accumulate_codes_locally(self, sample: Sample, rates: Rates, size: int, axis: int) -> Coded:
        """Adds a gradient to V's codes on one device."""
        return Coded(*self._accumulate(rates, sample.moment, [sample.vector, sample.seeds], size, axis))

    def _accumulate(
        self, rates: Rates, stored: Sequence[jax.Array], others: Sequence[jax.Array], size: int, axis: int
    ) -> Sequence[jax.Array]:
        """The arrays that store V, updated in place."""
        scratch = self.scratch(size, 0)
        aliases = {1 + index: len(scratch) + index for index in range(len(stored))}
        results = [*scratch, *map(jax.typeof, stored)]
        call = jax.ffi.ffi_call(self.target, results, input_output_aliases=aliases, vmap_method="broadcast_all")
        numbers = jnp.stack([0.0 if rate is None else rate for rate in rates], dtype=stored[0].dtype)
        return call(numbers, *stored, *others, **_placement(size, axis))[len(scratch) :]


def _placement(size: int, axis: int) -> Mapping[str, np.int64]:
    """The attributes that say where the blocks lie."""
    return {"size": np.int64(size), "axis": np.int64(axis)}
