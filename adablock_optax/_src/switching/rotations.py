"""Keeps the moments of rotated gradients from being taken for those of plain ones, or of another rotation."""

import jax
import optax

from adablock_optax._src.basics import messages, states, trees
from adablock_optax._src.inspection.given import Given
from adablock_optax._src.rotation.sides import Request
from adablock_optax._src.rotation.state import RotationState, RotationStateV3, arrays_of, rotated_sides
from adablock_optax._src.stages.moment_states import MOMENTS_STATES

_ADVICE = "Start from the new optimizer's init(params), with a schedule that begins where the old one's stopped."


def refuse(**named_states: optax.OptState) -> None:
    """Raises if any of the states, which are named as the user passes them, holds a rotation's."""
    for name, state in named_states.items():
        if states.find(state, RotationState, RotationStateV3):
            raise ValueError(
                f"`{name}` is a rotated optimizer's. Its moments are those of rotated gradients, which no other "
                f"optimizer can use. {_ADVICE}"
            )


def to_restart(state: optax.OptState, new_state: optax.OptState, old: Given, new: Given) -> set[trees.Path]:
    """The rotated leaves whose inputs and outputs are others under the new axes than under the old ones."""
    if not (old.tells_the_axes and new.tells_the_axes):
        return set()
    before, after = leaf_shapes(state), leaf_shapes(new_state)
    former, latter = (Request("both", None, given.axes) for given in (old, new))
    rotated = (rotated_sides(state).keys() | rotated_sides(new_state).keys()) & before.keys() & after.keys()
    changed = {path for path in rotated if former.frame(path, before[path]) != latter.frame(path, after[path])}
    if changed:
        names = trees.listed([f"'{trees.name_of(path)}'" for path in sorted(changed)])
        if not states.find(state, *MOMENTS_STATES):
            raise ValueError(f"The new axes rotate {names} otherwise, and the inner state cannot follow. {_ADVICE}")
        hint = " If the running optimizer had axes too, pass them as `old_axes`." * (old.axes is None)
        messages.warn(f"The new axes rotate these leaves otherwise, so their state starts again: {names}.{hint}")
    return changed


def leaf_shapes(state: optax.OptState) -> dict[trees.Path, tuple[int, ...]]:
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
