"""Learning rates over a run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Shape = Callable[[jax.Array, jax.Array], jax.Array]
"""From the step and the run's length to a share of the peak rate."""


class Schedule(NamedTuple):
    """An Optax schedule that can be asked for its peak."""

    peak: Any
    shape: Shape
    steps: Any

    def __call__(self, step: jax.Array) -> jax.Array:
        """The rate at this step."""
        return self.peak * self.shape(step, self.steps)


def warmup_cosine(step: jax.Array, steps: jax.Array, rise: float = 0.05) -> jax.Array:
    """A linear rise over this share of the run, and then a cosine to 0."""
    done = (step + 1) / (steps + 1)
    return jnp.where(done < rise, done / rise, (1 + jnp.cos(jnp.pi * (done - rise) / (1 - rise))) / 2)


def warmup_flat_linear(step: jax.Array, steps: jax.Array) -> jax.Array:
    """A linear rise over the first 5% of the run, and a linear fall to 0 over the last 70%."""
    done = (step + 1) / (steps + 1)
    return jnp.minimum(jnp.minimum(done / 0.05, 1), (1 - done) / 0.7)
