"""The SVD of a sketch and one more gradient, from their small Gram matrix.

For a `[64, 10]` kernel and τ = 20, the sketch and the basis are columns `[64, 10, 20]`. All else is `[20]` or
`[20, 20]`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax.linalg import SvdAlgorithm

from adablock_optax._src.basics.arithmetic import nan_unless, ratio
from adablock_optax._src.execution.opaque import one_at_a_time
from adablock_optax._src.sketch.columns import combine, inner, with_last

MOST_OVERLAP = 0.5
"""A true residual is orthogonal to the sketch. One with more than this share of its square inside it is rounding."""
LEAST_RESIDUAL = 8
"""So is a residual that is shorter than this many machine epsilons of the gradient."""
UNGRADED_NOISE = 32
"""An SVD that is not graded is trusted down to this many machine epsilons of the largest singular value."""


class Svd(NamedTuple):
    """B = `basis` diag(`values`) `right`ᵀ. The values descend. Where one is 0, so is its column of the basis."""

    basis: jax.Array
    values: jax.Array
    right: jax.Array


def svd(sketch: jax.Array, gradient: jax.Array) -> Svd:
    """The SVD of B: the sketch, whose columns are orthogonal, with the gradient in place of its last column."""
    info, slots = jnp.finfo(sketch.dtype), sketch.shape[-1]
    identity = jnp.eye(slots, dtype=sketch.dtype)

    # 1. Scale B, so that no square overflows. Column 0 is the sketch's longest.
    least = float(info.tiny) / float(info.eps)  # Shorter vectors have lost entries to underflow.
    unit = jnp.maximum(jnp.maximum(jnp.abs(sketch[..., 0]), jnp.abs(gradient)).max(), least)
    columns = with_last(sketch, gradient) / unit

    # 2. Replace the gradient by its residual: the part that is outside the sketch. The columns are then nearly
    # orthogonal, so their Gram matrix loses no accuracy, and it takes out whatever drift earlier steps have left.
    gram = inner(columns, columns)
    gradient_length = jnp.sqrt(gram[-1, -1])
    shortest = jnp.maximum(info.eps**2, least / unit)  # Shorter columns are dropped, and so take nothing from g.
    along = with_last(ratio(gram[-1], jnp.where(jnp.sqrt(jnp.diag(gram)) > shortest, jnp.diag(gram), 0)), 0)
    residual = combine(columns, with_last(-along, 1))
    columns = with_last(columns, residual)
    across = inner(columns, residual)
    gram = with_last(with_last(gram, across).T, across)

    # 3. Write B as C `weights`, where C has those columns at length 1.
    per_length = _inverse_lengths(gram, gradient_length, shortest)
    cosines = jnp.where(identity > 0, 1, gram * per_length * per_length[:, None])
    weights = ratio(1, per_length)[:, None] * with_last(identity, with_last(along, 1))

    # 4. Decompose that τ × τ problem, and combine the columns into the basis.
    left, values, right, finite = _small_svd(cosines, weights)
    values = jnp.where(jnp.arange(slots) < jnp.count_nonzero(per_length), values, 0)
    basis = combine(columns, per_length[:, None] * left * (values > 0))
    return Svd(basis, nan_unless(finite & jnp.isfinite(unit), values * unit), right)


def _inverse_lengths(gram: jax.Array, gradient_length: jax.Array, shortest: jax.Array) -> jax.Array:
    """One over each column's length. It is 0 for a column that is too short, and for a residual that is rounding."""
    lengths = jnp.sqrt(jnp.diag(gram))
    per_length = ratio(1, jnp.where(lengths > shortest, lengths, 0))
    overlap = jnp.square(gram[-1, :-1] * per_length[:-1] * per_length[-1]).sum()
    is_new = (overlap < MOST_OVERLAP) & (lengths[-1] > LEAST_RESIDUAL * jnp.finfo(gram.dtype).eps * gradient_length)
    return with_last(per_length, per_length[-1] * is_new)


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
        values = jnp.where(values > UNGRADED_NOISE * jnp.finfo(values.dtype).eps * values[0], values, 0)
    return jax.scipy.linalg.solve_triangular(upper, left), values, right.T[jnp.argsort(order)], finite


_small_svd = one_at_a_time(_svd_of_columns, elsewhere=functools.partial(_svd_of_columns, graded=False))
