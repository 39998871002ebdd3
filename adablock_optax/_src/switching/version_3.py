"""Brings the state of a rotation from format version 3 to today's."""

import itertools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.axes.roles import Matrix
from adablock_optax._src.basics import states, trees
from adablock_optax._src.rotation import guards, state
from adablock_optax._src.rotation.bases import Basis
from adablock_optax._src.rotation.products import Products
from adablock_optax._src.rotation.sides import NAMES, Frame, Side
from adablock_optax._src.rotation.state import RotationState, RotationStateV3
from adablock_optax._src.switching import chains

_PRODUCTS = Products("highest")
_POWERS = {"mu": 1, "trace": 1, "ema": 1, "nu": 2, "nu_max": 2, "sum_of_squares": 2}
"""The fields of Optax's states and of ours that average a power of the gradients."""


def upgraded(old: optax.OptState, fresh: optax.OptState) -> optax.OptState:
    """`old`, with each rotation of version 3 laid out as its partner in `fresh` is."""
    partners = iter(states.find(fresh, RotationState))

    def upgrade(node: optax.OptState) -> optax.OptState:
        if not isinstance(node, RotationStateV3):
            return node
        if (partner := next(partners, None)) is None:
            raise ValueError("`state` has a rotation that `new_state` lacks. Pass the same optimizer's init(params).")
        return _rotation(node, partner[1])

    return jax.tree.map(upgrade, old, is_leaf=lambda node: isinstance(node, RotationStateV3))


def _rotation(old: RotationStateV3, fresh: RotationState) -> RotationState:
    """A side that is rotated only now, since it is long, starts from the identity, which its moments are already in."""
    arrays, inner_state = state.arrays_of(fresh), old.inner_state
    for path, like in (arrays[min(NAMES)] | arrays[max(NAMES)]).items():
        name, shape = trees.name_of(path), like.shape[:-1]
        for key, stored in old.bases.get(name, {}).items():
            vectors, gram, level = (_read(x) for x in (stored, old.grams[name][key], old.scales[name]))
            axis, target = _axis_of(key), arrays[_axis_of(key)].get(path)
            frame = _frame(name, shape, old.bases[name], key)
            vectors, gram = (x.reshape(frame.count, 1, *x.shape[-2:]) for x in (vectors, gram))
            slots = state.slots(frame, Side(axis, frame.lengths[axis], tiles=1))
            if target is not None and state.used_slots(target) == slots:
                arrays[axis][path] = _packed(vectors, gram, level.ravel(), target)
            else:  # The long side of a stack of thin matrices is no longer rotated.
                inner_state = _turned_back(inner_state, path, frame, axis, vectors)
    sides = {name: trees.with_leaves(getattr(fresh, name), arrays[axis]) for axis, name in NAMES.items()}
    return RotationState(steps=old.steps, inner_state=inner_state, **sides)


def _read(field: trees.PyTree) -> jax.Array:
    return trees.widened(jnp.asarray(states.unboxed(field)))


def _axis_of(key: str) -> int:
    return next(axis for axis, name in NAMES.items() if key.startswith(name))


def _packed(vectors: jax.Array, gram: jax.Array, level: jax.Array, like: jax.Array) -> jax.Array:
    """The Gram matrix moves into the rotated coordinates."""
    gram = _PRODUCTS.transposed_times(vectors, _PRODUCTS.times(gram, vectors))
    level = jnp.clip(level, guards.LEAST_LEVEL, guards.GREATEST_LEVEL)
    return state.packed(Basis(vectors, gram), level, like.size // len(level)).reshape(like.shape)


def _frame(name: str, shape: tuple[int, ...], bases: Mapping[str, jax.Array], key: str) -> Frame:
    """The first way to see the leaf as matrices that gives the saved bases their keys and their shapes."""
    own = {side: _read(array).shape for side, array in bases.items()}
    for role in _roles(shape, bases):
        frame = Frame(shape, role.inputs, role.outputs, role.groups)
        stack_shape = (*(shape[axis] for axis in role.stack), *role.groups[1:])
        if all(found == (*stack_shape, *[frame.lengths[_axis_of(side)]] * 2) for side, found in own.items()):
            return frame
    raise ValueError(f"Leaf '{name}' is {shape} in `new_state`, which does not suit its basis '{key}' in `state`.")


def _roles(shape: tuple[int, ...], bases: Mapping[str, jax.Array]) -> Iterator[Matrix]:
    """Those whose sides have the axes that the keys name, as in `inputs_0_1`. The format does not record the rest."""
    named = {_axis_of(key): [int(axis) for axis in key.split("_")[1:]] for key in bases}
    taken, stack_shape = [*itertools.chain(*named.values())], _read(next(iter(bases.values()))).shape[:-2]
    if max(taken) >= len(shape):
        return
    free = [axis for axis in range(len(shape)) if axis not in taken]
    for size in {len(stack_shape), max(0, len(stack_shape) - 1)}:
        for stack in itertools.combinations(free, size):
            inputs, outputs = (named.get(side, [axis for axis in free if axis not in stack]) for side in NAMES)
            if not (inputs and outputs) or len(inputs) + len(outputs) + size != len(shape):
                continue
            if size == len(stack_shape):
                yield Matrix(inputs, outputs, stack)
                continue
            cuts = (axis for axis in outputs + inputs if shape[axis] % stack_shape[-1] == 0)
            yield from (Matrix(inputs, outputs, stack, groups=(cut, stack_shape[-1])) for cut in cuts)


def _turned_back(
    inner_state: optax.OptState, path: trees.Path, frame: Frame, axis: int, vectors: jax.Array
) -> optax.OptState:
    """One leaf's moments leave a side's basis R. A mean is turned by R, and variances are mixed by its squares."""

    def turn(moment: jax.Array, power: int) -> jax.Array:
        if moment.ndim > len(frame.shape):  # V has an axis of slots.
            return jax.vmap(lambda slot: turn(slot, power), in_axes=-1, out_axes=-1)(moment)
        return frame.as_leaf(_PRODUCTS.along(frame.as_matrices(moment), vectors**power, axis, back=True))

    def visit(node: optax.OptState) -> optax.OptState:
        if not chains.is_state(node):
            return node
        fields = {}
        for name, field in node._asdict().items():
            if name in _POWERS and (moment := trees.leaves_by_path(field).get(path)) is not None:
                fields[name] = trees.with_leaves(field, {path: turn(_read(moment), _POWERS[name])})
            else:
                fields[name] = jax.tree.map(visit, field, is_leaf=chains.is_state)
        return node._replace(**fields)

    return jax.tree.map(visit, inner_state, is_leaf=chains.is_state)
