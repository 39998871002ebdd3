"""A character-level Transformer on the English side of Multi30k."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import data
from benchmarks.harness.training import Task
from benchmarks.tasks.attention import Layer, causal, embed

CONTEXT = 32


class LanguageModel(nn.Module):
    """A decoder-only Transformer. If `tied`, its embedding is its head too, as in GPT-2."""

    vocabulary: int
    width: int = 64
    layers: int = 2
    heads: int = 2
    tied: bool = False
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, batch: data.Split, train: bool) -> dict[str, jax.Array]:
        """The cross-entropy of each next token, in nats."""
        tokens, table = batch["text"][:, :-1], nn.Embed(self.vocabulary, self.width, dtype=self.dtype)
        x = embed(tokens, table, tokens.shape[1])
        for _ in range(self.layers):
            x = Layer(self.heads, dtype=self.dtype)(x, causal(tokens), train)
        x = nn.LayerNorm(dtype=self.dtype)(x)
        logits = table.attend(x) if self.tied else nn.Dense(self.vocabulary, name="head")(x)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), batch["text"][:, 1:])
        return {"loss": losses.mean()}


def task(folder: Path | None) -> Task:
    """With batches of 32 windows."""
    texts = [np.frombuffer("\n".join(lines).encode(), np.uint8) for lines in data.multi30k(folder, "en")]
    alphabet = np.unique(np.concatenate(texts))

    def windows(text: np.ndarray) -> data.Split:
        return {"text": data.windows(np.searchsorted(alphabet, text).astype(np.int32), CONTEXT)}

    return Task(LanguageModel(len(alphabet)), *map(windows, texts), 32)
