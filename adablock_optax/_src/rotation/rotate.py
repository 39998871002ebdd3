"""The transformation that runs another in rotated coordinates."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics import checks, messages, trees
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.execution import explicit_axes
from adablock_optax._src.partitions import doubts
from adablock_optax._src.rotation import bases
from adablock_optax._src.rotation.bases import Statistics
from adablock_optax._src.rotation.sides import DEFAULT_MAX_SIZE, Frame, Request, SidesName
from adablock_optax._src.rotation.state import RotationState, read, with_statistics
from adablock_optax._src.stages.pending import check_solved


def rotate(
    inner: optax.GradientTransformation,
    *,
    sides: SidesName = "outputs",
    decay: Scalar = 0.99,
    every: int | jax.Array = 2,
    max_size: int = DEFAULT_MAX_SIZE,
    axes: Mapping[str, Role] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs a transformation in the coordinates in which each matrix's gradients are uncorrelated.

    For a matrix with gradient G, shaped `[inputs, outputs]`, and with its outputs rotated:

        C = decay C + Gᵀ G
        R = orthonormalize(C R)         on each of the first 10 steps, and then every `every` steps
        update = inner(G R) Rᵀ

    R starts as the identity, and follows C's eigenvectors. The inputs are rotated likewise, by those of G Gᵀ. The
    state of `inner` is not turned when R moves. Each layer or expert of a stack has bases of its own. Vectors and
    lookup tables reach `inner` as they are. It gets every leaf in float32 or wider, and the parameters rotated too.

    Args:
        inner: Any transformation that returns a direction, such as `optax.scale_by_adam()`. Put the weight decay and
            the learning rate after the rotation.
        sides: `"outputs"`, `"inputs"` or `"both"`. A side of length n keeps 2 n² floats.
        decay: The decay rate of the Gram matrices C. That of the inner second moment suits it.
        every: The steps from one refresh of the bases to the next. A spike in the gradient brings one forward.
        max_size: A longer side is left as it is. So is one of over 64 that is over 9 times as long as the other side,
            which keeps a thin matrix's state in proportion. `describe(params, rotate=sides)` shows what is rotated.
        axes: From `trace_axes`. Without them, the matrices and their sides are guessed from Flax's and Equinox's
            names, as in `fan_in`.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx = optax.chain(ab.rotate(optax.scale_by_lion(), sides="both"), optax.scale_by_learning_rate(1e-3))
        >>> state = tx.init({"kernel": jnp.ones((8, 3)), "bias": jnp.ones(3)})
        >>> jax.tree.map(jnp.shape, state[0].bases)
        {'kernel': {'inputs_0': (8, 8), 'outputs_1': (3, 3)}}

    References:
        Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.
    """
    if not isinstance(inner, optax.GradientTransformation):
        raise TypeError(f"`inner` must be an Optax gradient transformation, got {messages.shown(inner)}.")
    checks.decay_rate("decay", decay)
    checks.whole_number("every", every, 1)
    stage = _Rotation(optax.with_extra_args_support(inner), Request.checked(sides, max_size, axes), decay, every)
    return optax.GradientTransformationExtraArgs(stage.init, stage.update)


@dataclasses.dataclass(frozen=True, eq=False)
class _Rotation:
    """The transformation, with the checked arguments of `rotate`."""

    inner: optax.GradientTransformationExtraArgs
    request: Request
    decay: Scalar
    every: int | jax.Array
    warn: Callable[[str | None], None] = dataclasses.field(default_factory=messages.warn_once)

    @standard_promotion
    def init(self, params: optax.Params) -> RotationState:
        count, inner_state = jnp.zeros((), jnp.int32), self.inner.init(_map_by_path(_widened, params))
        if not jax.tree.leaves(params):
            # `optax.tree_map_params` finds a state's form from a tree with no leaves. A number here tells it that these
            # fields are not like the parameters, where an empty dict would not match the real one.
            return RotationState._make([count, *jnp.zeros(3), inner_state])
        frames, leaves = self.request.frames(params), trees.leaves_by_path(params)
        self.warn(_doubtful_guesses(frames) if self.request.axes is None else None)
        statistics = {trees.name_of(path): _start(frame, leaves[path]) for path, frame in frames.items()}
        return with_statistics(RotationState(count, {}, {}, {}, inner_state), statistics)

    @standard_promotion
    def update(
        self, updates: optax.Updates, state: RotationState, params: optax.Params | None = None, **extra_args: object
    ) -> tuple[optax.Updates, RotationState]:
        check_solved("rotate", updates)
        frames, gradients = self.request.frames(updates), trees.leaves_by_path(updates)
        count = jnp.asarray(optax.safe_increment(state.steps))
        statistics: dict[trees.Path, Statistics] = {}

        def observed(path: trees.Path, gradient: jax.Array) -> jax.Array:
            stored, gradient = read(state, path, frames.get(path)), _widened(path, gradient)
            if stored is None:
                return gradient
            statistics[path], rotated = _observe(frames[path], stored, gradient, (count, self.decay, self.every))
            return rotated

        def turned(path: trees.Path, leaf: jax.Array) -> jax.Array:
            leaf = _widened(path, leaf)
            return _turn(frames[path], leaf, statistics[path].bases) if path in frames else leaf

        def turned_back(path: trees.Path, direction: jax.Array) -> jax.Array:
            gradient = gradients.get(path, direction)
            if path in frames:
                direction = _turn_back(frames[path], gradient, direction, statistics[path].bases)
            return direction.astype(trees.dtype_of(gradient))

        with jax.named_scope("rotate"):
            rotated = _map_by_path(observed, updates)
            rotated_params = _map_by_path(turned, params)  # Under jit, this is dropped unless `inner` reads them.
        directions, inner_state = self.inner.update(rotated, state.inner_state, rotated_params, **extra_args)
        check_solved("rotate", directions)
        with jax.named_scope("rotate"):
            directions = _map_by_path(turned_back, directions)
        by_name = {trees.name_of(path): own for path, own in statistics.items()}
        return directions, with_statistics(state._replace(steps=count, inner_state=inner_state), by_name)


