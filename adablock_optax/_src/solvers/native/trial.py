"""Tries a native solver on small problems whose answers NumPy gives."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from adablock_optax._src.basics.trees import Tree
from adablock_optax._src.solvers.native.solver import NativeSolver
from adablock_optax._src.solvers.problem import Operands, Scalars
from adablock_optax._src.storage import encoding, newcomers, packing
from adablock_optax._src.storage.encoding import Coded, Rates, Sample

TOLERANCE = 2e-3
"""Of the largest entry. A right solver is within about a sixth of this."""
SINGULAR_ALLOWANCE = 10
"""Rounding leaves a little of m outside a singular V's range, where the solve enlarges it a thousandfold."""
UPDATE_TOLERANCE = 1e-5
"""For V in floats, whose update is only a few roundings. The smallest repair is far larger than this."""

_EPS, _BOUNDS, _RATES = 0.01, (0.7, 1.1), Rates(0.9, 0.1, measuring=-0.5)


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


class _Kind(NamedTuple):
    """A state of V to try, with the numbers that go with it.

    Attributes:
        draw: Takes a generator, a count and a size, and gives that many blocks' V and m.
        along_last_axis: Or else blocks run along an earlier axis, as in a Flax kernel, and fill several tiles.
        allowance: How many times the tolerance the plain solution may be out.
    """

    draw: Callable[[np.random.Generator, int, int], tuple[np.ndarray, np.ndarray]]
    along_last_axis: bool
    eps: float
    reach: float = 1e3
    dither: float = 0.0
    allowance: float = 1.0


