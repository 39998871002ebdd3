"""Fine-tuning of all 82 million weights of DistilGPT2, which has six layers of width 768, on Python's source."""

import dataclasses
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.harness import data
from benchmarks.harness.training import Task

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, CONTEXT, BATCH, HELD_OUT = 6, 12, 64, 8, 128


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    """Flax layers that start from weights with the names that the transformers library gives them."""

    weights: Mapping[str, np.ndarray]

    def _start(self, name: str) -> Callable[..., jax.Array]:
        return lambda *_: jnp.asarray(self.weights[f"transformer.{name}"])

    def table(self, name: str) -> nn.Embed:
        """An embedding."""
        return nn.Embed(*self.weights[f"transformer.{name}.weight"].shape, embedding_init=self._start(f"{name}.weight"))

    def norm(self, name: str, x: jax.Array) -> jax.Array:
        """A layer norm of x."""
        return nn.LayerNorm(1e-5, scale_init=self._start(f"{name}.weight"), bias_init=self._start(f"{name}.bias"))(x)

    def dense(self, name: str, x: jax.Array) -> jax.Array:
        """A dense layer on x."""
        outputs = len(self.weights[f"transformer.{name}.bias"])
        return nn.Dense(outputs, kernel_init=self._start(f"{name}.weight"), bias_init=self._start(f"{name}.bias"))(x)


class Gpt2(nn.Module):
    """A decoder whose embedding is its head too."""

    layers: Pretrained

    @nn.compact
    def __call__(self, batch: data.Split, train: bool) -> dict[str, jax.Array]:
        """The cross-entropy of each next token, in nats."""
        norm, dense = self.layers.norm, self.layers.dense
        tokens, words = batch["text"][:, :-1], self.layers.table("wte")
        x = words(tokens) + self.layers.table("wpe")(jnp.arange(tokens.shape[1]))
        x = x.reshape(tokens.size, -1)  # One row a token.
        for layer in (f"h.{index}" for index in range(LAYERS)):
            projections = jnp.split(dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)), 3, axis=-1)
            query, key, value = (own.reshape(*tokens.shape, HEADS, -1) for own in projections)
            attended = jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape)
            x += dense(f"{layer}.attn.c_proj", attended)
            x += dense(f"{layer}.mlp.c_proj", nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))))
        logits = words.attend(norm("ln_f", x))
        return {"loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["text"][:, 1:].ravel()).mean()}


def task() -> Task:
    """In batches of 512 tokens. One small layer is probed, since the whole model would take longer than a run."""
    model = Gpt2(Pretrained(load_file(hf_hub_download(MODEL, "model.safetensors"))))
    tokens = Tokenizer.from_pretrained(MODEL).compile().encode(data.python_source().tobytes().decode()).ids
    windows = np.random.default_rng(0).permutation(data.windows(np.array(tokens, np.int32), CONTEXT))
    test, validation, train = ({"text": part} for part in np.split(windows, [HELD_OUT, 2 * HELD_OUT]))
    return Task(model, train, validation, test, BATCH, chunk=BATCH, probed={"kernel": np.zeros((16, 16), np.float32)})
