"""The transformation that runs another in rotated coordinates."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.axes import warning
from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics import checks, messages, trees
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.rotation import momentum, state, step
from adablock_optax._src.rotation.inner import Rotated, by_leaves, by_stacks
from adablock_optax._src.rotation.products import Products
from adablock_optax._src.rotation.sides import NAMES, Frame, Request, SidesName
from adablock_optax._src.rotation.stacks import Arrays, Stack, stacks_of
from adablock_optax._src.rotation.state import RotationState
from adablock_optax._src.stages.pending import check_solved


def rotate(
    inner: optax.GradientTransformation,
    *,
    sides: SidesName = "outputs",
    decay: Scalar = 0.99,
    every: int | jax.Array = 1,
    max_size: int | None = None,
    axes: Mapping[str, Role] | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs a transformation in the coordinates in which each matrix's gradients are uncorrelated.

    For a matrix with gradient G, shaped `[inputs, outputs]`, and with its outputs rotated by the basis R:

        T = the moving average of XᵀX, where X is G R with its rows scaled to one size
        R = R W,  T = Wᵀ T W            where the turn W brings T closer to diagonal
        update = inner(G R) Rᵀ

    R starts as the identity, and is turned by matrix products alone. The inputs are rotated likewise. The state of
    `inner` is not turned when R moves. Each layer or expert of a stack has bases of its own. Vectors and lookup tables
    reach `inner` as they are. It gets every leaf in float32 or wider, and the parameters rotated too.

    A weight of a rotated matrix stays where it is while its gradient is 0. A gradient that is over ten times the
    recent ones is scaled down to that.

    Args:
        inner: Any transformation that returns a direction, such as `optax.scale_by_adam()`. Put the weight decay and
            the learning rate after the rotation. One that keeps a copy of the parameters, as Prodigy does, would
            misread that copy once the bases have turned.
        sides: `"outputs"`, `"inputs"` or `"both"`. A side of length n keeps 2 n² floats.
        decay: The decay rate of the Gram matrices T. That of the inner second moment suits it.
        every: The steps from one refresh of the bases to the next. Each of the first 80 steps has one.
        max_size: A longer side is cut into nearly equal tiles, each with a basis of its own. None means 1,024, but
            with no tile shorter than the matrix's other side. The long side of a thin matrix is not rotated, which
            keeps its state in proportion. `describe(params, rotate=sides)` shows what is.
        axes: From `trace_axes`. Without them, the matrices and their sides are guessed from Flax's and Equinox's
            names, as in `fan_in`. They do not reach `inner`, so give them to that too if it has blocks.
        precision: That of the rotation's matrix products, as in `jnp.matmul`. None follows JAX's setting, as the
            model's products do.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx = optax.chain(ab.rotate(optax.scale_by_lion(), sides="both"), optax.scale_by_learning_rate(1e-3))
        >>> params = {"kernel": jnp.ones((8, 3)), "bias": jnp.ones(3)}
        >>> updates, state = tx.update(params, tx.init(params))
        >>> list(ab.diagnostics(state))
        ['kernel/rotated/inputs_off_diagonal', 'kernel/rotated/outputs_off_diagonal']

    References:
        Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.
        Lin et al., "Understanding and Improving Shampoo and SOAP via Kullback-Leibler Minimization", 2025.
    """
    if not isinstance(inner, optax.GradientTransformation):
        raise TypeError(f"`inner` must be an Optax gradient transformation, got {messages.shown(inner)}.")
    checks.decay_rate("decay", decay)
    return rotation(inner, Request.checked(sides, max_size, axes), decay, every, precision)


