"""The state of a rotation, and how a side's matrices lie in it.

Whatever shards, boxes or maps Adam's moments must work on this state too. So each side has one array for each leaf,
shaped like the leaf with one more axis of slots. Take a kernel `[3, 64, 48]`, which is 3 matrices of 3,072 weights.
One matrix's inputs need 2 × 64² = 8,192 floats, which is 3 slots, so the array is `[3, 64, 48, 3]`. Seen as
`[3, 9216]`, each row holds a basis, a Gram matrix and 1,024 zeros.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adablock_optax._src.basics import states, trees
from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.rotation.bases import Basis, variances
from adablock_optax._src.rotation.sides import NAMES, Frame, Side

UNUSED = jnp.int8
"""The dtype of the one slot of a side that is not rotated. Orbax would not save an array with no slots."""
MOST_STRETCH = 3
"""A basis has been edited beyond repair if a column's squared length is off by more than this factor."""


class RotationState(NamedTuple):
    """The state of `rotate`. `diagnostics` says how well its bases fit.

    Attributes:
        steps: How many have been taken. It is not named `count`, so that `optax.tree.get` finds the inner one.
        inputs: What is known of each matrix's inputs: their bases and Gram matrices. It is like the parameters, each
            leaf with one more axis of as many slots as those fill. Read flat, a leaf has an equal stretch for each of
            its matrices: the tiles' bases, their Gram matrices, and then zeros. The Gram matrices' trace is the largest
            entry of the recent gradients. All zeros stand for the identity. Where the side is not rotated, there is one
            unused slot of int8. It is None if only outputs are rotated.
        outputs: The same for the outputs.
        inner_state: The inner transformation's. Its moments are those of the rotated gradients.
    """

    steps: jax.Array
    inputs: optax.Updates | None
    outputs: optax.Updates | None
    inner_state: optax.OptState


class RotationStateV3(NamedTuple):
    """`RotationState` in format version 3, which only `migrate` reads. Its dicts are by each leaf's joined path.

    Attributes:
        steps: As now.
        scales: The level of each matrix, shaped like the leaf's stack.
        grams: By side, as in `outputs_1` for outputs along axis 1: `[*stack, n, n]`, in the weights' own coordinates.
        bases: Likewise.
        inner_state: As now.
    """

    steps: jax.Array
    scales: dict[str, jax.Array]
    grams: dict[str, dict[str, jax.Array]]
    bases: dict[str, dict[str, jax.Array]]
    inner_state: optax.OptState


def slots(frame: Frame, side: Side) -> int:
    """How many floats a weight it takes to hold the side's bases and Gram matrices."""
    return math.ceil(2 * side.tiles * side.tile_length**2 / math.prod(frame.lengths))


def bytes_a_weight(frame: Frame | None, axis: int, dtype: np.dtype) -> int:
    """The size of what `empty` gives for a leaf of this dtype."""
    if frame and (side := frame.side(axis)):
        return slots(frame, side) * trees.state_dtype(dtype).itemsize
    return np.dtype(UNUSED).itemsize


def empty(leaf: jax.Array, frame: Frame | None, axis: int) -> jax.Array:
    """One side of a leaf before any gradient, sharded as the leaf is."""
    if frame and (side := frame.side(axis)):
        return trees.zeros_with_slots(trees.zeros_like(leaf), slots(frame, side))
    return trees.zeros_with_slots(jnp.zeros_like(leaf, UNUSED), 1)


def arrays_of(state: RotationState) -> dict[int, dict[trees.Path, jax.Array]]:
    """Each side's arrays, by the leaf's path."""
    return {axis: trees.leaves_by_path(getattr(state, name)) for axis, name in NAMES.items()}


def used_slots(array: jax.Array | None) -> int:
    """0 for a side that is not rotated."""
    return array.shape[-1] if array is not None and jnp.issubdtype(array.dtype, jnp.floating) else 0


def rotated_sides(opt_state: optax.OptState) -> dict[trees.Path, dict[str, int]]:
    """For each leaf that is rotated anywhere in an optimizer's state, the slots that its sides fill."""
    found: dict[trees.Path, dict[str, int]] = {}
    for _, rotation in states.find(opt_state, RotationState):
        for axis, arrays in arrays_of(rotation).items():
            for path, array in arrays.items():
                if used_slots(array):
                    found.setdefault(path, {})[NAMES[axis]] = used_slots(array)
    return found


def check_version(opt_state: optax.OptState) -> None:
    """Raises if the state holds a rotation's in an earlier format."""
    if states.find(opt_state, RotationStateV3):
        raise ValueError("The state is in format version 3. Open it with ab.migrate(state, tx.init(params)).")


def suits(array: jax.Array | None, frame: Frame | None, axis: int) -> bool:
    """Whether the array could be this side's. An unused slot is a float once the whole state has been cast."""
    if frame and (side := frame.side(axis)):
        return (*trees.shape_of(array)[:-1], used_slots(array)) == (*frame.shape, slots(frame, side))
    return used_slots(array) <= 1


def packed(basis: Basis, level: jax.Array, width: int) -> jax.Array:
    """`[count, width]`. The Gram matrix is scaled to have the level as its trace, so that needs no room."""
    gram = basis.gram * ratio(level, variances(basis.gram).sum((1, 2)))[:, None, None, None]
    parts = [part.reshape(len(level), -1) for part in (basis.vectors, gram)]
    return jnp.concatenate([*parts, jnp.zeros((len(level), width - 2 * parts[0].shape[1]), level.dtype)], 1)


def unpacked(rows: jax.Array, side: Side) -> tuple[Basis, jax.Array]:
    """The inverse of `packed`. A tile whose basis is far from orthonormal starts again from the identity.

    That is so before the first step, and after the state was zeroed or scrambled. The refreshes mend lesser damage.
    """
    shape = (len(rows), side.tiles, side.tile_length, side.tile_length)
    size = math.prod(shape[1:])
    vectors, gram = rows[:, :size].reshape(shape), rows[:, size : 2 * size].reshape(shape)
    lengths = jnp.square(vectors).sum(-2)
    is_sound = ((lengths > 1 / MOST_STRETCH) & (lengths < MOST_STRETCH)).all(-1)[..., None, None]
    gram = jnp.where(is_sound & jnp.isfinite(gram), gram, 0)
    level = variances(gram).sum((1, 2))
    vectors = jnp.where(is_sound, vectors, jnp.eye(side.tile_length, dtype=rows.dtype))
    return Basis(vectors, jnp.clip(gram * ratio(1, level)[:, None, None, None], -2, 2)), level
