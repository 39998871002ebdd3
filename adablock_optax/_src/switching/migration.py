"""Moves a running job to another partition, another `nu_bits`, a changed model or today's format."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src import pickles
from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics import checks, states, trees
from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.inspection.given import Given
from adablock_optax._src.partitions.layouts import Layout
from adablock_optax._src.partitions.resolve import Partition
from adablock_optax._src.rotation.state import RotationState, RotationStateV3
from adablock_optax._src.solvers.problem import variance_of
from adablock_optax._src.stages import history, moment_states
from adablock_optax._src.stages.moment_states import MOMENTS_STATES, MomentsState
from adablock_optax._src.stages.precondition import PreconditionState
from adablock_optax._src.storage import newcomers
from adablock_optax._src.storage.encoding import Coded
from adablock_optax._src.switching import chains, regrouping, restoring, rotations, version_3


class _Leaf(NamedTuple):
    layout: Layout
    moment: jax.Array | Coded


def _read(state: MomentsState, given: Given, names: str) -> tuple[dict[trees.Path, _Leaf], jax.Array]:
    """The state's leaves by path, and whether its fingerprint is the partition's."""
    try:
        leaves, moments, _, valid = given.read(state)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{names} do not go together. {error}") from None
    return {leaf.path: _Leaf(leaf.layout, moment) for leaf, moment in zip(leaves, moments, strict=True)}, valid


@dataclasses.dataclass
class _Migration:
    """Converts the states of a chain in its order. `precondition`'s needs the leaves of the moments before it.

    The `restarted` leaves are treated as added, since their moments are in the coordinates of another rotation.
    """

    old: Given
    new: Given
    gradients: dict[trees.Path, jax.Array]
    steps: jax.Array
    only_copies: bool
    restarted: set[trees.Path]
    before: dict[trees.Path, _Leaf] = dataclasses.field(default_factory=dict)
    after: dict[trees.Path, _Leaf] = dataclasses.field(default_factory=dict)
    same_blocks: jax.Array | bool = True

    def convert(self, old: optax.OptState | None, new: optax.OptState) -> optax.OptState | None:
        if isinstance(new, RotationState) and isinstance(old, RotationState):
            return self.rotation(old, new)
        if isinstance(new, MomentsState) and isinstance(old, MomentsState):
            return None if self.only_copies else self.moments(old, new)
        if isinstance(new, MomentsState) or (old is None and states.find(new, *MOMENTS_STATES)):
            raise ValueError("`state` has no AdaBlock state under the same wrappers as `new_state` has one.")
        if isinstance(new, PreconditionState) and old is not None and not self.only_copies:
            return self.peaks(old, new)
        return None

    def kept(self, tree: trees.PyTree) -> dict[trees.Path, jax.Array]:
        return {path: leaf for path, leaf in trees.leaves_by_path(tree).items() if path not in self.restarted}

    def rotation(self, old: RotationState, new: RotationState) -> RotationState:
        return RotationState(
            chains.filled(new.steps, states.unboxed(old.steps)),
            chains.with_arrays(new.inputs, self.kept(old.inputs)),
            chains.with_arrays(new.outputs, self.kept(old.outputs)),
            chains.carried_over(old.inner_state, new.inner_state, self.convert, self.steps),
        )

    def moments(self, old: MomentsState, new: MomentsState) -> MomentsState:
        self.before, old_is_valid = _read(old, self.old, "`state` and `old`")
        self.after, new_is_valid = _read(new, self.new, "`new_state` and `new`")
        self.check_leaves()
        self.before = {path: leaf for path, leaf in self.before.items() if path not in self.restarted}
        if old.mu is None and new.mu is not None:
            raise ValueError("`state` has no first moment, and `new_state` needs one.")

        self.same_blocks, moments = old_is_valid & new_is_valid, []
        for path, (layout, fresh) in self.after.items():
            source = self.before.get(path) or self.added(path, history.scale_of(old))
            codes = jax.ShapeDtypeStruct(fresh.codes.shape, fresh.codes.dtype) if isinstance(fresh, Coded) else None
            moment = regrouping.moved_moment(source.moment, source.layout, layout, codes)
            moments.append(jax.tree.map(chains.placed_like, fresh, moment_states.rescaled(moment, 1, self.same_blocks)))
        return moment_states.with_moments(new, moments)._replace(
            count=chains.filled(new.count, states.unboxed(old.count)),
            mu=chains.with_arrays(new.mu, self.kept(old.mu)),
            nu_scale=chains.filled(new.nu_scale, self.nu_scale(old)),
        )

    def nu_scale(self, old: MomentsState) -> jax.Array:
        """With new leaves, this asks for a count that leaves them the whole time for their measuring."""
        if self.after.keys() <= self.before.keys():
            return states.unboxed(old.nu_scale)
        count = history.History.of(old).wanted
        return history.request(jnp.where(count < newcomers.STEPS, count, count - count % newcomers.STEPS))

    def peaks(self, old: PreconditionState, new: PreconditionState) -> PreconditionState:
        moved = {}
        for path, peaks in self.kept(None if new.peaks is None else old.peaks).items():
            if path in self.after:
                layout, moment = self.before[path]
                peaks = regrouping.moved_peaks(trees.widened(peaks), moment, layout, self.after[path].layout)
                moved[path] = jnp.where(self.same_blocks, peaks, 0)
        return PreconditionState(chains.with_arrays(new.peaks, moved))

    def check_leaves(self) -> None:
        if self.after and self.before and self.after.keys().isdisjoint(self.before):
            examples = (trees.name_of(next(iter(leaves))) for leaves in (self.before, self.after))
            raise ValueError("`state` and `new_state` share no leaf. Paths look like '{}' and '{}'.".format(*examples))
        old, new = ({path: leaf.layout.shape for path, leaf in own.items()} for own in (self.before, self.after))
        _refuse_reshaped(old, new)

    def added(self, path: trees.Path, scale: jax.Array) -> _Leaf:
        """A diagonal V for a new leaf. With a V of 0 at a large count, its steps would be several times too long."""
        layout, fresh = self.after[path]
        variance = jnp.asarray(newcomers.UNMEASURED)
        if path in self.gradients:
            gradient = trees.widened(trees.gradient_like(path, self.gradients[path], layout.shape))
            measured = jnp.square(gradient).sum() / max(1, gradient.size) / scale
            variance = jnp.where(measured > 0, measured, variance)  # Behind a layer of zeros, it starts at 0.
        zeros = jnp.zeros_like(variance_of(fresh))
        return _Leaf(Layout(layout.shape), (zeros + variance.astype(zeros.dtype))[..., None])


def _refuse_reshaped(old: Mapping[trees.Path, tuple[int, ...]], new: Mapping[trees.Path, tuple[int, ...]]) -> None:
    for path, shape in new.items():
        if old.get(path, shape) != shape:
            raise ValueError(f"Leaf '{trees.name_of(path)}' is {old[path]} in `state`, but {shape} in `new_state`.")


def _paths(state: optax.OptState) -> set[trees.Path]:
    """Those of the leaves that have moments or bases."""
    with_moments = (path for _, own in states.find(state, *MOMENTS_STATES) for path in trees.leaves_by_path(own.nu))
    return {*with_moments, *rotations.leaf_shapes(state)}


def _array_shapes(state: optax.OptState) -> dict[trees.Path, tuple[int, ...]]:
    return {path: trees.shape_of(leaf) for path, leaf in trees.leaves_by_path(state).items()}


def _have_the_same_blocks(state: optax.OptState, new_state: optax.OptState) -> bool:
    """Whether the moments can be copied, with no need to know their partition. Under jit, that cannot be told."""

    def layouts(own: optax.OptState) -> list[object]:
        found: list[object] = []
        for _, moments in states.find(own, *MOMENTS_STATES):
            mark = states.unboxed(moments.fingerprint)
            found += [object() if checks.is_traced(mark) or trees.shape_of(mark) else int(mark), _array_shapes(moments)]
        return found

    return layouts(state) == layouts(new_state)


@standard_promotion
def migrate(
    state: optax.OptState,
    new_state: optax.OptState,
    *,
    old: Partition = None,
    new: Partition = None,
    old_axes: Mapping[str, Role] | None = None,
    axes: Mapping[str, Role] | None = None,
    gradients: optax.Updates | None = None,
) -> optax.OptState:
    """The state with which another AdaBlock optimizer goes on from this one, with no jump in step size.

    The block size, the axes and `nu_bits` may all differ, and leaves may have been added or removed. Leaves are matched
    by path. Every entry of V that both partitions hold is kept, and the others start at 0. The states that both
    chains have are carried over, as in `from_adam`. Neither argument is changed.

    An added leaf starts with m = 0. It measures its variances in its first 32 steps, which are Adam's and of the usual
    size. For that the optimizer's own count, but no schedule's, is rounded down to a multiple of 32.

    A rotated optimizer's state moves only to another that rotates the same sides, with the same `max_size`. A rotated
    leaf to which the new axes give other inputs or outputs starts again, as if it were added, with a warning.

    It also opens a state in an earlier format: `migrate(saved, tx.init(params))`, with the same optimizer as before.
    In a call with only those two arguments, whose states have the same arrays, injected hyperparameters keep their
    saved values.

    Args:
        state: The running optimizer's whole state. It may be the plain nested dict that msgpack or Orbax gives with no
            target, if the chain and the leaves are those of `new_state`.
        new_state: The new optimizer's `init(params)`. It must have the same `b1` and `b2`.
        old: The running optimizer's partition. `block_size=n, axes=axes` is `fan_in(n, axes=axes)`. None means
            that it was given neither, or is `rotated_adam`.
        new: The new optimizer's. A wrong `old` or `new` raises. Under jit, only V's diagonal is then kept. Outside
            jit, neither is needed if the blocks and the leaves stay as they were.
        old_axes: The running optimizer's `axes`, unless `old` holds them.
        axes: The new optimizer's, unless `new` holds them.
        gradients: One gradient of the new model. Each added leaf's variance is then its mean square, and it takes
            block steps from the start.

    Examples:
        >>> params = {"kernel": jnp.ones((32, 2))}
        >>> state = ab.adablockw(1e-3).init(params)  # And then some training.
        >>> tx = ab.adablockw(1e-3, block_size=8, nu_bits=8)
        >>> state = ab.migrate(state, tx.init(params), old=ab.fan_in(16), new=ab.fan_in(8))
    """
    _check_is_ours("new_state", new_state)
    state = pickles.recognized(state)
    if restoring.is_plain(state):
        state = restoring.typed_like(new_state, state)
    _check_is_ours("state", state)
    state = version_3.upgraded(state, new_state)
    old_given, new_given = Given.of(old, axes=old_axes), Given.of(new, axes=axes)

    if moments := states.find(state, *MOMENTS_STATES):
        steps = history.History.of(moments[0][1]).wanted
    else:
        steps = states.unboxed(states.find(state, RotationState)[0][1].steps)
    _refuse_reshaped(rotations.leaf_shapes(state), rotations.leaf_shapes(new_state))
    restarted = rotations.to_restart(state, new_state, old_given, new_given)
    rotations.check_alike(state, new_state, (_paths(state) & _paths(new_state)) - restarted)

    asks_nothing = all(x is None for x in (old, new, old_axes, axes))
    only_copies = asks_nothing and _have_the_same_blocks(state, new_state)
    only_opens = asks_nothing and _array_shapes(state) == _array_shapes(new_state)
    migration = _Migration(old_given, new_given, trees.leaves_by_path(gradients), steps, only_copies, restarted)
    return chains.carried_over(state, new_state, migration.convert, steps, with_hyperparams=only_opens)


def _check_is_ours(name: str, state: optax.OptState) -> None:
    if not states.find(state, *MOMENTS_STATES, RotationState, RotationStateV3):
        raise ValueError(
            f"`{name}` holds no state of `block_moments` or of a rotation. For Adam's, see from_adam and to_adam."
        )
