"""Measurements of the spectra of blocks, for diagnostics."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.solvers import eigh, lifting, spectral
from adablock_optax._src.solvers.problem import Operands, Scalars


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
    matrix, _, unseen, context = spectral.normalize(operands, scalars)
    values, vectors = decompose(matrix)
    counted = jnp.arange(values.shape[-1]) >= unseen.sum(-1, keepdims=True)
    lifts = lifting.by_rank(context.lifts, unseen) if operands.peaks is None else context.lifts
    log_unit = jnp.log(context.unit) - jnp.log(lifts)
    logs, log_variance = (
        jnp.log(jnp.maximum(x, context.floor)) + 2 * log_unit
        for x in (values, jnp.sort(jnp.diagonal(matrix, 0, -2, -1)))
    )
    gains, free = (
        spectral.preconditioner_spectrum(spectral.above_noise(values), context._replace(scalars=own))[0]
        for own in (scalars, scalars._replace(bounds=None))
    )
    least = jnp.where(counted, logs, logs[..., -1:]).min(-1, keepdims=True)
    update, _ = spectral.solve(lambda _: (values, vectors), operands, scalars)
    measures = counted, logs, log_variance, logs[..., -1:] - least, values < context.floor, gains != free, update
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
