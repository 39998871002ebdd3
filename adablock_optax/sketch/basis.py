"""An orthonormal basis for a sketch and one more gradient, from their small Gram matrix.

Throughout, "columns" is an array shaped `leaf.shape + (τ,)`: τ vectors. The leaf's axes are never merged, so a
sharded leaf exchanges only τ × τ sums.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax.linalg import SvdAlgorithm

from adablock_optax.arithmetic import nan_unless, ratio
from adablock_optax.derivatives import first_order_only
from adablock_optax.opaque import one_at_a_time
from adablock_optax.scopes import standard_promotion

_EXACT = jax.lax.Precision.HIGHEST


def inner(columns: jax.Array, other: jax.Array) -> jax.Array:
    """The columns' inner products with one vector, or with other columns."""
    axes = tuple(range(columns.ndim - 1))
    return jnp.tensordot(columns, other, (axes, axes), precision=_EXACT)


def combine(columns: jax.Array, weights: jax.Array) -> jax.Array:
    """The columns times a vector or a matrix."""
    return jnp.tensordot(columns, weights, 1, precision=_EXACT)


def with_last(columns: jax.Array, last: Any) -> jax.Array:
    """The columns with the last one replaced."""
    slots = columns.shape[-1]
    return jnp.where(jnp.arange(slots) == slots - 1, jnp.expand_dims(last, -1), columns)


@jax.custom_jvp
@standard_promotion
def rescale(columns: jax.Array, diagonal: jax.Array) -> jax.Array:
    """`combine` with a matrix that is diagonal, though its derivative need not be."""
    return columns * jnp.diag(diagonal)


rescale.defjvp(lambda primals, tangents: jax.jvp(combine, primals, tangents))


def _svd(sketch: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """B = Q diag(s) Vᵀ, where B is the sketch, whose columns are orthogonal, with the gradient as its last."""
    info, slots = jnp.finfo(sketch.dtype), sketch.shape[-1]
    least = float(info.tiny) / float(info.eps)  # Shorter vectors have lost entries to underflow.
    unit = jnp.maximum(jnp.maximum(jnp.abs(sketch[..., 0]), jnp.abs(gradient)).max(), least)  # Column 0 is the longest.
    columns = with_last(sketch, gradient) / unit

    # With the gradient's residual in its place, the columns are nearly orthogonal. So their Gram matrix loses no
    # accuracy, and it takes out whatever drift earlier steps have left.
    gram = inner(columns, columns)
    gradient_length = jnp.sqrt(gram[-1, -1])
    along = with_last(ratio(gram[-1], jnp.diag(gram)), 0)
    residual = combine(columns, with_last(-along, 1))
    columns = with_last(columns, residual)
    across = inner(columns, residual)
    gram = with_last(with_last(gram, across).T, across)
    lengths = jnp.sqrt(jnp.diag(gram))
    per_length = ratio(1, jnp.where(lengths > jnp.maximum(info.eps**2, least / unit), lengths, 0))
    # A residual that is within the span, or as small as the gradient's last bits, is rounding.
    overlap = jnp.square(gram[-1, :-1] * per_length[:-1] * per_length[-1]).sum()
    is_new = (overlap < 0.5) & (lengths[-1] > 8 * info.eps * gradient_length)
    per_length = with_last(per_length, per_length[-1] * is_new)
    identity = jnp.eye(slots, dtype=sketch.dtype)
    cosines = jnp.where(identity > 0, 1, gram * per_length * per_length[:, None])
    weights = ratio(1, per_length)[:, None] * with_last(identity, with_last(along, 1))

    left, values, right, finite = _small_svd(cosines, weights)
    values = jnp.where(jnp.arange(slots) < jnp.count_nonzero(per_length), values, 0)
    basis = combine(columns, per_length[:, None] * left * (values > 0))
    return basis, nan_unless(finite & jnp.isfinite(unit), values * unit), right


def _svd_of_columns(cosines: jax.Array, weights: jax.Array, graded: bool = True) -> tuple[jax.Array, ...]:
    """The SVD of B = C `weights`, where C's columns have length 1 and these cosines between them.

    With `graded`, it keeps small singular values accurate beside a huge one: LAPACK's QR iteration does so if the
    longest columns come first. An accelerator's default SVD is not known to, so there the smallest are dropped.

    Returns:
        The left vectors as combinations of C's columns, the values, the right vectors, and whether all was finite.
    """
    upper = jnp.linalg.cholesky(cosines).T
    core = combine(upper, weights)
    finite = jnp.isfinite(core).all()
    core = jnp.where(finite, core, 0)  # svd never returns on an infinite entry.
    order = jnp.argsort(jnp.abs(core).max(0), descending=True)
    left, values, right = jax.lax.linalg.svd(core[:, order], algorithm=SvdAlgorithm.QR if graded else None)
    if not graded:
        values = jnp.where(values > 32 * jnp.finfo(values.dtype).eps * values[0], values, 0)
    return jax.scipy.linalg.solve_triangular(upper, left), values, right.T[jnp.argsort(order)], finite


_small_svd = one_at_a_time(_svd_of_columns, elsewhere=functools.partial(_svd_of_columns, graded=False))


@jax.custom_jvp
@standard_promotion
def factor(sketch: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Q and R with Q R Rᵀ Qᵀ = SᵀS + g gᵀ. The sketch's last column is ignored.

    R is the diagonal matrix of descending singular values, and Q's columns are orthonormal, or zero where those are.
    R's derivative is a full matrix: that keeps it finite at repeated singular values, where an SVD's is not.
    """
    basis, values, _ = _svd(sketch, gradient)
    return basis, jnp.diag(values)


@factor.defjvp
@standard_promotion
def _factor_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    basis, values, right = _svd(*first_order_only(primals))
    moved = combine(with_last(*tangents), right)
    within = inner(basis, moved)
    return (basis, jnp.diag(values)), ((moved - combine(basis, within)) * ratio(1, values), within)
