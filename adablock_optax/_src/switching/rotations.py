"""Keeps the moments of rotated gradients from being taken for those of plain ones, or of another rotation."""

import optax

from adablock_optax._src.basics import states, trees
from adablock_optax._src.rotation.state import RotationState, rotated_sides

_ADVICE = "Start from the new optimizer's init(params), with a schedule that begins where the old one's stopped."


def refuse(**named_states: optax.OptState) -> None:
    """Raises if any of the states, which are named as the user passes them, holds a rotation's."""
    for name, state in named_states.items():
        if states.find(state, RotationState):
            raise ValueError(
                f"`{name}` is a rotated optimizer's. Its moments are those of rotated gradients, and plain Adam's "
                f"cannot be made from them or turned into them. {_ADVICE}"
            )


def check_alike(state: optax.OptState, new_state: optax.OptState, leaves: set[trees.Path]) -> None:
    """Raises unless each of the leaves has the same rotated sides in both states."""
    old, new = rotated_sides(state), rotated_sides(new_state)
    for name in sorted(map(trees.name_of, leaves)):
        if old.get(name) != new.get(name):
            raise ValueError(
                f"Leaf '{name}' has the bases {old.get(name, {})} in `state`, but {new.get(name, {})} in `new_state`. "
                f"Moments cannot move from one rotation to another, or to none. {_ADVICE}"
            )
