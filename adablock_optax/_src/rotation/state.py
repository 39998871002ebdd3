"""The state of a rotation, and how each leaf's part of it is read and written."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import states, trees
from adablock_optax._src.rotation.bases import Statistics
from adablock_optax._src.rotation.sides import Frame

Shapes = dict[str, tuple[int, ...]]
"""From each side's key to the shape of its bases."""


class RotationState(NamedTuple):
    """The state of `rotate`. Its dicts have the path of each rotated leaf, such as `layers/0/kernel`.

    Attributes:
        steps: How many have been taken. It is not named `count`, so that `optax.tree.get` finds the inner one.
        scales: For each matrix of the leaf's stack, the largest entry of its recent gradients.
        grams: Each rotated side's Gram matrices, in units of the scale's square. A side's key names its axes, as in
            `outputs_1`.
        bases: Each rotated side's orthonormal bases, as columns.
        inner_state: The inner transformation's. Its moments are those of the rotated gradients.
    """

    steps: jax.Array
    scales: dict[str, jax.Array]
    grams: dict[str, dict[str, jax.Array]]
    bases: dict[str, dict[str, jax.Array]]
    inner_state: optax.OptState


def read(state: RotationState, path: trees.Path, frame: Frame | None) -> Statistics | None:
    """A leaf's statistics in float32 or wider, once they are known to suit its frame. None if it is not rotated."""
    name = trees.name_of(path)
    found = _shapes(state.bases.get(name, {}))
    needed = {side.key: (*frame.stack_shape, side.size, side.size) for side in frame.sides} if frame else {}
    if found != needed:
        raise ValueError(
            f"The state has the bases {found} for leaf '{name}', but its gradient needs {needed}. The leaf's name or "
            "shape, `sides`, `max_size` or `axes` has changed since the state was made."
        )
    stored = frame and Statistics(state.scales[name], state.grams[name], state.bases[name])
    return jax.tree.map(lambda array: trees.widened(jnp.asarray(array)), stored)


def with_statistics(state: RotationState, statistics: Mapping[str, Statistics]) -> RotationState:
    """A leaf that has no entry, since it had no gradient, keeps what it has."""
    if not statistics:
        return state
    return state._replace(
        scales={**state.scales, **{name: own.scale for name, own in statistics.items()}},
        grams={**state.grams, **{name: own.grams for name, own in statistics.items()}},
        bases={**state.bases, **{name: own.bases for name, own in statistics.items()}},
    )


def rotated_sides(opt_state: optax.OptState) -> dict[str, Shapes]:
    """The bases of each leaf that is rotated anywhere in an optimizer's state."""
    rotations = [own for _, own in states.find(opt_state, RotationState) if isinstance(own.bases, Mapping)]
    return {name: _shapes(sides) for own in rotations for name, sides in own.bases.items()}


def _shapes(sides: Mapping[str, jax.Array]) -> Shapes:
    return {key: trees.shape_of(states.unboxed(bases)) for key, bases in sides.items()}
