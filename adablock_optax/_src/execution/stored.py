"""Has XLA store an array, and not work its entries out again inside whatever reads it."""

import jax
import jax.numpy as jnp


def stored(array: jax.Array) -> jax.Array:
    """The same array."""
    return jax.lax.platform_dependent(array, cpu=_through_a_branch, default=jax.lax.optimization_barrier)


def _through_a_branch(array: jax.Array) -> jax.Array:
    """For a CPU, XLA drops barriers before it fuses loops. But it keeps a branch on a value that one has hidden."""
    return jax.lax.cond(jax.lax.optimization_barrier(True), lambda: array, lambda: jnp.zeros_like(array))
