"""Which leaves Muon orthogonalizes, and along which axes."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
from optax.contrib import MuonDimensionNumbers

from adablock_optax._src.axes.roles import Axes, Matrix, Role
from adablock_optax._src.basics import messages, trees
from adablock_optax._src.basics.trees import PyTree

DimensionNumbers: TypeAlias = PyTree | Callable[[PyTree], PyTree] | None
"""A pytree prefix of `MuonDimensionNumbers` and None, or a function from the parameters to one."""


class Matrices(NamedTuple):
    """How one leaf is orthogonalized: along which axes, and in which `groups`, as `Matrix` has them."""

    numbers: MuonDimensionNumbers
    groups: tuple[int, ...] = ()


def _hidden_matrices(axes: Axes, keys: jax.tree_util.KeyPath, leaf: object) -> Matrices | None:
    shape = trees.shape_of(leaf)
    role = axes.role_of(trees.path_of(keys), shape)
    if not isinstance(role, Matrix) or role.head:
        return None
    group = role.group_shape(shape)
    shortest = min(math.prod(group[axis] for axis in side) for side in (role.inputs, role.outputs))
    return Matrices(MuonDimensionNumbers(role.inputs, role.outputs), role.groups) if shortest > 1 else None


def muon_dimension_numbers(axes: Mapping[str, Role]) -> Callable[[PyTree], PyTree]:
    """The `muon_weight_dimension_numbers` for `optax.contrib.muon`, from a model's axes.

    Every hidden matrix is orthogonalized, and each layer or expert of a stack apart. Lookup tables, output layers,
    elementwise leaves, and matrices with only one input or one output are passed over. So is a grouped convolution,
    whose groups these numbers cannot keep apart. `adablock_muon(axes=axes)` can.

    Args:
        axes: From `trace_axes`.

    Returns:
        A function from the parameters to a tree of `MuonDimensionNumbers` and None.

    Examples:
        >>> axes = ab.Axes({"wi": ab.Matrix(inputs=0, outputs=2, stack=1), "wte": ab.Lookup()})
        >>> numbers = ab.muon_dimension_numbers(axes)
        >>> numbers({"wi": jnp.ones((8, 3, 8)), "wte": jnp.ones((50, 8))})
        {'wi': MuonDimensionNumbers(reduction_axis=(0,), output_axis=(2,)), 'wte': None}
        >>> tx = optax.contrib.muon(1e-2, muon_weight_dimension_numbers=numbers)
    """
    roles = Axes(axes)

    def of_leaf(keys: jax.tree_util.KeyPath, leaf: object) -> MuonDimensionNumbers | None:
        matrices = _hidden_matrices(roles, keys, leaf)
        return None if matrices is None or matrices.groups else matrices.numbers

    return lambda params: jax.tree.map_with_path(of_leaf, params)


def matrices_by_leaf(dimension_numbers: DimensionNumbers, axes: Axes | None, tree: PyTree) -> list[Matrices | None]:
    """How each leaf is orthogonalized, in flattening order: by the numbers, or else the axes, or else its rank."""
    if dimension_numbers is not None:
        return [numbers and Matrices(numbers) for numbers in _numbers_by_leaf(dimension_numbers, tree)]
    if axes is not None:
        return [_hidden_matrices(axes, keys, leaf) for keys, leaf in jax.tree.leaves_with_path(tree)]
    ranks = [len(trees.shape_of(leaf)) for leaf in jax.tree.leaves(tree)]
    return [Matrices(MuonDimensionNumbers()) if rank == 2 else None for rank in ranks]


def _numbers_by_leaf(dimension_numbers: DimensionNumbers, tree: PyTree) -> list[MuonDimensionNumbers | None]:
    """Spreads the prefix over the leaves, and checks what each one gets."""
    prefix = dimension_numbers(tree) if callable(dimension_numbers) else dimension_numbers
    spread = jax.tree.broadcast(prefix, tree, is_leaf=lambda x: isinstance(x, MuonDimensionNumbers | None))
    found = trees.entries_at(jax.tree.structure(tree), spread)
    for (keys, leaf), numbers in zip(jax.tree.leaves_with_path(tree), found, strict=True):
        name, shape = trees.name_of(trees.path_of(keys)), trees.shape_of(leaf)
        if not isinstance(numbers, MuonDimensionNumbers | None):
            raise TypeError(
                f"`muon_weight_dimension_numbers` must hold MuonDimensionNumbers or None, but has "
                f"{messages.shown(numbers)} at '{name}'."
            )
        if not all(-len(shape) <= axis < len(shape) for axis in jax.tree.leaves(numbers)):
            raise ValueError(f"`muon_weight_dimension_numbers` gives {numbers} to '{name}', of shape {shape}.")
    return found
