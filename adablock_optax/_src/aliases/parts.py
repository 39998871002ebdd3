"""Links that several aliases' chains share."""

import numbers
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.trees import PyTree
from adablock_optax._src.partitions.resolve import Partition
from adablock_optax._src.solvers.dispatch import SolverName
from adablock_optax._src.stages.clip import clip_spectrum
from adablock_optax._src.stages.moments import block_moments

Mask: TypeAlias = PyTree | Callable[[optax.Params], PyTree] | None
"""A pytree prefix of booleans, or a function from the parameters to one."""


def adam_moments(
    b1: Scalar,
    b2: Scalar,
    block_size: int | None,
    partition: Partition,
    nesterov: bool,
    bias_correction: bool,
    mu_dtype: jax.typing.DTypeLike | None,
    nu_bits: int | None,
    solver: SolverName,
    belief: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`block_moments` from the arguments that every Adam-like alias takes, in their order."""
    return block_moments(
        b1,
        b2,
        block_size=block_size,
        partition=partition,
        nesterov=nesterov,
        bias_correction=bias_correction,
        belief=belief,
        mu_dtype=mu_dtype,
        nu_bits=nu_bits,
        solver=solver,
    )


def decay_weights(weight_decay: optax.ScalarOrSchedule, mask: Mask) -> optax.GradientTransformation:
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
