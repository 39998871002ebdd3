"""Names and types of the leaves of a parameter tree."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Path = tuple[str, ...]
PyTree: TypeAlias = Any
"""Arrays in any containers that JAX knows. Users register their own containers, so no static type covers them all."""
Tree = TypeVar("Tree")
"""A pytree that comes back in the structure in which it was given."""


class _ComplexPart(str):
    """The last key of a path, where `optax.contrib.split_real_and_imaginary` has added it."""


_COMPLEX_PARTS = [jax.tree_util.GetAttrKey(name) for name in ("real", "imaginary")]


def path_of(keys: jax.tree_util.KeyPath) -> Path:
    """A leaf's path, the same whether or not Flax has boxed it as `.value`."""
    if keys and keys[-1] in _COMPLEX_PARTS:
        return (*path_of(keys[:-1]), _ComplexPart(keys[-1].name))
    while keys and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def parameter_of(path: Path) -> Path:
    """The path as the model knows it. The leaves `spectral/real` and `spectral/imaginary` both give `spectral`."""
    return path[:-1] if path and isinstance(path[-1], _ComplexPart) else path


def names_of(path: Path) -> set[str]:
    """The names by which users may mean a leaf: its own, and that of the complex parameter of which it is a part."""
    return {name_of(path), name_of(parameter_of(path))}


def leaves_by_path(tree: PyTree) -> dict[Path, PyTree]:
    """A tree's leaves, however they are boxed."""
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def map_by_path(function: Callable[[Path, PyTree], PyTree], tree: Tree) -> Tree:
    """Maps `function(path, leaf)` over a tree's leaves, however they are boxed."""
    return jax.tree.map_with_path(lambda keys, leaf: function(path_of(keys), leaf), tree)


def with_leaves(tree: Tree, leaves: Mapping[Path, PyTree]) -> Tree:
    """The tree with those of its leaves replaced that have an entry."""
    return map_by_path(leaves.get, tree)


def name_of(path: Path) -> str:
    """A path as users write it: `layers/0/kernel`."""
    return "/".join(path) or "<root>"


def listed(remarks: Sequence[str], most: int = 12) -> str:
    """Remarks about leaves, for one message. A large model's are cut short."""
    return "; ".join([*remarks[:most], *[f"and {len(remarks) - most} more"] * (len(remarks) > most)])


def shape_of(leaf: object) -> tuple[int, ...]:
    """The shape of an array, an abstract array or a Python number."""
    return tuple(getattr(leaf, "shape", ()))


def dtype_of(leaf: object) -> np.dtype | None:
    """The dtype of an array, an abstract array or a Python number. Anything else has None."""
    return jnp.result_type(leaf) if hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex) else None


def float_dtype(path: Path, leaf: object) -> np.dtype:
    """The leaf's dtype, which must be a real floating one."""
    dtype = dtype_of(leaf)
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating):
        return dtype
    advice = "Leave it out of the optimizer, for instance with optax.masked."
    if dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating):
        advice = "Wrap the optimizer in optax.contrib.split_real_and_imaginary."
    found = type(leaf).__name__ if dtype is None else dtype
    raise TypeError(f"Leaf '{name_of(path)}' must be real floating point, but is {found}. {advice}")


def state_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of the state kept for a leaf: float32 or wider."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def widened(array: jax.Array) -> jax.Array:
    """The array in at least float32. A state may come back from a checkpoint in less."""
    return array.astype(state_dtype(array.dtype))


def zeros_like(params: Tree) -> Tree:
    """Zeros in each leaf's shape and state dtype."""
    return map_by_path(lambda path, leaf: jnp.zeros_like(leaf, state_dtype(float_dtype(path, leaf))), params)


def zeros_with_slots(zeros: jax.Array, slots: int) -> jax.Array:
    """The zeros with one more axis, and sharded as they are."""
    return jnp.broadcast_to(zeros[..., None], (*zeros.shape, slots))


def entries_at(structure: jax.tree_util.PyTreeDef, tree: PyTree) -> list[PyTree]:
    """What the tree holds at each of the structure's leaves. A tree that is None holds None at all of them."""
    return [None] * structure.num_leaves if tree is None else structure.flatten_up_to(tree)


def gradient_like(path: Path, gradient: jax.typing.ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """The gradient as an array, once it is known to suit the state."""
    dtype = float_dtype(path, gradient)
    if shape_of(gradient) != shape:
        raise ValueError(
            f"The gradient of '{name_of(path)}' has shape {shape_of(gradient)}, but the state was made for {shape}."
        )
    return jnp.asarray(gradient, dtype)
