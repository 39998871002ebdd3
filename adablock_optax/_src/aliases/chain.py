"""The one function that builds every alias from its arguments."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.axes import warning
from adablock_optax._src.axes.roles import Axes, Role
from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.trees import PyTree
from adablock_optax._src.partitions.resolve import Partition, partition_and_axes
from adablock_optax._src.solvers.dispatch import SolverName
from adablock_optax._src.stages.clip import clip_spectrum
from adablock_optax._src.stages.moments import block_moments
from adablock_optax._src.stages.precondition import precondition

Stage: TypeAlias = optax.GradientTransformation
Mask: TypeAlias = PyTree | Callable[[optax.Params], PyTree] | None
"""A pytree prefix of booleans, or a function from the parameters to one."""
WeightDecay: TypeAlias = optax.ScalarOrSchedule | None
"""None is the default of an alias whose released states hold no decay. A default of 0 would add one to the chain, and
one more hyperparameter to the state of `optax.inject_hyperparams`."""


class Averages(NamedTuple):
    """How an alias averages its gradients, in the terms of `block_moments`."""

    b1: Scalar | None
    b2: Scalar | None
    nesterov: bool = False
    bias_correction: bool = True
    mu_dtype: jax.typing.DTypeLike | None = None
    belief: bool = False


class Blocking(NamedTuple):
    """Which weights form an alias's blocks, and how those are solved and stored."""

    axes: Axes | None
    partition: Partition
    solver: SolverName
    nu_bits: int | None

    @classmethod
    def of(
        cls,
        axes: Mapping[str, Role] | None,
        block_size: int | None,
        partition: Partition,
        solver: SolverName = "auto",
        nu_bits: int | None = None,
    ) -> "Blocking":
        """From the arguments as the user gave them."""
        partition, axes = partition_and_axes(block_size, partition, axes)
        return cls(axes, partition, solver, nu_bits)


def optimizer(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: WeightDecay,
    mask: Mask,
    averages: Averages,
    blocking: Blocking,
    eps: Scalar,
    *,
    before_solve: Sequence[Stage] = (),
    amsgrad: bool = False,
    after_solve: Sequence[Stage] = (),
    rotation: Callable[[Stage], Stage] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The chain of an alias. Its order is that of the state, and so is part of the format.

        rotation(moments, before_solve, solve, after_solve), weight decay, learning rate

    Its `init` gives one warning for all that its stages have guessed.
    """
    stages = [*block_step(averages, blocking, eps, before_solve, amsgrad), *after_solve]
    if rotation is not None:
        stages = [rotation(optax.chain(*stages))]
    if weight_decay is not None:
        stages.append(_decay_weights(weight_decay, mask))
    return warning.given_once(optax.chain(*stages, optax.scale_by_learning_rate(learning_rate)))


def block_step(
    averages: Averages, blocking: Blocking, eps: Scalar, before_solve: Sequence[Stage] = (), amsgrad: bool = False
) -> list[Stage]:
    """The stages from the moments to the solve."""
    _, partition, solver, nu_bits = blocking
    moments = block_moments(**averages._asdict(), partition=partition, nu_bits=nu_bits, solver=solver)
    return [moments, *before_solve, precondition(eps, solver=solver, amsgrad=amsgrad)]


def _decay_weights(weight_decay: optax.ScalarOrSchedule, mask: Mask) -> Stage:
    """`optax.add_decayed_weights`, with the same state, but needing no parameters when there is no decay."""
    if isinstance(weight_decay, int | float) and weight_decay == 0 and mask is None:
        return optax.identity()
    return optax.add_decayed_weights(weight_decay, mask)


def clip_toward_sgd(
    learning_rate: optax.ScalarOrSchedule, final_learning_rate: Scalar, gamma: Scalar, base_learning_rate: Scalar | None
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
