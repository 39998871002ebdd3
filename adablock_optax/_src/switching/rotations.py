"""Keeps the moments of rotated gradients from being taken for those of plain ones, or of another rotation."""

import jax
import optax

from adablock_optax._src.axes.roles import Axes
from adablock_optax._src.basics import states, trees
from adablock_optax._src.rotation.sides import Request
from adablock_optax._src.rotation.state import RotationState, RotationStateV3, arrays_of, rotated_sides

_ADVICE = "Start from the new optimizer's init(params), with a schedule that begins where the old one's stopped."


def refuse(**named_states: optax.OptState) -> None:
    """Raises if any of the states, which are named as the user passes them, holds a rotation's."""
    for name, state in named_states.items():
        if states.find(state, RotationState, RotationStateV3):
            raise ValueError(
                f"`{name}` is a rotated optimizer's. Its moments are those of rotated gradients, which no other "
                f"optimizer can use. {_ADVICE}"
            )


def seen_otherwise(
    state: optax.OptState, new_state: optax.OptState, old: Axes | None, new: Axes | None
) -> set[trees.Path]:
    """The rotated leaves whose inputs and outputs are others under the `new` axes than under the `old` ones."""
    before, after = _shapes(state), _shapes(new_state)
    rotated = rotated_sides(state).keys() | rotated_sides(new_state).keys()
    return {
        path
        for path in rotated & before.keys() & after.keys()
        if Request("both", None, old).frame(path, before[path]) != Request("both", None, new).frame(path, after[path])
    }


def _shapes(state: optax.OptState) -> dict[trees.Path, tuple[int, ...]]:
    """Those of the leaves that pass through a rotation."""
    sides = (side for _, rotation in states.find(state, RotationState) for side in arrays_of(rotation).values())
    return {path: array.shape[:-1] for side in sides for path, array in side.items()}


def check_alike(state: optax.OptState, new_state: optax.OptState, leaves: set[trees.Path]) -> None:
    """Raises unless each of the leaves has the same rotated sides in both states."""
    old, new = rotated_sides(state), rotated_sides(new_state)
    for path in sorted(leaves):
        if old.get(path) != new.get(path):
            raise ValueError(
                f"Leaf '{trees.name_of(path)}' has bases of other sizes in `state` than in `new_state`: in floats a "
                f"weight, {old.get(path, 'none')} and {new.get(path, 'none')}. If only the optimizers' `axes` differ, "
                f"pass them as `old_axes` and `axes`. Otherwise its rotated moments cannot be used. {_ADVICE}"
            )


def unwrapped(state: optax.OptState) -> optax.OptState:
    """The state with each rotation's inner state in that rotation's place."""
    return jax.tree.map(lambda node: node.inner_state if _is_rotation(node) else node, state, is_leaf=_is_rotation)


def wrapped_like(fresh: optax.OptState, state: optax.OptState) -> optax.OptState:
    """The inverse of `unwrapped`. Every basis starts as the identity, in which plain moments are right as they are."""

    def wrap(node: optax.OptState, inner: optax.OptState) -> optax.OptState:
        if not _is_rotation(node):
            return inner
        return optax.tree.zeros_like(node._replace(inner_state=None))._replace(inner_state=inner)

    return jax.tree.map(wrap, fresh, state, is_leaf=_is_rotation)


def _is_rotation(node: object) -> bool:
    return isinstance(node, RotationState)
