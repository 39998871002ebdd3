"""The solve by eigendecomposition, on a batch of equal blocks."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import nan_unless
from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.execution.identities import first_order_only
from adablock_optax._src.solvers import guard, lifting, problem
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.storage import encoding, packing

Eigh = Callable[[jax.Array], tuple[jax.Array, jax.Array]]
"""From symmetric matrices to their ascending eigenvalues and their eigenvectors."""

# TF32 and bfloat16 products give errors of 0.5 while V is still singular.
_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


class Context(NamedTuple):
    """What turns a normalized matrix's eigenvalues into the preconditioner's. Arrays end in 1 or the block size.

    Attributes:
        unit: The root of V̂'s trace, which has no derivative. It is NaN if V has overflowed or is a new leaf's.
        floor: The least eigenvalue of the matrix that counts.
        lifts: The factors of `lifting`. With peaks they are in the eigenvalues' order.
    """

    unit: jax.Array
    floor: jax.Array
    lifts: jax.Array
    peaks: jax.Array | None
    scalars: Scalars


class Normalized(NamedTuple):
    """A batch of blocks, lifted and scaled to a trace of about 1.

    Attributes:
        matrix: V̂ / unit², or zeros where that unit is NaN.
        direction: m, lifted.
        unseen: The coordinates whose variance is 0.
    """

    matrix: jax.Array
    direction: jax.Array
    unseen: jax.Array
    context: Context


def normalize(operands: Operands, scalars: Scalars) -> Normalized:
    """Unpacks, lifts and scales blocks shaped `[..., size]`."""
    moment, variance = operands.moment, problem.variance_of(operands.moment)
    matrix = encoding.decode(moment) if isinstance(moment, encoding.Coded) else packing.unpack(moment)
    if scalars.shrinkage is not None:
        matrix *= jnp.where(jnp.eye(variance.shape[-1], dtype=bool), 1, 1 - scalars.shrinkage)
    unseen = variance * scalars.scale == 0
    trace = jnp.maximum(variance.sum(-1, keepdims=True), problem.least_trace(variance.dtype))
    constant = jax.lax.stop_gradient(trace)
    lifts = lifting.factors(variance, trace, scalars)
    matrix = lifting.lift(matrix, lifts, scalars.eps / jnp.sqrt(scalars.scale)) / constant[..., None]
    in_range = trace * jnp.maximum(scalars.scale, 1) < problem.largest_trace(variance.dtype)
    in_range &= (variance >= 0).all(-1, keepdims=True)
    finite = jnp.isfinite(matrix).all((-2, -1))[..., None] & in_range
    context = Context(
        unit=nan_unless(finite, jnp.sqrt(constant)) * jnp.sqrt(scalars.scale),
        floor=problem.floor(variance.dtype) * (trace / constant),
        lifts=lifts if operands.peaks is None else lifting.by_rank(lifts, unseen),
        peaks=operands.peaks,
        scalars=scalars,
    )
    direction = jnp.where(unseen, 0, operands.direction * lifts)
    return Normalized(jnp.where(finite[..., None], matrix, 0), direction, unseen, context)


@functools.partial(jax.jit, static_argnums=0)  # So that the platforms' branches share one trace.
def solve(eigh: Eigh, operands: Operands, scalars: Scalars) -> Solution:
    """Solves blocks shaped `[..., size]`."""
    matrix, direction, unseen, context = normalize(operands, scalars)
    result, peaks = _matrix_function(eigh, matrix, direction, context)
    return guard.guarded((jnp.where(unseen, 0, result), peaks), operands, scalars)


def above_noise(values: jax.Array) -> jax.Array:
    """Ascending eigenvalues, shifted so that none is smaller than the noise that a negative one reveals."""
    noise = jnp.maximum(-values[..., :1] - problem.ordinary_drift(values.dtype), 0)
    return values + 2 * noise


def _unless_edited(values: jax.Array, result: jax.Array) -> jax.Array:
    """The result, or NaN if the least of the ascending eigenvalues is too far below 0 to be noise."""
    return nan_unless(values[..., :1] > -problem.MOST_NOISE, result)


def preconditioner_spectrum(values: jax.Array, context: Context) -> Solution:
    """The preconditioner's eigenvalues, from the normalized matrix's, and the new peaks."""
    unit, floor, lifts, peaks, scalars = context
    root = jnp.sqrt(jnp.maximum(values, floor)) * unit
    if peaks is not None:  # They are kept as they would be with no lift, which changes from step to step.
        peaks = jnp.maximum(peaks, lifting.unlifted_root(root, lifts, scalars.eps) ** 2)
        peak_root = jnp.where(peaks > 0, jnp.sqrt(jnp.where(peaks > 0, peaks, 1)), 0)
        root = jnp.maximum(root, lifting.lifted_root(peak_root, lifts, scalars.eps))
    if scalars.bounds is not None:  # The lift has already multiplied m, so it comes off the upper bound.
        lower, upper = scalars.bounds
        scalars = scalars._replace(bounds=(lower, upper / lifts.max(-1, keepdims=True)))
    return problem.inverse_root(root, scalars), peaks


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@standard_promotion
def _matrix_function(eigh: Eigh, matrix: jax.Array, direction: jax.Array, context: Context) -> Solution:
    values, vectors = eigh(matrix)
    gains, peaks = preconditioner_spectrum(above_noise(values), context)
    return _unless_edited(values, _from_basis(vectors, gains * _to_basis(vectors, direction))), peaks


@_matrix_function.defjvp
@standard_promotion
def _matrix_function_jvp(
    eigh: Eigh, primals: tuple[jax.Array, jax.Array, Context], tangents: tuple[jax.Array, jax.Array, Context]
) -> tuple[Solution, Solution]:
    """The derivative by divided differences. `eigh`'s own is NaN at repeated eigenvalues."""
    (matrix, direction, context), (d_matrix, d_direction, d_context) = primals, tangents
    noisy_values, vectors = eigh(first_order_only(matrix))
    values = above_noise(noisy_values)
    rotated = _einsum("...ki,...kl,...lj->...ij", vectors, d_matrix, vectors)
    identity = jnp.eye(values.shape[-1], dtype=bool)
    d_values = jnp.where(identity, rotated, 0).sum(-1)
    (gains, peaks), (d_gains, d_peaks) = jax.jvp(preconditioner_spectrum, (values, context), (d_values, d_context))
    _, slopes = jax.jvp(lambda x: preconditioner_spectrum(x, context)[0], (values,), (jnp.ones_like(values),))

    gap = values[..., :, None] - values[..., None, :]
    close = jnp.abs(gap) <= jnp.finfo(values.dtype).eps ** 0.5 * jnp.abs(values[..., :, None])
    differences = jnp.where(
        close,
        (slopes[..., :, None] + slopes[..., None, :]) / 2,
        (gains[..., :, None] - gains[..., None, :]) / jnp.where(close, 1, gap),
    )
    along = _to_basis(vectors, direction)
    turning = _einsum("...ij,...j->...i", jnp.where(identity, 0, differences) * rotated, along)
    d_along = d_gains * along + gains * _to_basis(vectors, d_direction) + turning
    result = _unless_edited(noisy_values, _from_basis(vectors, gains * along))
    return (result, peaks), (_from_basis(vectors, d_along), d_peaks)


def _to_basis(vectors: jax.Array, x: jax.Array) -> jax.Array:
    return _einsum("...ki,...k->...i", vectors, x)


def _from_basis(vectors: jax.Array, x: jax.Array) -> jax.Array:
    return _einsum("...ki,...i->...k", vectors, x)
