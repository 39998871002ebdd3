"""The QR factorization of one square matrix. Neither it nor its derivative makes a batched call to LAPACK."""

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.execution.opaque import one_at_a_time

Factors = tuple[jax.Array, jax.Array]
"""Q and R."""


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix product that no accelerator rounds to fewer bits."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def orthonormal(matrix: jax.Array) -> jax.Array:
    """Q. Each column takes the sign that it had, since the inner optimizer's momentum is not turned along with it."""
    return _factors(matrix)[0]


def _signed_qr(matrix: jax.Array) -> Factors:
    with jax.default_matmul_precision("highest"):
        q, r = jnp.linalg.qr(matrix)
    signs = jnp.where(jnp.diagonal(r) < 0, -1, 1).astype(matrix.dtype)
    return q * signs[None, :], r * signs[:, None]


def _triangle_inverse(r: jax.Array) -> jax.Array:
    """A 0 on the diagonal counts as 1, so that the derivative stays finite."""
    identity = jnp.eye(len(r), dtype=r.dtype)
    return jax.scipy.linalg.solve_triangular(jnp.where(r == 0, identity, r), identity)


_factors = jax.custom_jvp(standard_promotion(one_at_a_time(_signed_qr)))
_inverse = jax.custom_jvp(standard_promotion(one_at_a_time(_triangle_inverse)))


@_factors.defjvp
def _factors_derivative(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Factors, Factors]:
    """Qᵀ dA R⁻¹ is the sum of Qᵀ dQ, which is antisymmetric, and dR R⁻¹, which is upper triangular."""
    q, r = _factors(*primals)
    both = product(product(q.T, tangents[0]), _inverse(r))
    turning = jnp.tril(both, -1) - jnp.tril(both, -1).T
    return (q, r), (product(q, turning), product(both - turning, r))


@_inverse.defjvp
def _inverse_derivative(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -product(product(inverse, tangents[0]), inverse)
