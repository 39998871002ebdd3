"""Checkpoints of a whole model, as a release wrote them, and the steps that it took next.

`python tests/released.py FOLDER [NAME ...]`, with a release on the path, writes them. They are never written again:
`fixtures/v1/model` is from commit bf25bad. Every optimizer keeps its default arguments, which are part of the format.
`fixtures/v2/model` has V in codes, a slow momentum and the rotations, after the same gradients.

`python tests/released.py FILE.pickle [NAME ...]` pickles the same states and steps, with some axes if the release has
those. `fixtures/v1/model.pickle` is from commit bf25bad, and `fixtures/v2/model.pickle` from commit 59060af.
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

import adablock_optax as ab

FIXTURES = Path(__file__).parent / "fixtures"
STEPS_BEFORE, STEPS_AFTER = 40, 3
LEAVES = {
    "conv": {"kernel": jnp.ones((2, 2, 5, 2))},
    "dense": {"kernel": jnp.ones((19, 2)), "bias": jnp.ones(2)},  # Blocks of 16, and a short last one.
    "embed": {"embedding": jnp.ones((5, 3))},
    "half": {"kernel": jnp.ones((4, 3), jnp.bfloat16)},
    "linear": {"weight": jnp.ones((2, 7))},
    "query": {"kernel": jnp.ones((6, 2, 2))},
    "temperature": jnp.ones(()),
}


def axes():
    roles = ab.Matrix((0, 1), 2, stack=3, head=True), ab.Lookup(), ab.Elementwise(0), ab.Unclear("it is unused")
    return ab.Axes(dict(zip("abcd", roles, strict=True)))


def optimizer(name, **options):
    """`adablockw-8` is `adablockw` with `nu_bits=8`, and `adablock_muon-slow` has `slow_decay` and `exact_rms`."""
    if name == "adablock_muon-slow":
        return ab.adablock_muon(0.01, exact_rms=True, slow_decay=0.985)
    name, _, bits = name.partition("-")
    options |= {"nu_bits": int(bits)} if bits else {}
    return getattr(ab, name)(*([] if name.startswith("scale_by") else [0.01]), **options)


@jax.jit(static_argnums=0)
def take_steps(tx, state, gradients):
    """Returns the last state and the stacked updates."""
    return jax.lax.scan(lambda state, gradient: tx.update(gradient, state, LEAVES)[::-1], state, gradients)


def load(path):
    return serialization.msgpack_restore(path.read_bytes())


def save(path, names):
    rng, saved = np.random.default_rng(0), {}
    before, after = (
        jax.tree.map(lambda x, steps=steps: rng.normal(size=(steps, *x.shape)).astype(x.dtype), LEAVES)
        for steps in (STEPS_BEFORE, STEPS_AFTER)
    )
    for name in names:
        tx = optimizer(name)
        state, _ = take_steps(tx, tx.init(LEAVES), before)
        saved[name] = jax.device_get({"state": state, "updates": take_steps(tx, state, after)[1]})
    if path.suffix == ".pickle":
        with path.open("xb") as file:
            pickle.dump(saved | ({"axes": axes()} if hasattr(ab, "Axes") else {}), file)
        return
    path.mkdir(parents=True)
    for name, content in (saved | {"gradients": {"before": before, "after": after}}).items():
        (path / f"{name}.msgpack").write_bytes(serialization.to_bytes(content))


if __name__ == "__main__":
    from tests.family import OPTIONS

    save(Path(sys.argv[1]), sys.argv[2:] or OPTIONS)
