"""RAdaBlock: the block update on a few random leaves a step."""

from typing import Any

import jax
import optax

from adablock_optax.aliases.parts import adam_moments, clip_toward_sgd, decay_weights
from adablock_optax.checks import Scalar
from adablock_optax.partitions.resolve import Partition
from adablock_optax.solvers.dispatch import SolverName
from adablock_optax.stages.mask import random_layer_mask
from adablock_optax.stages.precondition import precondition


def radablock(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    num_layers: int = 2,
    seed: int = 0,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`adablock` on `num_layers` random leaves a step, and Adam on the others. See `random_layer_mask`."""
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        random_layer_mask(num_layers, seed),
        precondition(eps, solver=solver),
        optax.scale_by_learning_rate(learning_rate),
    )


def radablockw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    num_layers: int = 2,
    seed: int = 0,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`radablock` with the decoupled weight decay of `adablockw`."""
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        random_layer_mask(num_layers, seed),
        precondition(eps, solver=solver),
        decay_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def radablock_clip(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    num_layers: int = 2,
    seed: int = 0,
    final_learning_rate: Scalar = 0.1,
    gamma: Scalar = 1e-3,
    base_learning_rate: Scalar | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    block_size: int | None = None,
    partition: Partition = None,
    solver: SolverName = "auto",
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nu_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`radablock` with the spectrum clipping of `adablock_clip`, which applies to every leaf."""
    return optax.chain(
        adam_moments(b1, b2, block_size, partition, nesterov, bias_correction, mu_dtype, nu_bits, solver),
        random_layer_mask(num_layers, seed),
        clip_toward_sgd(learning_rate, final_learning_rate, gamma, base_learning_rate),
        precondition(eps, solver=solver),
        decay_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
