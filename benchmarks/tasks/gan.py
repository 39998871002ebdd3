"""A small generative adversarial network on MNIST, scored in the features of a fixed classifier."""

from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import data
from benchmarks.harness.schedules import Schedule, warmup_cosine
from benchmarks.harness.training import Setting, Task, Trainer
from benchmarks.tasks.lenet import LeNet

CODE = 32


def frechet_distance(first: jax.Array, second: jax.Array) -> jax.Array:
    """The squared Fréchet distance between Gaussians fitted to two samples, each `[examples, features]`."""
    own, other = jnp.cov(first.T), jnp.cov(second.T)
    values, vectors = jnp.linalg.eigh(own)
    root = vectors * jnp.sqrt(values.clip(0))
    shared = jnp.sqrt(jnp.linalg.eigvalsh(root.T @ other @ root).clip(0)).sum()
    return jnp.sum((first.mean(0) - second.mean(0)) ** 2) + jnp.trace(own) + jnp.trace(other) - 2 * shared


class GAN(nn.Module):
    """Each player has one hidden layer. Both take their step at once, from the same batch."""

    hidden: int
    features: Callable[[jax.Array], jax.Array]

    @nn.compact
    def __call__(self, batch: data.Split, train: bool) -> dict[str, jax.Array]:
        """In training, a sum whose gradient is each player's own. Otherwise, the Fréchet distance to the batch."""
        real = batch["image"].reshape(-1, 784)
        code = jax.random.normal(self.make_rng("noise"), (len(real), CODE))
        fake = nn.sigmoid(nn.Dense(784)(nn.relu(nn.Dense(self.hidden)(code))))
        critic = nn.Sequential(
            [nn.Dense(self.hidden, parent=None), nn.leaky_relu, nn.Dense(1, parent=None)], parent=None
        )
        params = self.param("critic", lambda key: critic.init(key, real)["params"])
        if not train:
            return {"loss": frechet_distance(*(self.features(x.reshape(-1, 28, 28, 1)) for x in (real, fake)))}

        def surprise(params: optax.Params, images: jax.Array, is_real: bool) -> jax.Array:
            logits = critic.apply({"params": params}, 2 * images - 1)
            return nn.softplus(-logits if is_real else logits).mean()

        critics_loss = surprise(params, real, True) + surprise(params, jax.lax.stop_gradient(fake), False)
        return {"loss": critics_loss + surprise(jax.lax.stop_gradient(params), fake, True)}


def _classifier_features(splits: tuple[data.Split, ...]) -> Callable[[jax.Array], jax.Array]:
    """The hidden dense layer of a small LeNet, after one epoch of Adam from a fixed seed."""
    model = LeNet(widths=(8, 16, 64))
    task = Task(model, *splits, 128)
    trainer = Trainer(task, lambda setting: optax.adam(Schedule(0.01, warmup_cosine, setting.steps)))
    variables, _ = trainer.train(Setting({}, task.epoch))
    variables = jax.tree.map(np.asarray, variables)

    def features(images: jax.Array) -> jax.Array:
        _, seen = model.apply(variables, images, method="logits", capture_intermediates=True)
        (hidden,) = (x for x in jax.tree.leaves(seen) if x.shape == (len(images), model.widths[2]))
        return nn.relu(hidden)

    return features


def task(folder: Path | None, small: bool) -> Task:
    """The hidden layers have 512 units, or 128 in the small model. A score compares 5,000 images with as many."""
    splits = data.mnist(folder)
    return Task(GAN(128 if small else 512, _classifier_features(splits)), *splits, 128, chunk=5000)
