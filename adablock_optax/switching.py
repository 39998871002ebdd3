"""Switches a running job from Adam to AdaBlock."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adablock_optax import checks, states, trees
from adablock_optax.arithmetic import ratio
from adablock_optax.checks import Scalar
from adablock_optax.scopes import standard_promotion
from adablock_optax.stages.clip import ClipSpectrumState
from adablock_optax.stages.mask import RandomLayerMaskState
from adablock_optax.stages.moments import BlockMomentsState


def _map_arrays(function: Any, fresh: Any, old: Any) -> Any:
    """Maps over the arrays of two trees, however each is boxed. The result is built like `fresh`."""
    by_path = {trees.path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(old)}
    if odd := by_path.keys() ^ {trees.path_of(keys) for keys, _ in jax.tree.leaves_with_path(fresh)}:
        raise ValueError(f"Leaf '{trees.name_of(min(odd))}' is in only one of `adam_state` and `fresh_state`.")
    return jax.tree.map_with_path(lambda keys, x: function(trees.path_of(keys), x, by_path[trees.path_of(keys)]), fresh)


def _filled(field: Any, value: Any) -> Any:
    return jax.tree.map(lambda x: jnp.array(value, x.dtype), field)


def _moments(adam: Any, fresh: BlockMomentsState, b1: Scalar, b2: Scalar, history: int) -> BlockMomentsState:
    """Moments whose bias-corrected values are Adam's, at a count of `history` or less."""
    steps = states.unboxed(adam.count)
    count = jnp.minimum(steps, history)
    first, second = (ratio(1 - rate**count, 1 - rate**steps) for rate in (b1, b2))

    def diagonal(path: trees.Path, nu: jax.Array, old: jax.Array) -> jax.Array:
        if old.shape != nu.shape[:-1]:
            raise ValueError(f"Leaf '{trees.name_of(path)}' is {old.shape} for Adam, but {nu.shape[:-1]} for AdaBlock.")
        return jnp.where(jnp.arange(nu.shape[-1]) == 0, (second * old.astype(nu.dtype))[..., None], 0).astype(nu.dtype)

    nu = _map_arrays(diagonal, fresh.nu, adam.nu)
    mu = None if fresh.mu is None else _map_arrays(lambda _, x, old: (first * old).astype(x.dtype), fresh.mu, adam.mu)
    scale = jnp.where(count > 0, ratio(1, 1 - b2**count), 1)
    return fresh._replace(count=_filled(fresh.count, count), mu=mu, nu=nu, nu_scale=_filled(fresh.nu_scale, scale))


def _is_state(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _by_kind(tree: Any) -> dict[Any, list[Any]]:
    """The outermost states in a tree, by type and by the dict keys above them. Places in a chain do not matter."""
    kinds = collections.defaultdict(list)
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_state):
        kinds[_kind(keys, type(node))].append(node)
    return kinds


def _kind(keys: jax.tree_util.KeyPath, kind: type) -> Any:
    return kind, tuple(key for key in keys if not isinstance(key, jax.tree_util.SequenceKey))


@standard_promotion
def from_adam(
    adam_state: optax.OptState,
    fresh_state: optax.OptState,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    history: int = 10,
) -> optax.OptState:
    """The state with which an AdaBlock optimizer takes over from Adam or AdamW, with no jump in step size.

    V starts as Adam's diagonal, and counts as only `history` steps, so that new gradients soon fill in the rest.
    Where gradients are strongly correlated, steps meanwhile dip by up to a third.
    The states that both chains have are carried over: a schedule's position, `MultiSteps`' accumulator and the like.
    Injected hyperparameters are the new optimizer's. Neither argument is changed.

    Args:
        adam_state: The running optimizer's whole state.
        fresh_state: The new optimizer's `init(params)`. It must use bias correction, as it does by default.
        b1: The `b1` of both optimizers.
        b2: The `b2` of both optimizers.
        history: How many steps Adam's moments count as. At Adam's true count, the blocks would take `1 / (1 - b2)`
            steps to make a difference.

    Example:
        >>> params, schedule = {"kernel": jnp.ones((4, 2))}, optax.cosine_decay_schedule(1e-3, 1000)
        >>> adam_state = optax.adamw(schedule).init(params)  # And then some training.
        >>> tx = ab.adablockw(schedule)
        >>> state = ab.from_adam(adam_state, tx.init(params))
    """
    checks.decay_rate("b1", b1)
    checks.decay_rate("b2", b2)
    history = checks.static_int("history", history, 1)
    if not (adams := states.find(adam_state, optax.ScaleByAdamState)):
        raise ValueError("`adam_state` holds no optax.ScaleByAdamState.")
    if not states.find(fresh_state, BlockMomentsState):
        raise ValueError("`fresh_state` holds no state of `block_moments`. Pass the new optimizer's init(params).")
    steps = states.unboxed(adams[0][1].count)

    def merge(old: Any, fresh: Any) -> Any:
        spare = _by_kind(old)

        def node(keys: jax.tree_util.KeyPath, new: Any) -> Any:
            wanted = optax.ScaleByAdamState if isinstance(new, BlockMomentsState) else type(new)
            partners = spare[_kind(keys, wanted)]
            if not partners:
                return unmatched(new)
            partner = partners.pop(0)
            if isinstance(new, BlockMomentsState):
                return _moments(partner, new, b1, b2, history)
            if _is_state(new):
                fields = (name for name in new._fields if name != "hyperparams")
                return new._replace(**{name: merge(getattr(partner, name), getattr(new, name)) for name in fields})
            return jnp.array(partner, getattr(new, "dtype", None))

        return jax.tree.map_with_path(node, fresh, is_leaf=_is_state)

    def unmatched(new: Any) -> Any:
        if states.find(new, BlockMomentsState):
            raise ValueError("`adam_state` has no Adam state under the same wrappers as `fresh_state` has AdaBlock's.")
        positions = optax.ScaleByScheduleState, ClipSpectrumState, RandomLayerMaskState
        return new._replace(count=_filled(new.count, steps)) if isinstance(new, positions) else new

    return merge(adam_state, fresh_state)
