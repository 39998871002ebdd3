"""Gives sharding, `vmap` and derivatives to a function that JAX must not look inside, or must not batch.

The words `arrays`, `scalars`, `grain` and `members` are explained in `sharding.py`.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.basics.trees import PyTree, Tree
from adablock_optax._src.execution import auto_axes, explicit_axes
from adablock_optax._src.execution.sharding import Local


def opaque(local: Local, equivalent: Local, grain: Sequence[int], name: str, loop: bool = True) -> Local:
    """`local` on each device's shard. `vmap` loops over it, and `equivalent` stands in under differentiation.

    Args:
        local: The function.
        equivalent: The same in plain JAX.
        grain: What a shard's length must be a multiple of, along each of the leaf's axes.
        name: Tells `local` from every other function that could be given the same arrays.
        loop: If false, `local` has a `vmap` of its own. A loop copies each member's arrays in and out.
    """
    return with_derivative_of(equivalent, _batched(standard_promotion(local), grain, name, 0, loop))


def with_derivative_of(equivalent: Local, function: Local) -> Local:
    """`function`, for which `equivalent` stands in under differentiation."""
    wrapped = jax.custom_jvp(standard_promotion(function))
    wrapped.defjvp(standard_promotion(lambda primals, tangents: jax.jvp(equivalent, primals, tangents)))
    return wrapped


def _batched(local: Local, grain: Sequence[int], name: str, members: int, loop: bool = True) -> Local:
    """Under `vmap`, each device takes the members of the batch that it holds: in a loop, or else all at once.

    The batch becomes one more leading axis of the arrays and the scalars, along which a shard can have any length.
    `members` counts the axes that earlier `vmap`s have added in that way.
    """

    @jax.custom_batching.custom_vmap
    def call(arrays: PyTree, scalars: PyTree) -> PyTree:
        on_shards = functools.partial(auto_axes.on_each_shard, local, grain=grain, name=name, members=members)
        if members == 0:  # The layout has already mapped over Explicit axes.
            return on_shards(arrays, scalars)
        return explicit_axes.on_each_shard(on_shards, arrays, scalars, grain, members)

    @call.def_vmap
    def batched(size: int, is_batched: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        def with_batch(x: jax.Array, has_it: bool) -> jax.Array:
            return x if has_it else jnp.broadcast_to(x, (size, *x.shape))

        def in_turn(arrays: PyTree, scalars: PyTree) -> PyTree:
            return jax.lax.map(lambda member: local(*member), (arrays, scalars))

        arrays, scalars = jax.tree.map(with_batch, arguments, tuple(is_batched))
        whole_batch = _batched(in_turn if loop else jax.vmap(local), [1, *grain], name, members + 1, loop)
        results = whole_batch(arrays, scalars)
        return results, jax.tree.map(lambda _: True, results)

    return call


def one_at_a_time(routine: Callable[..., Tree], elsewhere: Callable[..., Tree] | None = None) -> Callable[..., Tree]:
    """A LAPACK routine of small matrices, which `vmap` does not batch on a CPU. It has no derivative.

    jaxlib splits a large batch among the threads of the pool that it runs in, and waits for them. Several such calls
    at once deadlock. Other platforms call `elsewhere`, which by default is the routine itself.
    """
    looped = _batched(standard_promotion(lambda arrays, _: routine(*arrays)), (), routine.__name__, members=0)

    def call(*arrays: jax.Array) -> Tree:
        return jax.lax.platform_dependent(*arrays, cpu=lambda *own: looped(own, ()), default=elsewhere or routine)

    return call
