"""The random layer mask of RAdaBlock."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import checks, messages, states
from adablock_optax._src.basics.scopes import named_stage
from adablock_optax._src.stages.pending import check_pending


class RandomLayerMaskState(NamedTuple):
    """The state of `random_layer_mask`.

    Attributes:
        count: Steps so far. With the seed, it fixes the draw.
    """

    count: jax.Array  # type: ignore[assignment]


def random_layer_mask(num_layers: int = 2, seed: int = 0) -> optax.GradientTransformationExtraArgs:
    """Gives the block update to `num_layers` random leaves a step, and Adam's to the others.

    It stands between `block_moments` and `precondition`. The draw is uniform, without replacement, among the
    leaves that have blocks. The others skip their solve, but every V is still updated: it saves time, not memory.
    Layers stacked in one array are one leaf.

    Args:
        num_layers: How many leaves to draw. More than there are selects them all.
        seed: With the step count, it fixes the draw, on every device and after a resume.

    Examples:
        >>> tx = optax.chain(ab.block_moments(), ab.random_layer_mask(1), ab.precondition())
        >>> gradients = [{"kernel": jnp.ones((4, 1))}] * 3
        >>> updates, _ = tx.update(gradients, tx.init(gradients))
        >>> sorted(round(float(layer["kernel"][0, 0]), 2) for layer in updates)
        [0.5, 1.0, 1.0]
    """
    for name, value in (("num_layers", num_layers), ("seed", seed)):
        if isinstance(value, bool) or not jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.integer):
            raise TypeError(f"`{name}` must be an int, got {messages.shown(value)}.")
    checks.at_least("num_layers", num_layers, 0)

    def init(params: optax.Params) -> RandomLayerMaskState:
        return RandomLayerMaskState(jnp.zeros((), jnp.int32))

    def update(
        updates: optax.Updates, state: RandomLayerMaskState, params: optax.Params | None
    ) -> tuple[optax.Updates, RandomLayerMaskState]:
        check_pending("random_layer_mask", updates)
        leaves, structure = jax.tree.flatten(updates)
        blocked = [index for index, pending in enumerate(leaves) if pending.layout.size > 1]
        count = jnp.asarray(states.unboxed(state.count), jnp.int32)
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), count)
        drawn = jax.random.permutation(key, len(blocked)) < num_layers
        for place, index in enumerate(blocked):
            earlier = leaves[index].selected
            selected = drawn[place] if earlier is None else drawn[place] & earlier
            leaves[index] = dataclasses.replace(leaves[index], selected=selected)
        new_state = RandomLayerMaskState(jnp.asarray(optax.safe_increment(state.count)))
        return jax.tree.unflatten(structure, leaves), new_state

    return named_stage("random_layer_mask", init, update)
