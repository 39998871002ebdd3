"""The one function that builds every alias from its arguments."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.aliases.arguments import Mask, Options, Rate
from adablock_optax._src.axes import warning
from adablock_optax._src.axes.roles import Axes, Role
from adablock_optax._src.basics import checks, states
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.partitions.resolve import Partition, partition_and_axes
from adablock_optax._src.rotation.state import RotationState, RotationStateV3
from adablock_optax._src.solvers.dispatch import SolverName
from adablock_optax._src.stages.clip import clip_spectrum
from adablock_optax._src.stages.moment_states import MOMENTS_STATES
from adablock_optax._src.stages.moments import block_moments
from adablock_optax._src.stages.precondition import precondition

Stage: TypeAlias = optax.GradientTransformation


def optimizer(
    learning_rate: Rate,
    b1: Scalar | None,
    b2: Scalar | None,
    eps: Scalar,
    *,
    weight_decay: Rate | None = None,
    mask: Mask = None,
    after_solve: Sequence[Stage] = (),
    rotation: Callable[[Stage], Stage] | None = None,
    **of_the_step: Any,
) -> optax.GradientTransformationExtraArgs:
    """The chain of an alias. Its order is that of the state, and so is part of the format.

        rotation(moments, before_solve, solve, after_solve), weight decay, learning rate

    All further arguments go to `block_step`. The chain's `init` gives one warning for all that its stages have guessed.
    """
    if learning_rate is not None:  # As in Optax, None leaves the direction unscaled.
        checks.number_or_schedule("learning_rate", learning_rate)
    stages = [*block_step(b1, b2, eps, **of_the_step), *after_solve]
    if rotation is not None:
        stages = [rotation(optax.chain(*stages))]
    if weight_decay is not None:
        stages.append(_decay_weights(weight_decay, mask))
    chain = warning.given_once(optax.chain(*stages, optax.scale_by_learning_rate(learning_rate)))

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        _check_state(state, is_rotated=rotation is not None)
        return chain.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(chain.init, update)


def _check_state(state: optax.OptState, is_rotated: bool) -> None:
    """After a one-line swap, the likeliest slip is to resume from the former optimizer's checkpoint."""
    has_rotation = bool(states.find(state, RotationState, RotationStateV3))
    if has_rotation != is_rotated or not states.find(state, *MOMENTS_STATES):
        raise ValueError(
            "`state` is not this optimizer's. Start from its init(params). To take over from Adam, use "
            "ab.from_adam(state, tx.init(params)). To open a checkpoint that was restored with no target, as plain "
            "dicts, use ab.migrate(state, tx.init(params))."
        )


def block_step(
    b1: Scalar | None,
    b2: Scalar | None,
    eps: Scalar,
    *,
    axes: Mapping[str, Role] | None = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    before_solve: Sequence[Stage] = (),
    amsgrad: bool = False,
    **of_the_moments: Any,
) -> list[Stage]:
    """The stages from the moments to the solve. All further arguments go to `block_moments`."""
    partition, _ = partition_and_axes(block_size, partition, axes)
    moments = block_moments(b1, b2, partition=partition, solver=solver, **of_the_moments)
    return [moments, *before_solve, precondition(eps, solver=solver, amsgrad=amsgrad)]


def axes_in(options: Options) -> Axes | None:
    """Those that the user gave, either to the alias or to its `fan_in`."""
    return partition_and_axes(options["block_size"], options["partition"], options["axes"])[1]


def _decay_weights(weight_decay: Rate, mask: Mask) -> Stage:
    """`optax.add_decayed_weights`, with the same state, but needing no parameters when there is no decay."""
    checks.number_or_schedule("weight_decay", weight_decay)
    decay = optax.add_decayed_weights(weight_decay, mask)

    def init(params: optax.Params) -> optax.OptState:
        try:
            return decay.init(params)
        except ValueError as error:
            raise ValueError(f"`mask` must be a pytree prefix of the parameters, or give one. {error}") from None

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        if params is None and not callable(weight_decay):
            checks.zero_without_params("weight_decay", weight_decay)
            return updates, state
        return decay.update(updates, state, params)

    return optax.GradientTransformation(init, update)


def clip_toward_sgd(
    learning_rate: Rate, final_learning_rate: Scalar, gamma: Scalar, base_learning_rate: Scalar | None
) -> optax.GradientTransformationExtraArgs:
    """The clipping stage with AdaBound's bounds, as ratios to the learning rate."""
    if base_learning_rate is None:
        if not isinstance(learning_rate, numbers.Real):
            raise ValueError(
                "`base_learning_rate` is required when `learning_rate` is a schedule or an array, as it is under "
                "optax.inject_hyperparams. Pass the schedule's peak."
            )
        checks.positive("learning_rate", learning_rate)
        base_learning_rate = float(learning_rate)
    checks.positive("base_learning_rate", base_learning_rate)
    checks.positive("final_learning_rate", final_learning_rate)
    checks.positive("gamma", gamma)
    ratio = final_learning_rate / base_learning_rate

    def progress(count: jax.typing.ArrayLike) -> jax.Array:
        return gamma * (jnp.asarray(count, float) + 1)  # In floats, since the count may be at its maximum.

    return clip_spectrum(
        lambda count: ratio / (1 + 1 / progress(count)), lambda count: ratio * (1 + 1 / progress(count))
    )
