"""Finds states inside chains and wrappers, and reads their scalars."""

import jax

from adablock_optax._src.basics.trees import PyTree


def find(tree: PyTree, *types: type) -> list[tuple[jax.tree_util.KeyPath, PyTree]]:
    """The nodes of these types with their paths, in flattening order, which for a chain is its own."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, types))
    return [(keys, node) for keys, node in nodes if isinstance(node, types)]


def unboxed(field: PyTree) -> jax.Array:
    """The array in a state's field, which `nnx.Optimizer` wraps in a variable."""
    (array,) = jax.tree.leaves(field)
    return array
