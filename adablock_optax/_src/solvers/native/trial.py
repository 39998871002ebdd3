"""Tries a native solver on a small problem whose answer NumPy's `eigh` gives."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from adablock_optax._src.solvers.native.library import LocalSolve
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.storage import encoding
from adablock_optax._src.storage.encoding import Coded, Rates, Sample

TOLERANCE = 2e-3
"""Of the largest entry. A right solver is within about a fiftieth of this."""

_EPS, _BOUNDS = 0.01, (0.7, 1.1)

LocalAccumulate = Callable[[Sample, Rates, int, int], Coded]


def fault(solve: LocalSolve, device: jax.Device, size: int, accumulate: LocalAccumulate | None = None) -> str | None:
    """How `solve` fails on blocks of `size`, to end "The solver ...". None if it is right.

    With `accumulate`, both are tried on V in codes.

    It may be called while JAX is tracing. JAX keeps its trace, its mesh and the like for each thread, so the trial
    runs in a new one.
    """
    attempt = _largest_error if accumulate is None else functools.partial(_largest_error_with_codes, accumulate)
    with ThreadPoolExecutor(1) as thread:
        try:
            error = thread.submit(attempt, solve, device, size).result()
        except Exception as failure:  # XLA's errors have several types, and none may stop the training.
            return f"failed to run ({str(failure).partition(chr(10))[0]})"
    return None if error < TOLERANCE else f"gave a wrong result for blocks of {size} (an error of {error:.1g})"


def _blocks(rng: np.random.Generator, count: int, size: int, slots: int) -> list[np.ndarray]:
    """Random blocks' m, V and peaks, and then their plain solution, their clipped AMSGrad one, and its new peaks."""
    samples = rng.normal(size=(count, 4 * size, size))
    matrix = samples.swapaxes(1, 2) @ samples / (4 * size)
    direction, peaks = rng.normal(size=(count, size)), np.sort(rng.uniform(0.5, 1.5, (count, size)))
    row = np.arange(size)[:, None]
    moment = matrix[:, row, (row + np.arange(slots)) % size]

    values, vectors = np.linalg.eigh(matrix)
    new_peaks = np.maximum(values, peaks)
    gains = 1 / (np.sqrt(values) + _EPS), np.clip(1 / (np.sqrt(new_peaks) + _EPS), *_BOUNDS)
    plain, clipped = (np.einsum("nij,nj,nkj,nk->ni", vectors, gain, vectors, direction) for gain in gains)
    return [direction, moment, peaks, plain, clipped, new_peaks]


def _largest_error(solve: LocalSolve, device: jax.Device, size: int) -> float:
    """Each row of the leaf is a whole block and a short one. There are enough rows to occupy several warps."""
    rng, rows, slots = np.random.default_rng(0), 1 + 256 // size, size // 2 + 1
    whole, short = _blocks(rng, rows, size, slots), _blocks(rng, rows, size // 2 + 1, slots)
    arrays = [np.concatenate(pair, axis=1).astype(np.float32) for pair in zip(whole, short, strict=True)]

    @jax.jit
    def both_methods(operands: Operands, scalars: Scalars) -> tuple[Solution, Solution]:
        plain = solve(operands._replace(peaks=None), scalars._replace(bounds=None), size, 1)
        return plain, solve(operands, scalars, size, 1)

    scalars = jax.tree.map(np.float32, Scalars(1.0, _EPS, _BOUNDS))  # type: ignore[arg-type]
    found = jax.device_get(both_methods(*jax.device_put((Operands(*arrays[:3]), scalars), device)))  # type: ignore[arg-type]
    errors = [np.abs(x - y).max() / np.abs(y).max() for x, y in zip(jax.tree.leaves(found), arrays[3:], strict=True)]
    return float(np.max(errors))


def _largest_error_with_codes(accumulate: LocalAccumulate, solve: LocalSolve, device: jax.Device, size: int) -> float:
    """Adds a gradient to random codes of each width, as `encoding` does, and solves with the result."""
    rng, shape = np.random.default_rng(0), (1 + 256 // size, size)
    vector, direction, variance = rng.uniform(0.5, 1.5, (3, *shape)).astype(np.float32)
    seeds = rng.integers(2**32, size=shape, dtype=np.uint32)
    rates, scalars = jax.tree.map(np.float32, (Rates(0.9, 0.1), Scalars(1.0, _EPS)))  # type: ignore[arg-type]

    @jax.jit
    def step(sample: Sample, direction: jax.Array, rates: Rates, scalars: Scalars) -> tuple:
        found = accumulate(sample, rates, size, 1)
        update, _ = solve(Operands(direction, found), scalars, size, 1)
        return found, encoding.accumulate(sample, rates), encoding.decode(found), update

    slots, errors = encoding.slots(size), []
    in_use = np.arange(size * slots).reshape(size, slots) < size * (size - 1) // 2
    for dtype in encoding.CODE_TYPES.values():
        reach = np.iinfo(dtype).max // 10  # Correlations this weak keep V well conditioned.
        codes = (rng.integers(-reach, reach, (*shape, slots)) * in_use).astype(dtype)
        arguments = Sample(vector, Coded(variance, codes), seeds), direction, rates, scalars  # type: ignore[arg-type]
        found, expected, matrix, update = jax.device_get(step(*jax.device_put(arguments, device)))
        values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
        solution = np.einsum("nij,nj,nkj,nk->ni", vectors, 1 / (np.sqrt(np.abs(values)) + _EPS), vectors, direction)
        codes_apart = np.abs(found.codes.astype(int) - expected.codes).max()
        errors += [
            np.abs(update - solution).max() / np.abs(solution).max(),
            np.abs(found.variance - expected.variance).max(),
            max(0, codes_apart - 1),  # A value that lies at a boundary may round either way.
        ]
    return float(np.max(errors))
