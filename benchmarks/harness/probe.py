"""A few numbers that tell whether an optimizer still computes what it did when a run was recorded."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

STEPS, STRETCHES = 48, 8
TOLERANCE = 0.01
"""Rounding moves the first steps, in which V is singular, by far more than a machine epsilon."""


def summary(tx: optax.GradientTransformation, params: Any, **extras: Any) -> jax.Array:
    """Random projections of the updates from fixed gradients, summed over each stretch of steps.

    As in training, the gradients have a lasting part, a part that moves all weights together, and noise. Their sizes
    differ between weights, with a few 10,000 times smaller than the rest, and fall tenfold over the steps.
    """
    flat, as_tree = ravel_pytree(params)
    lasting, together, spread = jax.random.normal(jax.random.key(0), (3, flat.size), flat.dtype)
    sizes = 0.01 * jnp.where(spread < -2, 1e-4, 2**spread)

    def step(carry: Any, index: jax.Array) -> tuple[Any, jax.Array]:
        params, state = carry
        noise, direction = jax.random.normal(jax.random.key(index + 1), (2, flat.size), flat.dtype)
        gradient = 0.1 ** (index / STEPS) * sizes * (0.3 * lasting + 2 * jnp.cos(index) * together + noise)
        updates, state = tx.update(as_tree(gradient), state, params, **extras)
        return (optax.apply_updates(params, updates), state), direction @ ravel_pytree(updates)[0]

    _, projections = jax.lax.scan(step, (params, tx.init(params)), jnp.arange(STEPS))
    return jnp.nan_to_num(projections.reshape(STRETCHES, -1).sum(1))


def agree(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two summaries come from the same updates. Their relative distance is about that of the updates."""
    return bool(np.linalg.norm(np.subtract(first, second)) <= TOLERANCE * np.linalg.norm(second))
