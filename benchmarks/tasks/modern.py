"""A Transformer as language models are built today: RMSNorm, rotary positions, normalized queries and keys."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy

from benchmarks.harness import data
from benchmarks.harness.training import Task

ROTARY_BASE = 10_000


def rms_norm(x: jax.Array) -> jax.Array:
    """Scales the last axis to a root mean square of 1. It has no gain to learn."""
    square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(square + 1e-6).astype(x.dtype)


def rotate(x: jax.Array) -> jax.Array:
    """Turns each pair of features of `[batch, heads, positions, features]` by an angle that grows with the position."""
    positions, pairs = x.shape[-2], x.shape[-1] // 2
    angles = np.outer(np.arange(positions), ROTARY_BASE ** (-np.arange(pairs) / pairs))
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    first, second = x[..., :pairs], x[..., pairs:]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


class Layer(nn.Module):
    """Causal attention, and then a feed-forward network with a squared ReLU. There are no biases."""

    head_size: int
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `[batch, positions, width]` to the same shape."""
        batch, positions, width = x.shape

        def dense(name: str, y: jax.Array, features: int = width) -> jax.Array:
            return nn.Dense(features, use_bias=False, dtype=self.dtype, name=name)(y)

        def in_heads(y: jax.Array) -> jax.Array:
            return y.reshape(batch, positions, -1, self.head_size).swapaxes(1, 2)

        x = x.reshape(-1, width)  # One row a token.
        normed = rms_norm(x)
        query, key, value = (in_heads(dense(name, normed)) for name in ("query", "key", "value"))
        scores = rotate(rms_norm(query)) @ rotate(rms_norm(key)).mT / self.head_size**0.5
        weights = nn.softmax(jnp.where(jnp.tri(positions, dtype=bool), scores.astype(jnp.float32), -1e9))
        x = x + dense("out", (weights.astype(self.dtype) @ value).swapaxes(1, 2).reshape(x.shape))
        x = x + dense("down", jnp.square(nn.relu(dense("up", rms_norm(x), 4 * width))))
        return x.reshape(batch, positions, width)


class Transformer(nn.Module):
    """A decoder. Its parameters are the `embedding`, the `head`, and the layers' hidden matrices."""

    vocabulary: int
    width: int
    layers: int = 2
    head_size: int = 32
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, batch: data.Split, train: bool) -> dict[str, jax.Array]:
        """The cross-entropy of each next token, in nats."""
        text, normal = batch["text"].astype(jnp.int32), nn.initializers.normal(1.0)
        x = nn.Embed(self.vocabulary, self.width, self.dtype, embedding_init=normal, name="embedding")(text[:, :-1])
        for _ in range(self.layers):
            x = Layer(self.head_size, self.dtype)(x)
        head = nn.Dense(self.vocabulary, False, self.dtype, kernel_init=nn.initializers.zeros, name="head")
        logits = head(rms_norm(x).reshape(-1, self.width)).astype(jnp.float32)
        return {"loss": optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:].ravel()).mean()}


def on_source_code(width: int, batch_size: int = 32, layers: int = 2) -> Task:
    """A model that predicts Python's standard library a byte at a time, in windows of 32 bytes."""
    windows = np.random.default_rng(0).permutation(data.windows(data.python_source(), 32))
    test, validation, train = ({"text": part} for part in np.split(windows, [1000, 2000]))
    return Task(Transformer(128, width, layers), train, validation, test, batch_size)


def six_layers(small: bool = False) -> Task:
    """Width 384 in bfloat16, in batches of 64 windows of 256 bytes. Three packages' source adds enough text."""
    text, context = (data.python_source()[:20_000], 8) if small else (data.python_source([jax, np, scipy]), 256)
    windows = np.random.default_rng(0).permutation(data.windows(text, context))
    test, validation, train = ({"text": part} for part in np.split(windows, [512, 1024]))
    model = Transformer(128, *((16, 1, 8) if small else (384, 6, 64)), dtype=jnp.bfloat16)
    return Task(model, train, validation, test, 64, chunk=32)
