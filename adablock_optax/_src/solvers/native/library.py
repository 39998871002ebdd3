"""Loads a native library, and calls it."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from adablock_optax._src.execution.opaque import opaque
from adablock_optax._src.solvers import eigh, platforms, spectral
from adablock_optax._src.solvers.native import toolchain
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.storage import encoding
from adablock_optax._src.storage.encoding import Coded, Rates, Sample

MAX_SIZE = 128


@functools.cache
def load(path: Path, target: str, platform: str) -> ctypes.CDLL | str:
    """The library, with its handlers registered under `target`. Or else what is wrong, to end "The solver ..."."""
    if not path.exists():
        return f"is not built in {path.parent}"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"cannot be loaded ({error})"
    if not hasattr(library, toolchain.handler_symbol()):
        return "is stale: it was built from another version of the package"
    # Start the backend first. Until then a registration is only queued, and its failure would take the backend down.
    platforms.local_device(platform)
    try:
        for suffix in ("", toolchain.ACCUMULATE):
            handler = jax.ffi.pycapsule(getattr(library, toolchain.handler_symbol() + suffix))
            jax.ffi.register_ffi_target(target + suffix, handler, platform="CUDA" if platform == "cuda" else platform)
    except RuntimeError as error:
        return f"was refused by XLA ({error})"
    return library


def needs_spectrum(operands: Operands, scalars: Scalars) -> bool:
    """Whether the solve needs eigenvalues, and so takes QL sweeps in place of resolvents."""
    return scalars.bounds is not None or operands.peaks is not None


def call(
    target: str, operands: Operands, scalars: Scalars, size: int, axis: int, *scratch: jax.ShapeDtypeStruct
) -> Solution:
    """Calls the handler on one device's arrays. Any `scratch` comes first among its results, and is dropped."""
    vectors = [x for x in (operands.direction, operands.peaks) if x is not None]
    dtype = operands.direction.dtype
    bounds = scalars.bounds or (0.0, jnp.finfo(dtype).max)  # An infinity would trip `jax.debug_infs`.
    numbers = jnp.stack([scalars.scale, scalars.eps, *bounds], dtype=dtype)
    stored = operands.moment  # Beside codes, the diagonal is V's only slot.
    moment, codes = (stored.variance[..., None], [stored.codes]) if isinstance(stored, Coded) else (stored, [])
    results = jax.ffi.ffi_call(target, [*scratch, *map(jax.typeof, vectors)])(
        numbers,
        moment,
        *vectors,
        *codes,
        shrinkage=np.float64(encoding.shrinkage(*codes) if codes else 0),
        axis=np.int64(axis),
        size=np.int64(size),
        spectrum=needs_spectrum(operands, scalars),
    )[len(scratch) :]
    return results[0], None if operands.peaks is None else results[1]


def accumulate_locally(target: str, sample: Sample, rates: Rates, size: int, axis: int) -> Coded:
    """Adds a gradient to the codes on one device, in place."""
    results = [jax.typeof(array) for array in sample.moment]
    handler = jax.ffi.ffi_call(target + toolchain.ACCUMULATE, results, input_output_aliases={1: 0, 2: 1})
    arguments = jnp.stack(rates), *sample.moment, sample.vector, sample.seeds
    return Coded(*handler(*arguments, axis=np.int64(axis), size=np.int64(size)))


def accumulate_on_each_device(target: str, sample: Sample, rates: Rates, size: int, axis: int) -> Coded:
    """Has each device add to its own blocks. Nothing differentiates this, so nothing need stand in for it."""
    local = functools.partial(accumulate_locally, target, size=size, axis=axis)
    return opaque(local, local, eigh.grain(sample.vector.ndim, size, axis), f"accumulate by {target}")(sample, rates)


LocalSolve = Callable[[Operands, Scalars, int, int], Solution]
"""`(operands, scalars, size, axis) -> solution`, on one device."""


def on_each_device(
    solve: LocalSolve, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str
) -> Solution:
    """Has each device solve its own blocks. Derivatives come from the eigh solver."""
    grain = eigh.grain(operands.direction.ndim, size, axis)

    def local(operands: Operands, scalars: Scalars) -> Solution:
        return solve(operands, scalars, size, axis)

    portable = functools.partial(eigh.plain, spectral.solve, platform, size=size, axis=axis)
    return opaque(local, portable, grain, f"native on {platform}")(operands, scalars)
