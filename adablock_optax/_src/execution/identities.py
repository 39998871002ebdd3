"""Functions that leave an array as it is, and limit what JAX or the compiler may do across them."""

from typing import NoReturn

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

from adablock_optax._src.basics.trees import Tree

FORWARD, BACKWARD = int(sdy.PropagationDirection.FORWARD), int(sdy.PropagationDirection.BACKWARD)


def first_order_only(primals: Tree) -> Tree:
    """Refuses second derivatives. It is for the inputs of a derivative rule whose own derivative would be wrong."""
    return jax.tree.map(_first_order_only.bind, primals)


def fenced(array: jax.Array, allowed: int) -> jax.Array:
    """The compiler carries a sharding across this in only the `allowed` direction, `FORWARD` or `BACKWARD`."""
    return _fence.bind(array, allowed=allowed)


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x, **_: x)
    primitive.def_abstract_eval(lambda x, **_: x)
    batching.defvectorized(primitive)
    return primitive


def _refuse(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError(
        "adablock_optax has no second derivatives through a block's solve or a sketch's update. First derivatives "
        "work, and so do second derivatives of leaves that are Diagonal()."
    )


def _lower_fence(context: mlir.LoweringRuleContext, value: ir.Value, *, allowed: int) -> list[ir.Value]:
    is_shardy = jax.config.values.get("jax_use_shardy_partitioner", True)  # XLA's older partitioner has no barrier.
    return [sdy.propagation_barrier(value, allowed) if is_shardy else value]


# It is a primitive because `jax.grad` of a `scan` strips the rule from a `custom_jvp`.
_first_order_only = _identity("adablock_first_order_only")
mlir.register_lowering(_first_order_only, lambda context, x: [x])
ad.primitive_jvps[_first_order_only] = _refuse

_fence = _identity("adablock_fence")
mlir.register_lowering(_fence, _lower_fence)
ad.deflinear(_fence, lambda cotangent, allowed: [cotangent])