def rotation(
    inner: optax.GradientTransformation,
    request: Request,
    decay: Scalar,
    every: int | jax.Array,
    precision: jax.lax.PrecisionLike,
    moments: momentum.Reader | None = None,
    tilt: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`rotate`, and what only the aliases have.

    With `moments`, `inner` is `scale_by_adablock`, and its momentum is turned with the bases. `tilt` is the power in
    `bases.tilted`.
    """
    checks.whole_number("every", every, 1)
    interval = None if not checks.is_traced(every) and every == 1 else every
    inner = optax.with_extra_args_support(inner)
    products = Products.checked(precision, keeps_span=moments is not None and not moments.is_diagonal)
    stage = _Rotation(inner, request, decay, interval, products, moments, tilt)
    return warning.given_once(optax.GradientTransformationExtraArgs(stage.init, stage.update))


@dataclasses.dataclass(frozen=True, eq=False)
class _Rotation:
    """The transformation, with the checked arguments of `rotation`. `every` is None if it is known to be 1."""

    inner: optax.GradientTransformationExtraArgs
    request: Request
    decay: Scalar
    every: int | jax.Array | None
    products: Products
    moments: momentum.Reader | None
    tilt: Scalar | None

    @standard_promotion
    def init(self, params: optax.Params) -> RotationState:
        inner_state = self.inner.init(trees.map_by_path(_widened, params))
        frames = self.request.frames(params) if jax.tree.leaves(params) else {}
        warning.note(self.request.doubts(frames))

        def side(axis: int) -> optax.Updates | None:
            if axis not in self.request.wanted:
                return None
            return trees.map_by_path(lambda path, leaf: state.empty(leaf, frames.get(path), axis), params)

        inputs, outputs = map(side, NAMES)
        return RotationState(jnp.zeros((), jnp.int32), inputs, outputs, inner_state)

    @standard_promotion
    def update(
        self, updates: optax.Updates, state: RotationState, params: optax.Params | None = None, **extra_args: object
    ) -> tuple[optax.Updates, RotationState]:
        check_solved("rotate", updates)
        frames, gradients = self.request.frames(updates), trees.leaves_by_path(updates)
        stacks = stacks_of(frames, gradients)

        with jax.named_scope("rotate"):
            state, rotated = self._enter(stacks, frames, gradients, state)
            params = None if self.moments else self._rotated_params(params, rotated)  # The aliases never read them.

        def update(updates: optax.Updates, state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
            return self.inner.update(updates, state, params, **extra_args)

        run = by_stacks if self.moments and self.moments.is_diagonal else by_leaves
        outcome = run(update, rotated, trees.map_by_path(_widened, updates), state.inner_state)

        found = trees.leaves_by_path(outcome.updates)
        with jax.named_scope("rotate"):
            for (stack, leaves, memo), directions in zip(rotated, outcome.directions, strict=True):
                found |= step.leave(stack, self.products, directions, memo, self.tilt, leaves.gradients)
        found = {path: own.astype(trees.dtype_of(gradients.get(path, own))) for path, own in found.items()}
        return trees.with_leaves(outcome.updates, found), state._replace(inner_state=outcome.state)

    def _enter(
        self, stacks: tuple[Stack, ...], frames: Mapping[trees.Path, Frame], gradients: Arrays, old: RotationState
    ) -> tuple[RotationState, list[Rotated]]:
        """The state with its new bases, and each stack in those."""
        stored = self._checked(old, frames, gradients)
        new = old._replace(steps=jnp.asarray(optax.safe_increment(old.steps)))
        if not stacks:
            return new, []
        moments: Sequence[momentum.LeafMoments | None] = [None] * len(stacks)
        if self.moments:
            moments = self.moments.read(old.inner_state, stacks)
        leaves = [
            step.Leaves(stack.own(gradients), {x.axis: stack.own(stored[x.axis]) for x in stack.frame.sides}, own)
            for stack, own in zip(stacks, moments, strict=True)
        ]
        entered = step.enter(stacks, self.products, leaves, step.Scalars(new.steps, self.decay, self.every))
        for axis, name in NAMES.items():
            arrays = {path: array for own, _ in entered for path, array in own.get(axis, {}).items()}
            new = new._replace(**{name: trees.with_leaves(getattr(old, name), arrays)})
        return new, list(map(Rotated, stacks, leaves, (memo for _, memo in entered)))

    def _rotated_params(self, params: optax.Params | None, rotated: list[Rotated]) -> optax.Params | None:
        if params is None:
            return None
        params = trees.map_by_path(_widened, params)
        weights = trees.leaves_by_path(params)
        for stack, _, memo in rotated:
            weights |= step.rotated_params(stack, self.products, stack.own(weights), memo)
        return trees.with_leaves(params, weights)

    def _checked(self, old: RotationState, frames: Mapping[trees.Path, Frame], gradients: Arrays) -> dict[int, Arrays]:
        """The state's arrays, once they are known to suit the gradients."""
        state.check_version(old)
        stored = state.arrays_of(old)
        for axis, name in NAMES.items():
            for path in gradients:
                if not state.suits(array := stored[axis].get(path), frames.get(path), axis):
                    raise ValueError(
                        f"The state has {'nothing' if array is None else jax.typeof(array).str_short()} for the {name} "
                        f"of leaf '{trees.name_of(path)}', which does not suit its gradient. The leaf's name or shape, "
                        "`sides`, `max_size` or `axes` has changed since the state was made."
                    )
        return dict(stored)


def _widened(path: trees.Path, leaf: jax.Array) -> jax.Array:
    """The leaf in float32 or wider. An abstract one stays abstract."""
    dtype = trees.state_dtype(trees.float_dtype(path, leaf))
    return leaf.update(dtype=dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else jnp.asarray(leaf, dtype)
