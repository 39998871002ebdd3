"""Which leaves Muon orthogonalizes, and along which axes."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
from optax.contrib import MuonDimensionNumbers

from adablock_optax._src.axes import doubts
from adablock_optax._src.axes.matrices import Matrices
from adablock_optax._src.axes.roles import Axes, Matrix, Role
from adablock_optax._src.basics import messages, trees
from adablock_optax._src.basics.trees import PyTree

DimensionNumbers: TypeAlias = PyTree | Callable[[PyTree], PyTree] | None
"""A pytree prefix of `MuonDimensionNumbers` and None, or a function from the parameters to one."""


def _hidden_matrices(axes: Axes, path: trees.Path, shape: tuple[int, ...]) -> Matrices | None:
    role = axes.role_of(path, shape)
    if not isinstance(role, Matrix) or role.head:
        return None
    matrices = Matrices(shape, role.inputs, role.outputs, role.groups)
    return matrices if min(matrices.lengths) > 1 else None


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

    def of_leaf(path: trees.Path, leaf: object) -> MuonDimensionNumbers | None:
        found = _hidden_matrices(roles, path, trees.shape_of(leaf))
        return None if found is None or found.groups else MuonDimensionNumbers(found.inputs, found.outputs)

    return lambda params: trees.map_by_path(of_leaf, params)


def matrices_by_leaf(dimension_numbers: DimensionNumbers, axes: Axes | None, tree: PyTree) -> list[Matrices | None]:
    """How each leaf is orthogonalized, in flattening order: by the numbers, or else the axes, or else its rank."""
    leaves = [(trees.path_of(keys), trees.shape_of(leaf)) for keys, leaf in jax.tree.leaves_with_path(tree)]
    if dimension_numbers is not None:
        prefix = dimension_numbers(tree) if callable(dimension_numbers) else dimension_numbers
        spread = jax.tree.broadcast(prefix, tree, is_leaf=lambda x: isinstance(x, MuonDimensionNumbers | None))
        entries = trees.entries_at(jax.tree.structure(tree), spread)
        return [_given_matrices(numbers, *leaf) for numbers, leaf in zip(entries, leaves, strict=True)]
    if axes is not None:
        return [_hidden_matrices(axes, path, shape) for path, shape in leaves]
    return [Matrices(shape, inputs=0, outputs=1) if len(shape) == 2 else None for _, shape in leaves]


def passed_over(dimension_numbers: DimensionNumbers, axes: Axes | None, tree: PyTree) -> dict[trees.Path, str]:
    """The doubts about stacked kernels, which are missed where only the rank decides."""
    if dimension_numbers is not None or axes is not None:
        return {}
    shapes = {path: trees.shape_of(leaf) for path, leaf in trees.leaves_by_path(tree).items()}
    doubt = "looks like stacked kernels, but only leaves of rank 2 are orthogonalized"
    return {path: doubt for path in shapes if doubts.is_stack_of_matrices(path, shapes)}


def _given_matrices(numbers: object, path: trees.Path, shape: tuple[int, ...]) -> Matrices | None:
    """Checks the entry that one leaf gets."""
    name = trees.name_of(path)
    if not isinstance(numbers, MuonDimensionNumbers | None):
        raise TypeError(
            f"`muon_weight_dimension_numbers` must hold MuonDimensionNumbers or None, but has "
            f"{messages.shown(numbers)} at '{name}'."
        )
    if not all(-len(shape) <= axis < len(shape) for axis in jax.tree.leaves(numbers)):
        raise ValueError(f"`muon_weight_dimension_numbers` gives {numbers} to '{name}', of shape {shape}.")
    return None if numbers is None else Matrices(shape, numbers.reduction_axis, numbers.output_axis)
