"""Switches a running job from Adam to AdaBlock, and back."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import checks, states, trees
from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.rotation.state import RotationState
from adablock_optax._src.stages.history import History, request
from adablock_optax._src.stages.moment_states import MOMENTS_STATES, BlockMomentsState, MomentsState, check_single
from adablock_optax._src.storage.packing import is_variance
from adablock_optax._src.switching import chains, lookalikes, rotations

_WHY_NOT_MUON = (
    "Muon keeps no second moment for its matrices, so there is nothing to start V from, and its momentum over an "
    "empty V would give steps several times too long. Start from the new optimizer's init(params), with a schedule "
    "that begins where Muon's stopped."
)


def _map_arrays(
    function: Callable[[trees.Path, jax.Array, jax.Array], jax.Array], fresh: optax.Updates, old: optax.Updates
) -> optax.Updates:
    """Maps `function(path, fresh array, old array)` over two trees, however each is boxed. Built like `fresh`."""
    old_arrays = trees.leaves_by_path(old)
    if odd := old_arrays.keys() ^ trees.leaves_by_path(fresh).keys():
        raise ValueError(f"Leaf '{trees.name_of(min(odd))}' is in only one of `adam_state` and AdaBlock's state.")

    return trees.map_by_path(lambda path, new: chains.placed_like(new, function(path, new, old_arrays[path])), fresh)


def _check_shapes(path: trees.Path, adams: tuple[int, ...], ours: tuple[int, ...]) -> None:
    if adams != ours:
        raise ValueError(f"Leaf '{trees.name_of(path)}' is {adams} for Adam, but {ours} for AdaBlock.")


def _our_moments(
    adam: optax.ScaleByAdamState,
    fresh: MomentsState,
    decays: tuple[Scalar, Scalar] | None,
    longest: int,
    is_adams: jax.Array | bool,
) -> MomentsState:
    """Adam's moments, with a request to count them as `longest` steps or fewer. Codes stay at 0.

    Under jit, moments that are not Adam's cannot be refused. Unless `is_adams`, the optimizer then starts afresh.
    """
    steps, has_slots = jnp.asarray(states.unboxed(adam.count)), isinstance(fresh, BlockMomentsState)
    count, first, second = steps, jnp.array(1.0), jnp.array(1.0)
    if decays is not None:  # They need not be ours, so the bias is taken out now. At the largest count there is none.
        first, second = (ratio(1, 1 - rate**steps) for rate in decays)
        count = jnp.where(steps > 0, jnp.iinfo(jnp.int32).max, 0)

    def moved(factor: Scalar, old: jax.Array) -> jax.Array:
        return jnp.where(is_adams, factor * trees.widened(jnp.asarray(old)), 0)

    def diagonal(path: trees.Path, nu: jax.Array, old: jax.Array) -> jax.Array:
        _check_shapes(path, old.shape, nu.shape[:-1] if has_slots else nu.shape)
        return jnp.where(is_variance(nu), moved(second, old)[..., None], 0) if has_slots else moved(second, old)

    return fresh._replace(
        count=chains.filled(fresh.count, jnp.where(is_adams, count, 0)),
        nu=_map_arrays(diagonal, fresh.nu, adam.nu),
        mu=None if fresh.mu is None else _map_arrays(lambda path, new, old: moved(first, old), fresh.mu, adam.mu),
        nu_scale=chains.filled(fresh.nu_scale, request(jnp.where(is_adams, jnp.minimum(steps, longest), 0))),
    )


def _adams_moments(ours: MomentsState, fresh: optax.ScaleByAdamState) -> optax.ScaleByAdamState:
    if ours.mu is None:
        raise ValueError("`state` has no first moment, which Adam needs. Its optimizer has no `b1`.")

    def diagonal(path: trees.Path, nu: jax.Array, old: jax.Array) -> jax.Array:
        variance = old[..., 0] if isinstance(ours, BlockMomentsState) else old
        _check_shapes(path, nu.shape, variance.shape)
        return jnp.abs(variance)  # A new leaf's is negative for its first steps.

    nu, mu = _map_arrays(diagonal, fresh.nu, ours.nu), _map_arrays(lambda path, new, old: old, fresh.mu, ours.mu)
    return fresh._replace(count=chains.filled(fresh.count, states.unboxed(ours.count)), mu=mu, nu=nu)


@standard_promotion
def from_adam(
    adam_state: optax.OptState,
    fresh_state: optax.OptState,
    *,
    b1: Scalar | None = None,
    b2: Scalar | None = None,
    history: int = 10,
) -> optax.OptState:
    """The state with which an AdaBlock optimizer takes over from Adam or AdamW, with no jump in step size.

    V starts as Adam's diagonal, and counts as only `history` steps, so that new gradients soon fill in the rest.
    Where gradients are strongly correlated, steps meanwhile dip by up to a third.
    The states that both chains have are carried over: a schedule's position, `MultiSteps`' accumulator and the like.
    Injected hyperparameters are the new optimizer's. Neither argument is changed.

    The state of `optax.contrib.muon` is refused, since it has no second moment for its matrices. Adamax and ADOPT keep
    other things in a state of Adam's type, and are refused where that would give steps of the wrong size. Under jit,
    the new optimizer then starts with no moments.

    A rotated optimizer can take over too, since its bases start as the identity. It cannot be the one that hands over.

    Args:
        adam_state: The running optimizer's whole state.
        fresh_state: The new optimizer's `init(params)`. It must use bias correction, as it does by default.
        b1: Adam's `b1`. Without it and `b2`, Adam's decays are taken to be the new optimizer's, or Optax's defaults if
            the new one is rotated.
        b2: Adam's `b2`. If only one of the two is given, the other is Optax's default.
        history: How many steps Adam's moments count as. At Adam's true count, the blocks would take `1 / (1 - b2)`
            steps to make a difference.

    Examples:
        >>> params, schedule = {"kernel": jnp.ones((4, 2))}, optax.cosine_decay_schedule(1e-3, 1000)
        >>> adam_state = optax.adamw(schedule).init(params)  # And then some training.
        >>> tx = ab.adablockw(schedule)
        >>> state = ab.from_adam(adam_state, tx.init(params))
    """
    decays, has_decays = None, b1 is not None or b2 is not None
    if has_decays or states.find(fresh_state, RotationState):  # A rotated alias's defaults are not Adam's.
        decays = 0.9 if b1 is None else b1, 0.999 if b2 is None else b2
        checks.decay_rate("b1", decays[0])
        checks.decay_rate("b2", decays[1])
    history = checks.static_int("history", history, 1)
    rotations.refuse(adam_state=adam_state)
    advice = f" {_WHY_NOT_MUON}" if states.find(adam_state, optax.contrib.MuonState) else ""
    if not (adams := states.find(adam_state, optax.ScaleByAdamState)):
        raise ValueError(f"`adam_state` holds no optax.ScaleByAdamState.{advice}")
    check_single(adams[0][1])
    rotates_adam = states.find(fresh_state, RotationState) and states.find(fresh_state, optax.ScaleByAdamState)
    if not (states.find(fresh_state, *MOMENTS_STATES) or rotates_adam):
        raise ValueError("`fresh_state` holds no state of `block_moments`. Pass the new optimizer's init(params).")

    def convert(old: optax.OptState | None, new: optax.OptState) -> MomentsState | None:
        if isinstance(new, MomentsState) and isinstance(old, optax.ScaleByAdamState):
            return _our_moments(old, new, decays, history, is_adams=has_decays or lookalikes.check(old))
        if isinstance(new, MomentsState) or (old is None and states.find(new, *MOMENTS_STATES)):
            raise ValueError(
                f"`adam_state` has no Adam state under the same wrappers as `fresh_state` has AdaBlock's.{advice}"
            )
        return None

    steps = states.unboxed(adams[0][1].count)
    state = chains.carried_over(adam_state, rotations.unwrapped(fresh_state), convert, steps)
    return rotations.wrapped_like(fresh_state, state)


@standard_promotion
def to_adam(state: optax.OptState, adam_state: optax.OptState) -> optax.OptState:
    """The state that Adam or AdamW would have had after the same gradients.

    m is Adam's, and so is V's diagonal, whatever the partition and `nu_bits`. The states that both chains have are
    carried over, as in `from_adam`. After `from_adam` or `migrate` the count can be another than the steps taken, but
    the bias-corrected moments are right. Neither argument is changed.

    Where gradients are strongly correlated, Adam's steps are longer than AdaBlock's, by up to the root of the block
    size. The V of `block_adabelief` and `block_adafom` is not Adam's, and their states do not show that. A rotated
    optimizer is refused on either side.

    Args:
        state: The running optimizer's whole state.
        adam_state: The new optimizer's `init(params)`. It must have the same `b1` and `b2`.

    Examples:
        >>> tx, params = ab.adablockw(1e-3, nu_bits=8), {"kernel": jnp.ones((4, 2))}
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> int(ab.to_adam(state, optax.adamw(1e-3).init(params))[0].count)
        1
    """
    rotations.refuse(state=state, adam_state=adam_state)
    if not (ours := states.find(state, *MOMENTS_STATES)):
        raise ValueError("`state` holds no state of `block_moments`.")
    if not states.find(adam_state, optax.ScaleByAdamState):
        raise ValueError("`adam_state` holds no optax.ScaleByAdamState. Pass the new optimizer's init(params).")

    def convert(old: optax.OptState | None, new: optax.OptState) -> optax.ScaleByAdamState | None:
        if isinstance(old, MomentsState) and isinstance(new, optax.ScaleByAdamState):
            return _adams_moments(old, new)
        if old is None and states.find(new, optax.ScaleByAdamState):
            raise ValueError("`state` has no AdaBlock state under the same wrappers as `adam_state` has Adam's.")
        return None

    return chains.carried_over(state, adam_state, convert, History.of(ours[0][1]).wanted)