def _moments(gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """V and m from `[blocks, steps, size]`. As in training, m is a mean of the gradients that made V."""
    steps = gradients.shape[1]
    return gradients.swapaxes(1, 2) @ gradients / steps, gradients.sum(1) / steps**0.5


def _sound(rng: np.random.Generator, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    return _moments(rng.normal(size=(count, 4 * size, size)))


def _singular(rng: np.random.Generator, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    gradients = rng.normal(size=(count, size // 4 + 1, size))
    gradients[::3, 1:] = 0  # Some have had one gradient only.
    gradients[1::3, :, 0] = 0  # Some have a coordinate that has had none.
    return _moments(gradients)


def _hard(rng: np.random.Generator, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """In turn, a block needs the lift, has no solution, and has a step that the guard must cut back."""
    matrix, direction = _sound(rng, count, size)
    matrix[::3, 0, :] = matrix[::3, :, 0] = 0
    matrix[::3, 0, 0], direction[::3, 0] = 1e-10, 1e-5
    matrix[1::3] += 4 * (1 - np.eye(size))
    matrix[2::3] += 3
    return matrix, direction


_KINDS = (
    _Kind(_sound, True, _EPS, dither=0.25),
    _Kind(_hard, True, 1e-8, reach=0.1),
    _Kind(_singular, False, 1e-8, allowance=SINGULAR_ALLOWANCE),
)


class _Case(NamedTuple):
    """A leaf's m, V and peaks, and then what a solver should make of them.

    Attributes:
        edited: V, with some coordinates that need each of the repairs.
        plain: The solution with no bounds and no peaks.
        clipped: The solution with both.
        new_moment: The edited V, once m has been added to it as a gradient.
    """

    direction: np.ndarray
    moment: np.ndarray
    peaks: np.ndarray
    edited: np.ndarray
    plain: np.ndarray
    clipped: np.ndarray
    new_peaks: np.ndarray
    new_moment: np.ndarray


def _solution(
    matrix: np.ndarray, direction: np.ndarray, peaks: np.ndarray, bounds: tuple[float, float], kind: _Kind
) -> tuple[np.ndarray, np.ndarray]:
    """The guarded step and the new peaks."""

    def gain(variances: np.ndarray) -> np.ndarray:
        return np.clip(1 / (np.sqrt(np.abs(variances)) + kind.eps), *bounds)

    values, vectors = np.linalg.eigh(matrix)
    new_peaks = np.maximum(values, peaks)
    in_range = new_peaks > 1e-11  # m has no part along the other eigenvectors.
    step = np.einsum("nij,nj,nkj,nk->ni", vectors, in_range * gain(new_peaks), vectors, direction)
    adams = direction * gain(matrix.diagonal(0, 1, 2))
    of_step, of_adams, of_direction = (np.square(x).sum(1, keepdims=True) for x in (step, adams, direction))
    limit = np.maximum(of_adams, kind.reach**2) + bounds[0] ** 2 * of_direction
    is_solved = values[:, :1] > -1e-6
    step = np.where(is_solved, step * np.sqrt(limit / np.maximum(of_step, limit)), adams)
    return step, np.where(is_solved, new_peaks, peaks)


def _edited_and_updated(matrix: np.ndarray, gradient: np.ndarray, largest_size: int) -> tuple[np.ndarray, np.ndarray]:
    """V after edits to its first three blocks, and after the update that repairs them. Later tiles need no repair."""
    size = matrix.shape[-1]
    is_variance, edited = np.eye(size, dtype=bool), matrix.astype(np.float32).astype(float)
    edited[0, 0, 0] = 0  # One weight was reset.
    edited[1][is_variance] = 2  # This looks rounded.
    edited[2][is_variance] = -1  # This is a new leaf's.
    kept = edited.copy()
    kept[0, 0, :] = kept[0, :, 0] = 0
    kept[1][~is_variance] *= 1 - largest_size**0.5 / 256
    kept[2] = 0
    updated = np.array(_RATES.decay * kept + _RATES.weight * gradient[:, :, None] * gradient[:, None, :])
    updated[2][is_variance] = _RATES.measuring * gradient[2] ** 2 - newcomers.DECAY
    return edited, updated


def _blocks(rng: np.random.Generator, kind: _Kind, count: int, size: int, largest_size: int) -> _Case:
    """Random blocks, `[count, size, ...]`."""
    matrix, direction = kind.draw(rng, count, size)
    peaks = rng.uniform(0.5, 1.5, (count, 1)) + np.linspace(0, 0.1, size)
    plain, _ = _solution(matrix, direction, 0 * peaks, (0, np.inf), kind)
    clipped, new_peaks = _solution(matrix, direction, peaks, _BOUNDS, kind)
    row = np.arange(size)[:, None]
    partner = (row + np.arange(packing.slots_for(largest_size))) % size
    matrices = matrix, *_edited_and_updated(matrix, direction, largest_size)
    moment, edited, new_moment = (x[:, row, partner] for x in matrices)
    return _Case(direction, moment, peaks, edited, plain, clipped, new_peaks, new_moment)


def _leaf(rng: np.random.Generator, kind: _Kind, size: int) -> _Case:
    """A leaf `[outer, run, inner]`, whose runs are each a whole block and a short one."""
    outer, inner = (1 + 256 // size, 1) if kind.along_last_axis else (2, 1 + 600 // size)
    whole, short = (_blocks(rng, kind, outer * inner, length, size) for length in (size, size // 2 + 1))
    runs = (np.concatenate(pair, axis=1).astype(np.float32) for pair in zip(whole, short, strict=True))
    return _Case(*(x.reshape(outer, inner, *x.shape[1:]).swapaxes(1, 2) for x in runs))


def _largest_error(solver: NativeSolver, device: jax.Device, size: int) -> float:
    """Tries both methods and V's update, on a leaf of each kind."""

    @jax.jit
    def everything(operands: Operands, edited: jax.Array, scalars: Scalars, rates: Rates) -> list[jax.Array | None]:
        plain, _ = solver.solve_locally(operands._replace(peaks=None), scalars._replace(bounds=None), size, 1)
        clipped, new_peaks = solver.solve_locally(operands, scalars, size, 1)
        new_moment = solver.accumulate_floats_locally((operands.direction, edited), rates, size, 1)
        return [plain, clipped, new_peaks, new_moment]

    rng, errors = np.random.default_rng(0), []
    for kind in _KINDS:
        case = _leaf(rng, kind, size)
        numbers = Scalars(1.0, kind.eps, _BOUNDS, kind.reach), _RATES._replace(dither=kind.dither)  # type: ignore[arg-type]
        arguments = Operands(*case[:3]), case.edited, *jax.tree.map(np.float32, numbers)  # type: ignore[arg-type]
        found = jax.device_get(everything(*jax.device_put(arguments, device)))
        plain, *others, update = (np.abs(x - y).max() / np.abs(y).max() for x, y in zip(found, case[4:], strict=True))
        errors += [plain / kind.allowance, *others, update * TOLERANCE / UPDATE_TOLERANCE]
    return float(np.max(errors))


def _largest_error_with_codes(solver: NativeSolver, device: jax.Device, size: int) -> float:
    """Tries both widths of code on both axes. Blocks one short of `size` have odd slots, whose codes move in bytes."""
    narrow, wide = encoding.CODE_TYPES.values()
    cases = (size, narrow, 0), (size, wide, 1), (size - 1, narrow, 1), (size - 1, wide, 0, _RATES._replace(carry=0.0))
    return float(np.max([_errors_with_codes(solver, device, *case) for case in cases]))


def _errors_with_codes(
    solver: NativeSolver, device: jax.Device, size: int, dtype: np.dtype, axis: int, rates: Rates = _RATES
) -> list[float]:
    """Adds a gradient to random codes, as `encoding` does, and solves with the result."""

    def swapped(arrays: Tree) -> Tree:
        return jax.tree.map(lambda x: x.swapaxes(axis, 1), arrays)

    @jax.jit
    def step(sample: Sample, direction: jax.Array, rates: Rates, scalars: Scalars) -> tuple:
        found = solver.accumulate_codes_locally(swapped(sample), rates, size, axis)
        update, _ = solver.solve_locally(Operands(swapped(direction), found), scalars, size, axis)
        return swapped(found), encoding.accumulate(sample, rates), encoding.decode(swapped(found)), swapped(update)

    rng, shape, slots = np.random.default_rng(0), (1 + 256 // size, size), encoding.slots(size)
    vector, direction, variance = rng.uniform(0.5, 1.5, (3, *shape)).astype(np.float32)
    seeds = rng.integers(2**32, size=shape, dtype=np.uint32)
    in_use = np.arange(size * slots).reshape(size, slots) < size * (size - 1) // 2
    reach = np.iinfo(dtype).max // 10  # Correlations this weak keep V well conditioned.
    codes = (rng.integers(-reach, reach, (*shape, slots)) * in_use).astype(dtype)
    numbers = jax.tree.map(np.float32, (rates, Scalars(1.0, _EPS)))  # type: ignore[arg-type]
    arguments = Sample(vector, Coded(variance, codes), seeds), direction, *numbers  # type: ignore[arg-type]
    found, expected, matrix, update = jax.device_get(step(*jax.device_put(arguments, device)))
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
    solution = np.einsum("nij,nj,nkj,nk->ni", vectors, 1 / (np.sqrt(np.abs(values)) + _EPS), vectors, direction)
    codes_apart = np.abs(found.codes.astype(int) - expected.codes).max()
    return [
        np.abs(update - solution).max() / np.abs(solution).max(),
        np.abs(found.variance - expected.variance).max(),
        max(0, codes_apart - 1),  # A value that lies at a boundary may round either way.
    ]