def _map_by_path(function: Callable[[trees.Path, jax.Array], jax.Array], tree: trees.Tree) -> trees.Tree:
    return jax.tree.map_with_path(lambda keys, leaf: function(trees.path_of(keys), leaf), tree)


def _widened(path: trees.Path, leaf: jax.Array) -> jax.Array:
    """The leaf in float32 or wider. An abstract one stays abstract."""
    dtype = trees.state_dtype(trees.float_dtype(path, leaf))
    return leaf.update(dtype=dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else jnp.asarray(leaf, dtype)


def _doubtful_guesses(frames: Mapping[trees.Path, Frame]) -> str | None:
    reasons = {path: doubts.about_blocks(path, frame.shape) for path, frame in frames.items()}
    remarks = [f"'{trees.name_of(path)}' {reason}" for path, reason in reasons.items() if reason]
    if not remarks:
        return None
    return (
        f"The rotated sides of some leaves are guessed from their names, and may be the wrong axes: "
        f"{trees.listed(remarks)}. To read them from the model, pass axes=ab.trace_axes(loss, params, batch)."
    )


def _start(frame: Frame, leaf: jax.Array) -> Statistics:
    """The zeros come from the leaf, so that a stack which is spread over devices has its bases spread likewise."""
    zeros = trees.zeros_like(leaf).sum(frame.role.inputs + frame.role.outputs)
    return bases.start(trees.zeros_with_slots(zeros, frame.role.groups[1]) if frame.role.groups else zeros, frame.sides)


@functools.partial(jax.jit, static_argnums=0)
def _observe(
    frame: Frame, statistics: Statistics, gradient: jax.Array, scalars: tuple[jax.Array, Scalar, Scalar]
) -> tuple[Statistics, jax.Array]:
    """The new statistics, and the gradient in their bases. Entries that are not finite count as 0."""

    def observe(arrays: tuple[Statistics, jax.Array], scalars: tuple[jax.Array, Scalar, Scalar]) -> trees.PyTree:
        old, gradient = arrays
        finite = jnp.where(jnp.isfinite(gradient), gradient, 0).astype(old.scale.dtype)
        new, matrices = bases.observe(old, frame.as_matrices(finite), frame.sides, *scalars)
        rotated = frame.as_leaf(bases.turn(matrices, new.bases, frame.sides)).astype(gradient.dtype)
        most = jnp.finfo(gradient.dtype).max  # An entry can be as large as the whole gradient's length, and overflow.
        return new, jnp.where(jnp.isnan(rotated), 0, jnp.clip(rotated, -most, most))

    arrays = statistics, gradient
    return explicit_axes.left_to_compiler(observe, arrays, scalars, like=arrays)


@functools.partial(jax.jit, static_argnums=0)
def _turn(frame: Frame, leaf: jax.Array, own_bases: dict[str, jax.Array]) -> jax.Array:
    def turn(leaf: jax.Array, own_bases: dict[str, jax.Array]) -> jax.Array:
        return frame.as_leaf(bases.turn(frame.as_matrices(leaf), own_bases, frame.sides)).astype(leaf.dtype)

    return explicit_axes.left_to_compiler(turn, leaf, own_bases)


@functools.partial(jax.jit, static_argnums=0)
def _turn_back(frame: Frame, gradient: jax.Array, direction: jax.Array, own_bases: dict[str, jax.Array]) -> jax.Array:
    """An entry of the gradient that is not finite goes back in its place. As in Adam, it spoils its own weight."""

    def turn_back(arrays: tuple[jax.Array, jax.Array], own_bases: dict[str, jax.Array]) -> jax.Array:
        gradient, direction = arrays
        turned = frame.as_leaf(bases.turn(frame.as_matrices(direction), own_bases, frame.sides, back=True))
        return jnp.where(jnp.isfinite(gradient), turned, gradient)

    return explicit_axes.left_to_compiler(turn_back, (gradient, direction), own_bases)
