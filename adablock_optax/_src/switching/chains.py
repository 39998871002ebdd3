"""Pairs up the states of two optimizers, through their chains and wrappers."""

import collections
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import checks, trees
from adablock_optax._src.stages.clip import ClipSpectrumState
from adablock_optax._src.stages.mask import RandomLayerMaskState
from adablock_optax._src.stages.moment_states import MOMENTS_STATES

Convert = Callable[[optax.OptState | None, optax.OptState], optax.OptState | None]
"""`(old, fresh) -> state` for one state of the new optimizer, or None to treat it as any other.

`old` is None if the running optimizer has nothing of its kind under the same wrappers.
"""

_POSITIONS = optax.ScaleByScheduleState, ClipSpectrumState, RandomLayerMaskState


def carried_over(
    running: optax.OptState, fresh: optax.OptState, convert: Convert, steps: jax.Array, with_hyperparams: bool = False
) -> optax.OptState:
    """`fresh`, with each state converted or copied from its partner in `running`.

    Partners are of the same kind and lie under the same wrappers. Their places in a chain do not matter. A schedule
    that has no partner is set to `steps`, and injected hyperparameters are copied only `with_hyperparams`.
    """
    spare = collections.defaultdict(list)
    for keys, node in jax.tree.leaves_with_path(running, is_leaf=is_state):
        spare[_kind(keys, node)].append(node)

    def carry(keys: jax.tree_util.KeyPath, new: trees.PyTree) -> trees.PyTree:
        partners = spare[_kind(keys, new)]
        old = partners.pop(0) if partners else None
        if not is_state(new):
            return new if old is None else _copied(keys, old, new)
        if (converted := convert(old, new)) is not None:
            return converted
        if old is None or type(old) is not type(new):
            return new._replace(count=filled(new.count, steps)) if isinstance(new, _POSITIONS) else new
        names = [name for name in new._fields if with_hyperparams or name != "hyperparams"]
        inner = functools.partial(carried_over, convert=convert, steps=steps, with_hyperparams=with_hyperparams)
        return new._replace(**{name: inner(getattr(old, name), getattr(new, name)) for name in names})

    return jax.tree.map_with_path(carry, fresh, is_leaf=is_state)


def filled(field: trees.Tree, value: jax.typing.ArrayLike) -> trees.Tree:
    """A state's scalar field with a new value, in the same box and dtype."""
    return jax.tree.map(lambda x: jnp.array(value, x.dtype), field)


def placed_like(fresh: jax.Array, value: jax.typing.ArrayLike) -> jax.Array:
    """A copy of the value in the dtype of `fresh`, and on its devices if it was put on any."""
    value = jnp.array(value, getattr(fresh, "dtype", None))
    if checks.is_traced(value) or checks.is_traced(fresh) or not getattr(fresh, "committed", False):
        return value
    return jax.device_put(value, fresh.sharding)


def with_arrays(fresh: trees.Tree, arrays: Mapping[trees.Path, jax.Array]) -> trees.Tree:
    """`trees.with_leaves`, with each array placed like the one that it replaces."""
    return jax.tree.map(placed_like, fresh, trees.with_leaves(fresh, arrays))


def _copied(keys: jax.tree_util.KeyPath, old: jax.Array, new: jax.Array) -> jax.Array:
    if trees.shape_of(old) != trees.shape_of(new):
        raise ValueError(
            f"Leaf '{trees.name_of(trees.path_of(keys))}' is {trees.shape_of(old)} in the running state, but "
            f"{trees.shape_of(new)} in the new one."
        )
    return placed_like(new, old)


def is_state(node: object) -> bool:
    """Whether it is a named tuple, as the state of every transformation is."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _kind(keys: jax.tree_util.KeyPath, node: object) -> tuple[object, jax.tree_util.KeyPath]:
    """Adam's moments and ours are of one kind, and so are arrays of every type."""
    is_moments = isinstance(node, (optax.ScaleByAdamState, *MOMENTS_STATES))
    kind = "moments" if is_moments else type(node) if is_state(node) else "array"
    return kind, tuple(key for key in keys if not isinstance(key, jax.tree_util.SequenceKey))
