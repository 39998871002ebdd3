"""Measurements of the spectra of blocks, for diagnostics."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax.solvers import eigh, spectral
from adablock_optax.solvers.problem import Operands, Scalars


class Measures(NamedTuple):
    """One number for each coordinate, or for each eigenvalue, which ascend along a block.

    A block with k coordinates that have had no gradient has k eigenvalues of 0. Those are not `counted`.

    Attributes:
        log_eigenvalue: Of V̂, after the floor.
        log_variance: The same, had V̂ been diagonal.
        log_condition: The block's, the same in all its places.
        update: The preconditioned direction.
    """

    counted: jax.Array
    log_eigenvalue: jax.Array
    log_variance: jax.Array
    log_condition: jax.Array
    floored: jax.Array
    clipped: jax.Array
    update: jax.Array


def _measure(decompose: spectral.Eigh, operands: Operands, scalars: Scalars) -> Measures:
    matrix, unit, floor, unseen = spectral.normalize(operands.moment, scalars.scale)
    values, vectors = decompose(matrix)
    counted = jnp.arange(values.shape[-1]) >= unseen.sum(-1, keepdims=True)
    logs, log_variance = (
        jnp.log(jnp.maximum(x, floor)) + 2 * jnp.log(unit) for x in (values, jnp.sort(jnp.diagonal(matrix, 0, -2, -1)))
    )
    gains, _ = spectral.preconditioner_spectrum(values, (unit, floor, operands.peaks, scalars))
    free, _ = spectral.preconditioner_spectrum(values, (unit, floor, operands.peaks, scalars._replace(bounds=None)))
    least = jnp.where(counted, logs, logs[..., -1:]).min(-1, keepdims=True)
    update, _ = spectral.solve(lambda _: (values, vectors), operands, scalars)
    measures = counted, logs, log_variance, logs[..., -1:] - least, values < floor, gains != free, update
    return Measures(*(jnp.broadcast_to(x, values.shape).astype(values.dtype) for x in measures))


def measure(operands: Operands, scalars: Scalars, size: int, axis: int) -> Measures:
    """The kernel that measures every block."""
    if size > 1:
        cpu, tpu, other = (
            functools.partial(eigh.map_on_platform, _measure, platform, size=size, axis=axis)
            for platform in ("cpu", "tpu", "other")
        )
        return jax.lax.platform_dependent(operands, scalars, cpu=cpu, tpu=tpu, default=other)
    blocks = jax.tree.map(lambda x: jnp.expand_dims(x, operands.direction.ndim), operands)
    measures = _measure(lambda matrix: (matrix[..., 0], jnp.ones_like(matrix)), blocks, scalars)
    return jax.tree.map(lambda x: x[..., 0], measures)
