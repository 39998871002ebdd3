"""Refuses second derivatives where a first derivative is written by hand."""

from typing import NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from adablock_optax._src.basics.trees import Tree


def first_order_only(primals: Tree) -> Tree:
    """The identity, for the inputs of a derivative rule whose own derivative would be wrong."""
    return jax.tree.map(_identity.bind, primals)


def _refuse(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError(
        "adablock_optax has no second derivatives through a block's solve or a sketch's update. First derivatives "
        "work, and so do second derivatives of leaves that are Diagonal()."
    )


# It is a primitive because `jax.grad` of a `scan` strips the rule from a `custom_jvp`.
_identity = Primitive("adablock_first_order_only")
_identity.def_impl(lambda x: x)
_identity.def_abstract_eval(lambda x: x)
mlir.register_lowering(_identity, lambda context, x: [x])
batching.defvectorized(_identity)
ad.primitive_jvps[_identity] = _refuse
