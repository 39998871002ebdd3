"""Tries a native solver on small problems whose answers NumPy gives."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from adablock_optax._src.basics.trees import Tree
from adablock_optax._src.solvers.native.solver import NativeSolver
from adablock_optax._src.solvers.problem import Operands, Scalars
from adablock_optax._src.storage import encoding, packing
from adablock_optax._src.storage.encoding import Coded, Rates, Sample

TOLERANCE = 2e-3
"""Of the largest entry. A right solver is within about a sixth of this."""
SINGULAR_ALLOWANCE = 10
"""Rounding leaves a little of m outside a singular V's range, where the solve enlarges it a thousandfold."""

_EPS, _BOUNDS, _RATES = 0.01, (0.7, 1.1), (0.9, 0.1)


def fault(solver: NativeSolver, device: jax.Device, size: int, coded: bool = False) -> str | None:
    """How the solver fails on blocks of `size`, to end "The solver ...". None if it is right.

    It may be called while JAX is tracing. JAX keeps its trace, its mesh and the like for each thread, so the trial
    runs in a new one.
    """
    attempt = _largest_error_with_codes if coded else _largest_error
    with ThreadPoolExecutor(1) as thread:
        try:
            error = thread.submit(attempt, solver, device, size).result()
        except Exception as failure:  # XLA's errors have several types, and none may stop the training.
            return f"failed to run ({str(failure).partition(chr(10))[0]})"
    return None if error < TOLERANCE else f"gave a wrong result for blocks of {size} (an error of {error:.1g})"


class _Case(NamedTuple):
    """A leaf's m, V and peaks, and then what a solver should make of them.

    Attributes:
        plain: The solution with no bounds and no peaks.
        clipped: The solution with both.
        new_moment: V, once m has been added to it as a gradient.
    """

    direction: np.ndarray
    moment: np.ndarray
    peaks: np.ndarray
    plain: np.ndarray
    clipped: np.ndarray
    new_peaks: np.ndarray
    new_moment: np.ndarray


