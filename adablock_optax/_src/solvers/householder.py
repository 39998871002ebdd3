"""V = Q T Qᵀ, where T is tridiagonal and Q is a product of Householder reflections, in plain JAX.

Matrices are `[size, size, *blocks]` and vectors `[size, *blocks]`. Every step works on the whole matrix, with a mask
in place of a shrinking slice, so that one compiled loop serves all steps. No operation mixes two blocks.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Tridiagonal(NamedTuple):
    """T.

    Attributes:
        diagonal: T[i, i].
        coupling: T[i - 1, i], with 0 for the first.
    """

    diagonal: jax.Array
    coupling: jax.Array


class Reflector(NamedTuple):
    """The matrix I - weight u uᵀ, which is its own inverse. Q is a stack of these, one for each row of V."""

    u: jax.Array
    weight: jax.Array

    def times(self, vector: jax.Array) -> jax.Array:
        """The reflected vector."""
        return vector - self.weight * (self.u * vector).sum(0) * self.u

    def on_both_sides_of(self, matrix: jax.Array) -> jax.Array:
        """H A H = A - u wᵀ - w uᵀ, where p = weight A u and w = p - weight (u · p) u / 2."""
        u, weight = self
        p = weight * (matrix * u[:, None]).sum(0)
        w = p - weight / 2 * (u * p).sum(0) * u
        return matrix - (u[:, None] * w[None] + w[:, None] * u[None])


def tridiagonalize(matrix: jax.Array, vector: jax.Array) -> tuple[Tridiagonal, Reflector, jax.Array]:
    """T, Q and Qᵀ times the vector, for matrices whose trace is at most 1. It clears their rows from the last up."""

    def clear_row(
        carry: tuple[jax.Array, jax.Array], index: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], tuple[Tridiagonal, Reflector]]:
        matrix, vector = carry
        entries, reflector = _reflector(jax.lax.dynamic_index_in_dim(matrix, index, keepdims=False), index)
        return (reflector.on_both_sides_of(matrix), reflector.times(vector)), (entries, reflector)

    (_, vector), rows = jax.lax.scan(clear_row, (matrix, vector), jnp.arange(len(vector)), reverse=True)
    return *rows, vector


def reflect_back(reflectors: Reflector, vector: jax.Array) -> jax.Array:
    """Q times the vector."""
    return jax.lax.scan(lambda vector, reflector: (reflector.times(vector), None), vector, reflectors)[0]


def _reflector(row: jax.Array, index: jax.Array) -> tuple[Tridiagonal, Reflector]:
    """T's entries in this row, and the reflector that maps what is left of its diagonal to (0, ..., 0, coupling)."""
    column = jax.lax.broadcasted_iota(index.dtype, row.shape, 0)
    left = jnp.where(column < index, row, 0)
    diagonal, last = (jnp.where(column == own, row, 0).sum(0) for own in (index, index - 1))
    square = jnp.square(left).sum(0)
    length = jnp.copysign(jnp.sqrt(square), last)

    # A row is left alone if it has at most one entry there, or if they are so small that the weight could overflow.
    is_clear = (index < 2) | (square < float(jnp.finfo(row.dtype).eps) ** 3.5)
    weight = jnp.where(is_clear, 0, 1 / jnp.where(is_clear, 1, square + length * last))
    u = jnp.where(column == index - 1, last + length, left)
    return Tridiagonal(diagonal, jnp.where(is_clear, last, -length)), Reflector(u, weight)
