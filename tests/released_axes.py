"""Checkpoints of layers that later versions read better, with the axes that a release traced and its next steps.

`python tests/released_axes.py FILE`, with commit 59060af on the path, wrote `fixtures/v2/axes.msgpack`. It is never
written again.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import adablock_optax as ab

LAYERS = {"depthwise": (4, 1, 6), "grouped": (2, 3, 6), "qkv": (3, 6, 6), "scale": (6,), "head": (6, 2)}
QUERIES = {"latents": (3, 6), "q": (6, 6), "k": (6, 6), "head": (6, 2)}
COMPLEX = {"kernel": (5, 5), "weight": (5, 5)}


def layers(p, x):
    for name, groups in (("depthwise", 6), ("grouped", 2)):
        x = jax.lax.conv_general_dilated(x, p[name], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), groups)
    q, k, v = jnp.einsum("btd,sde->sbte", x * jax.nn.softplus(p["scale"]), p["qkv"])
    return jax.nn.softmax(q @ k.mT) @ v @ p["head"]


def queries(p, x):
    return jax.nn.softmax((p["latents"] @ p["q"]) @ (x[0] @ p["k"]).T) @ x[0] @ p["head"]


def ones(shapes, dtype=jnp.float32):
    return {name: jnp.ones(shape, dtype) for name, shape in shapes.items()}


def traced(model, shapes):
    return ab.trace_axes(model, ones(shapes), jnp.ones((2, 5, 6)))


def take_steps(tx, state, gradients):
    """Returns the last state and the stacked updates."""
    return jax.lax.scan(lambda state, gradient: tx.update(gradient, state)[::-1], state, gradients)


def record(tx, params):
    rng = np.random.default_rng(0)

    def draw(steps, x):
        return np.asarray(rng.normal(size=(steps, *x.shape, 2)) @ [1, 1j if jnp.iscomplexobj(x) else 0], x.dtype)

    before, after = ({name: draw(steps, x) for name, x in params.items()} for steps in (40, 3))
    state, _ = take_steps(tx, tx.init(params), before)
    return {"state": state, "gradients": after, "updates": take_steps(tx, state, after)[1]}


if __name__ == "__main__":
    saved = {"complex": record(optax.contrib.split_real_and_imaginary(ab.adablock(0.01)), ones(COMPLEX, jnp.complex64))}
    for model, shapes in ((layers, LAYERS), (queries, QUERIES)):
        axes = traced(model, shapes)
        saved[model.__name__] = {
            "axes": axes.to_json(),
            "adablock": record(ab.adablock(0.01, partition=ab.fan_in(axes=axes)), ones(shapes)),
            "adablock_muon": record(ab.adablock_muon(0.01, axes=axes), ones(shapes)),
        }
    Path(sys.argv[1]).write_bytes(serialization.to_bytes(saved))
