"""Puts off tracing a function until a program that holds it is lowered.

`platform_dependent` traces every platform's branch, and lowers only one. A long branch for a TPU would so add to the
compile time of everyone who has none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.basics.trees import PyTree, Tree

Flat = Callable[..., list[jax.Array]]
"""From the leaves of a function's arguments to those of its result."""


def deferred(function: Callable[..., Tree], like: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, traced only once it is lowered, batched or differentiated.

    Args:
        function: It may close over no traced value.
        like: A function that is quick to trace, and whose results have the same types.
    """

    def call(*arguments: PyTree) -> Tree:
        leaves, structure = jax.tree.flatten(arguments)
        jaxpr, results = jax.make_jaxpr(like, return_shape=True)(*arguments)

        @standard_promotion
        def flat(*leaves: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        found = _call.bind(*leaves, function=flat, types=tuple(jaxpr.out_avals))
        return jax.tree.unflatten(jax.tree.structure(results), found)

    return call


def _run(*leaves: jax.Array, function: Flat, types: object) -> list[jax.Array]:
    return function(*leaves)


def _derivative(primals: Sequence[jax.Array], tangents: Sequence[Any], *, function: Flat, types: object) -> Any:
    return jax.jvp(function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(leaves: Sequence[jax.Array], axes: Sequence[int | None], *, function: Flat, types: Sequence[object]) -> Any:
    return jax.vmap(function, tuple(axes))(*leaves), [0] * len(types)


_call = Primitive("adablock_deferred")
_call.multiple_results = True
_call.def_impl(_run)
_call.def_abstract_eval(lambda *leaves, function, types: types)
mlir.register_lowering(_call, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_call] = _derivative
batching.primitive_batchers[_call] = _batch
