"""Links that several aliases' chains share."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adablock_optax import checks
from adablock_optax.checks import Scalar
from adablock_optax.partitions.resolve import Partition
from adablock_optax.solvers.dispatch import SolverName
from adablock_optax.stages.clip import clip_spectrum
from adablock_optax.stages.moments import block_moments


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


def decay_weights(weight_decay: optax.ScalarOrSchedule, mask: Any) -> optax.GradientTransformation:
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

    def progress(count: Any) -> jax.Array:
        return gamma * (jnp.asarray(count, float) + 1)  # In floats, since the count may be at its maximum.

    return clip_spectrum(
        lambda count: ratio / (1 + 1 / progress(count)), lambda count: ratio * (1 + 1 / progress(count))
    )
