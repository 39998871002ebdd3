"""Spreads work on a stack of matrices over a mesh, wherever the matrices came from.

Left alone, the compiler repeats a product on every device that holds its operands whole. These functions act on the
mesh's Auto axes, which inside `explicit_axes.left_to_compiler` are all of them.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from adablock_optax._src.execution import identities, sharding


def axes_that_divide(count: int, mesh: AbstractMesh, names: Sequence[str]) -> tuple[str, ...]:
    """Those of the mesh's axes over which so many matrices can be dealt out evenly."""
    taken: tuple[str, ...] = ()
    for name in names:
        if count % math.prod(mesh.shape[other] for other in (*taken, name)) == 0:
            taken += (name,)
    return taken


def spread(stack: jax.Array) -> jax.Array:
    """Gives each device whole matrices of `[count, ..., rows, columns]` as far as they go round, and then rows.

    On a mesh of 2 × 4 devices, 8 matrices give one to each. Of 6, each device has a quarter of the rows of three.
    """
    if not sharding.on_auto_mesh(stack):
        return stack
    mesh = jax.typeof(stack).sharding.mesh
    by_matrix = axes_that_divide(len(stack), mesh, mesh.auto_axes)
    by_row = tuple(name for name in mesh.auto_axes if name not in by_matrix)
    spec = PartitionSpec(by_matrix or None, *[None] * (stack.ndim - 3), by_row or None, None)
    return jax.lax.with_sharding_constraint(stack, NamedSharding(mesh, spec))


def entering(array: jax.Array) -> jax.Array:
    """The same array, on its way to be spread. Its own sharding stays as it is.

    The compiler takes a replicated array for one that has no preference. With no fence, it would spread a data-parallel
    model's parameters along with the stack.
    """
    return identities.fenced(array, identities.FORWARD) if sharding.on_auto_mesh(array) else array


def gathered_like(result: jax.Array, like: jax.Array) -> jax.Array:
    """Sends a result back to where an array of its shape lies, so that a state keeps its sharding.

    On Auto axes that sharding cannot be read while tracing. But the compiler shards the operands of a choice alike, so
    this is a choice between the two that always falls on the result.
    """
    if not sharding.on_auto_mesh(result):
        return result
    result = identities.fenced(result, identities.BACKWARD)
    return jnp.where(jax.lax.optimization_barrier(False), jax.lax.stop_gradient(like).astype(result.dtype), result)
