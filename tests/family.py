"""Every public optimizer, set up for the small trees of the tests."""

import dataclasses
import functools

import jax.numpy as jnp
import optax
import pytest

import adablock_optax as ab
from tests.helpers import normal


def _with_rate(scale):
    @functools.wraps(scale)
    def factory(learning_rate, **options):
        return optax.chain(scale(**options), optax.scale_by_learning_rate(learning_rate))

    return factory


@dataclasses.dataclass(frozen=True)
class VectorsToo(ab.Chooser):
    """Gives the bias blocks as well, so that the layer mask has two leaves to choose from."""

    def choose(self, path, shape):
        return ab.Blocks(4, 0) if len(shape) == 1 else ab.fan_in(4).choose(path, shape)


BLOCKS = {"partition": ab.fan_in(4)}
CLIP = BLOCKS | {"base_learning_rate": 0.1, "final_learning_rate": 0.01, "gamma": 0.01}
MASKED = {"partition": VectorsToo(), "num_layers": 1}
SKETCH = {"sketch_size": 4}
OPTIONS = {
    "adablock": BLOCKS,
    "adablockw": BLOCKS,
    "adablock_clip": CLIP,
    "adablock_muon": BLOCKS,
    "radablock": MASKED,
    "radablockw": MASKED,
    "radablock_clip": CLIP | MASKED,
    "block_rmsprop": BLOCKS,
    "block_adagrad": BLOCKS,
    "block_adafom": BLOCKS,
    "block_amsgrad": BLOCKS,
    "block_adabelief": BLOCKS,
    "scale_by_adablock": BLOCKS,
    "ada_fd": SKETCH,
    "ada_fd_dual_averaging": SKETCH,
    "scale_by_ada_fd": SKETCH,
    "rotated_adablock": BLOCKS,
    "rotated_adam": {},
}
ALIASES = [name for name in OPTIONS if "fd" not in name and not name.startswith("scale_by")]
"""The whole optimizers that share one set of arguments."""
# These have states of their own, and join every optimizer in the conformance matrix.
VARIANTS = {
    "adablockw in 8 bits": BLOCKS | {"nu_bits": 8},
    "adablock_muon with slow momentum": BLOCKS | {"exact_rms": True, "slow_decay": 0.9},
}
# Between them, these take every path through the solvers.
PATHS = [
    *((name, solver) for name in ("adablock", "radablock_clip", "block_amsgrad") for solver in ("native", "eigh")),
    *(("adablockw in 8 bits", solver) for solver in ("native", "eigh")),
    ("adablock", "portable"),
    ("ada_fd_dual_averaging", None),
    ("rotated_adam", None),
]

every_optimizer = pytest.mark.parametrize("name", OPTIONS | VARIANTS)
both_aliases = pytest.mark.parametrize("name", ["rotated_adam", "rotated_adablock"])
every_path = pytest.mark.parametrize(("name", "solver"), PATHS)


def make(name, solver=None, learning_rate=0.1, **options):
    factory = getattr(ab, name.split()[0])
    factory = _with_rate(factory) if name.startswith("scale_by") else factory
    return factory(learning_rate, **((OPTIONS | VARIANTS)[name] | ({"solver": solver} if solver else {}) | options))


def tree(seed=0, dtype=jnp.float32):
    return {
        "kernel": jnp.asarray(normal(8, 3, seed=seed), dtype),
        "bias": jnp.asarray(normal(3, seed=seed + 99), dtype),
    }


def take_steps(tx, params, seeds, state=None, like=tree):
    """Eager steps on the gradients `like(seed)`. Returns the parameters and the state."""
    state = tx.init(params) if state is None else state
    for seed in seeds:
        updates, state = tx.update(like(seed), state, params)
        params = optax.apply_updates(params, updates)
    return params, state
