"""LoRA fine-tuning of all-MiniLM-L6-v2, an English sentence encoder, so that it also reads German.

The embedding of a German sentence is to match the frozen model's embedding of its English translation, as in Reimers
and Gurevych (2020). The adapters are on the queries and values of the top three layers, so the three below run once.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.harness import data
from benchmarks.harness.data import Split
from benchmarks.harness.training import Task

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HEADS, RANK, TOKENS, BATCH = 12, 8, 20, 16
FROZEN, ADAPTED = range(3), range(3, 6)
SENTENCES = (2400, 256, 256)

Addition = Callable[[str, jax.Array], jax.Array | float]
"""From a dense layer's name and its input to what is added to its output."""


@dataclasses.dataclass(frozen=True, eq=False)
class Bert:
    """A BERT encoder, from weights with the names that the transformers library gives them."""

    weights: Mapping[str, np.ndarray]

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        standard = jax.nn.standardize(x, epsilon=1e-12)
        return standard * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]

    def embed(self, tokens: jax.Array) -> jax.Array:
        """From `[batch, tokens]` to `[batch, tokens, width]`."""
        word, position, kind = (
            jnp.asarray(self.weights[f"embeddings.{table}_embeddings.weight"])
            for table in ("word", "position", "token_type")
        )
        return self._norm("embeddings", word[tokens] + position[: tokens.shape[1]] + kind[0])

    def layers(self, indices: range, x: jax.Array, mask: jax.Array, adapter: Addition = lambda *_: 0.0) -> jax.Array:
        """Runs some of the layers. `mask` is False at padding."""
        shape, x = x.shape, x.reshape(-1, x.shape[-1])

        def dense(name: str, y: jax.Array) -> jax.Array:
            return y @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"] + adapter(name, y)

        for layer in (f"encoder.layer.{index}" for index in indices):
            query, key, value = (
                dense(f"{layer}.attention.self.{part}", x).reshape(*shape[:2], HEADS, -1)
                for part in ("query", "key", "value")
            )
            attended = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None, None]).reshape(x.shape)
            x = self._norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", attended))
            hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
            x = self._norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
        return x.reshape(shape)


def pooled(x: jax.Array, mask: jax.Array) -> jax.Array:
    """A sentence's embedding: the mean over its tokens."""
    return x.mean(1, where=mask[..., None])


class Adapter(nn.Module):
    """A matrix of low rank, which starts at zero."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """From `[tokens, width]` to the same shape."""
        narrow = nn.Dense(RANK, use_bias=False, name="narrow")(x)
        return nn.Dense(x.shape[-1], use_bias=False, kernel_init=nn.initializers.zeros, name="widen")(narrow)


class Adapted(nn.Module):
    """The top layers with their adapters, which are the only parameters."""

    bert: Bert

    @nn.compact
    def __call__(self, batch: Split, train: bool) -> dict[str, jax.Array]:
        """The cosine distance to the English sentence's embedding."""

        def adapter(name: str, x: jax.Array) -> jax.Array | float:
            if not name.endswith(("query", "value")):
                return 0.0
            return Adapter(name=name.replace(".", "_"))(x)

        top = self.bert.layers(ADAPTED, batch["hidden"], batch["mask"], adapter)
        return {"loss": optax.cosine_distance(pooled(top, batch["mask"]), batch["target"]).mean()}


def task(folder: Path | None) -> Task:
    """On the first pairs of Multi30k's training set that take at most 20 tokens in both languages."""
    bert = Bert(load_file(hf_hub_download(MODEL, "model.safetensors")))
    tokenizer = Tokenizer.from_pretrained(MODEL).compile()
    german, english = (tokenizer.encode_batch(data.multi30k(folder, side)[0], padding=None) for side in ("de", "en"))
    pairs = zip(german, english, strict=True)
    short = [pair for pair in pairs if max(map(len, pair)) <= TOKENS][: sum(SENTENCES)]
    tokens = np.array([[np.pad(side.ids, (0, TOKENS - len(side))) for side in pair] for pair in short])

    @functools.partial(jax.jit, static_argnums=1)
    def encode(tokens: jax.Array, layers: int) -> jax.Array:
        return bert.layers(range(layers), bert.embed(tokens), tokens > 0)

    def through(layers: int, tokens: np.ndarray) -> np.ndarray:
        return np.concatenate([encode(batch, layers) for batch in np.split(tokens, len(tokens) // BATCH)])

    def split(tokens: np.ndarray) -> Split:
        german, english = tokens[:, 0], tokens[:, 1]
        target = pooled(through(ADAPTED.stop, english), english > 0)
        return {"hidden": through(FROZEN.stop, german), "mask": german > 0, "target": np.asarray(target)}

    return Task(Adapted(bert), *map(split, np.split(tokens, np.cumsum(SENTENCES[:-1]))), BATCH, chunk=64)
