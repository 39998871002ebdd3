"""Two-dimensional Gaussian splats, fitted to a photograph. Each splat is one row of parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_sample_image

from benchmarks.harness.data import Split
from benchmarks.harness.training import Task

SPLATS = 300
COLUMNS = 8
"""A row holds a centre (2), the logarithms of two radii, an angle, and a colour (3)."""
ASPECT = 1.5


def _scattered(key: jax.Array) -> jax.Array:
    """Round splats with no colour yet, at random places and angles."""
    x, y, angle = jax.random.uniform(key, (3, SPLATS, 1))
    radii = jnp.full((SPLATS, 2), np.log(0.05))
    return jnp.hstack([ASPECT * x, y, radii, jnp.pi * angle, jnp.zeros((SPLATS, 3))])


class Splats(nn.Module):
    """A pixel is grey plus the sum of the splats' colours, each weighted by its Gaussian there."""

    @nn.compact
    def __call__(self, batch: Split, train: bool) -> dict[str, jax.Array]:
        """In training, the mean squared error. Otherwise, minus the peak signal-to-noise ratio in decibels."""
        rows = self.param("splats", _scattered)
        centre, log_radius, angle, colour = rows[:, :2], rows[:, 2:4], rows[:, 4], rows[:, 5:]
        # Each of a splat's two axes is an affine function of the pixel: [splats, 3] times [3, pixels].
        place = jnp.vstack([batch["place"].T, jnp.ones(len(batch["place"]))])
        cos, sin, squared_distance = jnp.cos(angle), jnp.sin(angle), 0
        for axis, unit in enumerate([jnp.stack([cos, sin], 1), jnp.stack([-sin, cos], 1)]):
            affine = jnp.column_stack([unit, -(unit * centre).sum(1)]) / jnp.exp(log_radius[:, axis, None])
            squared_distance += (affine @ place) ** 2
        error = jnp.mean((0.5 + jnp.exp(-squared_distance / 2).T @ colour - batch["colour"]) ** 2)
        return {"loss": error if train else 10 * jnp.log10(error)}


def task(shrink: int = 8, batch_size: int | None = None) -> Task:
    """The aim is to fit every pixel of scikit-learn's photograph of a pagoda, which is 640 × 424 before it shrinks.

    Without a `batch_size`, each step sees the whole image.
    """
    photograph = load_sample_image("china.jpg")[:424] / 255
    height, width = photograph.shape[0] // shrink, photograph.shape[1] // shrink
    colours = photograph.reshape(height, shrink, width, shrink, 3).mean((1, 3)).reshape(-1, 3)
    places = (np.indices((height, width)).reshape(2, -1)[::-1].T + 0.5) / height
    pixels = {"place": places.astype(np.float32), "colour": colours.astype(np.float32)}
    return Task(Splats(), pixels, pixels, pixels, batch_size or len(colours), chunk=len(colours))
