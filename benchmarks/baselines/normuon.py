"""What NorMuon (Li et al., 2025) adds to Muon: after the orthogonalization, each neuron gets an equal step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax


def scale_by_neuron(b2: Any, rms: float = 0.2, eps: float = 1e-10) -> optax.GradientTransformation:
    """For `[inputs, outputs]` kernels. Divides each column by its running size, and then scales the whole to `rms`."""

    def init(params: Any) -> Any:
        return jax.tree.map(lambda kernel: jnp.zeros_like(kernel[0]), params)

    def level(update: jax.Array, square: jax.Array) -> jax.Array:
        even = update / (jnp.sqrt(square) + eps)
        return rms * even / (jnp.sqrt(jnp.mean(even**2)) + eps)

    def update(updates: Any, squares: Any, params: Any = None) -> tuple[Any, Any]:
        squares = jax.tree.map(lambda old, x: b2 * old + (1 - b2) * jnp.mean(x**2, 0), squares, updates)
        return jax.tree.map(level, updates, squares), squares

    return optax.GradientTransformation(init, update)
