"""The jobs that hold a solver to float64."""

from collections.abc import Sequence

import jax
import numpy as np
import optax

import adablock_optax as ab
from benchmarks.accelerator.processes import Measurement

TOLERANCE = 1e-3


def last_step(tx: optax.GradientTransformation, gradients: np.ndarray) -> np.ndarray:
    """The update after all the gradients, which are stacked along their first axis."""
    update = jax.jit(tx.update)

    def steps(gradients: jax.Array) -> jax.Array:  # XLA drops the solves whose results are not used.
        state, _ = jax.lax.scan(lambda state, g: (update(g, state)[1], None), tx.init(gradients[0]), gradients[:-1])
        return update(gradients[-1], state)[0]

    return np.asarray(jax.jit(steps)(gradients))


def error_in_floats(history: np.ndarray, solver: str, size: int, axis: int, method: str) -> float:
    """The worst block's relative error. Blocks run along the last axis of `history`, and along `axis` of the leaf."""
    bounds = (0.9, 1.1) if method == "bounds" else (0.0, np.inf)
    tx = optax.chain(
        ab.block_moments(None, None, partition=ab.Blocks(size, axis), solver=solver),
        optax.identity() if method == "plain" else ab.clip_spectrum(*(x / len(history) ** 0.5 for x in bounds)),
        ab.precondition(solver=solver, amsgrad=method == "amsgrad"),  # A sum's eigenvalues only grow.
    )
    last = last_step(tx, history) if axis else last_step(tx, history.swapaxes(1, 2)).T
    last, errors = last * len(history) ** 0.5, []
    for start in range(0, history.shape[-1], size):
        blocks = history[..., start : start + size].astype(np.float64)
        values, vectors = np.linalg.eigh(blocks.transpose(1, 2, 0) @ blocks.swapaxes(0, 1) / len(history))
        exact = np.einsum("nij,nj,nkj,nk->ni", vectors, np.clip(values**-0.5, *bounds), vectors, blocks[-1])
        errors += list(np.linalg.norm(last[:, start : start + size] - exact, axis=1) / np.linalg.norm(exact, axis=1))
    return float(np.max(errors))


def error_in_codes(history: np.ndarray, solver: str, size: int, axis: int, method: str) -> float:
    """The relative error with V in 16 bits, against the eigh solver's step with V in floats."""
    gradients, blocks = history if axis else history.swapaxes(1, 2), ab.Blocks(size, axis)
    found = last_step(ab.scale_by_adablock(partition=blocks, solver=solver, nu_bits=16), gradients)
    expected = last_step(ab.scale_by_adablock(partition=blocks, solver="eigh"), gradients)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def check(solver: str, size: int, axis: int, method: str, shapes: Sequence[tuple[int, int]]) -> Measurement:
    """The worst error on leaves of these shapes. Nothing is timed, so all the work is done before this job's turn."""
    error_of, rng = error_in_codes if method == "16 bits" else error_in_floats, np.random.default_rng(0)
    histories = (rng.normal(size=(4 * size, *shape)).astype(np.float32) for shape in shapes)
    error = np.max([error_of(history, solver, size, axis, method) for history in histories])
    if not error < TOLERANCE:
        raise ArithmeticError(f"an error of {error:.1e}")
    return lambda: {"error": error}