def _blocks(rng: np.random.Generator, count: int, size: int, slots: int, singular: bool, eps: float) -> _Case:
    """Random blocks, `[count, size, ...]`. As in training, m is a mean of the gradients that made V."""
    gradients = rng.normal(size=(count, size // 4 + 1 if singular else 4 * size, size))
    if singular:
        gradients[::3, 1:] = 0  # Some have had one gradient only.
        gradients[1::3, :, 0] = 0  # Some have a coordinate that has had none.
    matrix = gradients.swapaxes(1, 2) @ gradients / gradients.shape[1]
    direction = gradients.sum(1) / gradients.shape[1] ** 0.5
    peaks = rng.uniform(0.5, 1.5, (count, 1)) + np.linspace(0, 0.1, size)

    values, vectors = np.linalg.eigh(matrix)
    new_peaks = np.maximum(values, peaks)
    in_range = values > 1e-10  # m has no part along the other eigenvectors.
    gains = in_range / (np.sqrt(np.abs(values)) + eps), np.clip(1 / (np.sqrt(new_peaks) + eps), *_BOUNDS)
    plain, clipped = (np.einsum("nij,nj,nkj,nk->ni", vectors, gain, vectors, direction) for gain in gains)

    new_matrix = _RATES[0] * matrix + _RATES[1] * direction[:, :, None] * direction[:, None, :]
    row = np.arange(size)[:, None]
    moment, new_moment = (x[:, row, (row + np.arange(slots)) % size] for x in (matrix, new_matrix))
    return _Case(direction, moment, peaks, plain, clipped, new_peaks, new_moment)


def _leaf(rng: np.random.Generator, outer: int, inner: int, size: int, singular: bool, eps: float) -> _Case:
    """A leaf `[outer, run, inner]`, whose runs are each a whole block and a short one."""
    slots = packing.slots_for(size)
    whole, short = (_blocks(rng, outer * inner, length, slots, singular, eps) for length in (size, slots))
    runs = (np.concatenate(pair, axis=1).astype(np.float32) for pair in zip(whole, short, strict=True))
    return _Case(*(x.reshape(outer, inner, *x.shape[1:]).swapaxes(1, 2) for x in runs))


def _largest_error(solver: NativeSolver, device: jax.Device, size: int) -> float:
    """Tries both methods and V's update, on two leaves.

    In the first, a block's coordinates are adjacent and V is well conditioned. In the second, blocks run along an
    earlier axis as in a Flax kernel, V is singular as in the first steps, and there are several tiles of blocks.
    """

    @jax.jit
    def everything(operands: Operands, scalars: Scalars, rates: Rates) -> list[jax.Array | None]:
        plain, _ = solver.solve_locally(operands._replace(peaks=None), scalars._replace(bounds=None), size, 1)
        clipped, new_peaks = solver.solve_locally(operands, scalars, size, 1)
        new_moment = solver.accumulate_floats_locally(operands[:2], rates, size, 1)  # type: ignore[arg-type]
        return [plain, clipped, new_peaks, new_moment]

    rng, errors = np.random.default_rng(0), []
    for outer, inner, singular, eps in [(1 + 256 // size, 1, False, _EPS), (2, 1 + 600 // size, True, 1e-8)]:
        case = _leaf(rng, outer, inner, size, singular, eps)
        numbers = jax.tree.map(np.float32, (Scalars(1.0, eps, _BOUNDS), Rates(*_RATES)))  # type: ignore[arg-type]
        found = jax.device_get(everything(*jax.device_put((Operands(*case[:3]), *numbers), device)))  # type: ignore[arg-type]
        plain, *others = (np.abs(x - y).max() / np.abs(y).max() for x, y in zip(found, case[3:], strict=True))
        errors += [plain / SINGULAR_ALLOWANCE if singular else plain, *others]
    return float(np.max(errors))


def _largest_error_with_codes(solver: NativeSolver, device: jax.Device, size: int) -> float:
    """Adds a gradient to random codes, as `encoding` does, and solves with the result.

    Codes of one width have their blocks on the leaf's last axis, and those of the other on its first.
    """

    @jax.jit(static_argnames="axis")
    def step(sample: Sample, direction: jax.Array, rates: Rates, scalars: Scalars, axis: int) -> tuple:
        def swapped(arrays: Tree) -> Tree:
            return jax.tree.map(lambda x: x.swapaxes(axis, 1), arrays)

        found = solver.accumulate_codes_locally(swapped(sample), rates, size, axis)
        update, _ = solver.solve_locally(Operands(swapped(direction), found), scalars, size, axis)
        return swapped(found), encoding.accumulate(sample, rates), encoding.decode(swapped(found)), swapped(update)

    rng, shape = np.random.default_rng(0), (1 + 256 // size, size)
    vector, direction, variance = rng.uniform(0.5, 1.5, (3, *shape)).astype(np.float32)
    seeds = rng.integers(2**32, size=shape, dtype=np.uint32)
    rates, scalars = jax.tree.map(np.float32, (Rates(*_RATES), Scalars(1.0, _EPS)))  # type: ignore[arg-type]
    slots, errors = encoding.slots(size), []
    in_use = np.arange(size * slots).reshape(size, slots) < size * (size - 1) // 2
    for axis, dtype in enumerate(encoding.CODE_TYPES.values()):
        reach = np.iinfo(dtype).max // 10  # Correlations this weak keep V well conditioned.
        codes = (rng.integers(-reach, reach, (*shape, slots)) * in_use).astype(dtype)
        arguments = Sample(vector, Coded(variance, codes), seeds), direction, rates, scalars  # type: ignore[arg-type]
        found, expected, matrix, update = jax.device_get(step(*jax.device_put(arguments, device), axis=axis))
        values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
        solution = np.einsum("nij,nj,nkj,nk->ni", vectors, 1 / (np.sqrt(np.abs(values)) + _EPS), vectors, direction)
        codes_apart = np.abs(found.codes.astype(int) - expected.codes).max()
        errors += [
            np.abs(update - solution).max() / np.abs(solution).max(),
            np.abs(found.variance - expected.variance).max(),
            max(0, codes_apart - 1),  # A value that lies at a boundary may round either way.
        ]
    return float(np.max(errors))
