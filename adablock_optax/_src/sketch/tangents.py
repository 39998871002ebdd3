"""ADA-FD's derivatives. Nothing here changes a value, so a reader of the algorithm can skip this file.

An SVD has no finite derivative where singular values repeat, as they do at 0 in every young sketch. Its basis would
have to turn infinitely fast to keep the matrix of singular values diagonal. But the optimizer depends only on SᵀS,
which is smooth. So here the basis does not turn within its own span. In exchange, each τ × τ matrix whose value is
diagonal gets a derivative that is a full matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.execution.identities import first_order_only
from adablock_optax._src.sketch.basis import svd
from adablock_optax._src.sketch.columns import combine, inner, with_last

Pair = tuple[jax.Array, jax.Array]


@jax.custom_jvp
@standard_promotion
def factor(sketch: jax.Array, gradient: jax.Array) -> Pair:
    """The basis Q of `svd`, and its singular values as a diagonal matrix R. So Q R Rᵀ Qᵀ = SᵀS + g gᵀ."""
    basis, values, _ = svd(sketch, gradient)
    return basis, jnp.diag(values)


@factor.defjvp
@standard_promotion
def _factor_jvp(primals: Pair, tangents: Pair) -> tuple[Pair, Pair]:
    """Q R is B times the right singular vectors. R takes the part of its change inside Q's span, and Q the rest."""
    basis, values, right = svd(*first_order_only(primals))
    change = combine(with_last(*tangents), right)
    inside = inner(basis, change)
    outside = change - combine(basis, inside)
    return (basis, jnp.diag(values)), (outside * ratio(1, values), inside)


@jax.custom_jvp
@standard_promotion
def rescale(columns: jax.Array, diagonal: jax.Array) -> jax.Array:
    """The columns times a matrix whose value is diagonal. Only the derivative needs the whole product."""
    return columns * jnp.diag(diagonal)


rescale.defjvp(lambda primals, tangents: jax.jvp(combine, primals, tangents))


class Shrinking(NamedTuple):
    """The derivative of M = R Rᵀ - σ² I, where σ is R's smallest singular value.

    Its methods make diagonal matrices from values that have no derivative, and give them the one that follows from M's.

    Attributes:
        unit: The largest singular value.
        change: A τ × τ matrix of zeros, whose derivative is that of M / unit².
    """

    unit: jax.Array
    change: jax.Array

    @classmethod
    def of(cls, root: jax.Array) -> "Shrinking":
        """From the R of `factor`."""
        unit = jax.lax.stop_gradient(root[0, 0])
        scaled = ratio(root, unit)
        square = combine(scaled, scaled.T) - scaled[-1, -1] ** 2 * jnp.eye(len(root), dtype=root.dtype)
        return cls(unit, square - jax.lax.stop_gradient(square))

    def factor(self, kept: jax.Array) -> jax.Array:
        """The matrix F = diag(kept), for which F Fᵀ = M. Of all dF with dF Fᵀ + F dFᵀ = dM, it takes the smallest."""
        scaled = ratio(kept, self.unit)
        return jnp.diag(kept) + self.unit * self.change * ratio(scaled, scaled**2 + scaled[:, None] ** 2)

    def root(self, diagonal: jax.Array, roots: jax.Array) -> jax.Array:
        """The matrix diag(diagonal), with the derivative of (M + c I)^½, whose eigenvalues are `roots`.

        A matrix's root changes by dM[i, j] / (roots[i] + roots[j]).
        """
        roots = jax.lax.stop_gradient(roots)
        return jnp.diag(diagonal) + self.unit * self.change * ratio(self.unit, roots + roots[:, None])


def linear_solve(
    matrix: jax.Array, vector: jax.Array, routine: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """`routine(matrix, vector)`, with the derivative of matrix⁻¹ vector. The routine needs none of its own."""
    fixed = jax.lax.stop_gradient(matrix)
    return jax.lax.custom_linear_solve(
        lambda x: combine(matrix, x),
        vector,
        solve=lambda _, x: routine(fixed, x),
        transpose_solve=lambda _, x: routine(fixed.T, x),
    )
