"""Linen, nnx and Equinox."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from tests import family
from tests.family import take_steps
from tests.helpers import normal, relative

pytestmark = pytest.mark.several_devices
X, Y = normal(16, 8), normal(16, 4, seed=1)
each_kind_of_state = pytest.mark.parametrize(
    "name", ["adablockw", "radablock_clip", "block_amsgrad", "ada_fd_dual_averaging", "rotated_adablock"]
)
boxed_or_not = pytest.mark.parametrize("boxed", [False, True], ids=["plain", "with_partitioning"])


def make(name):
    """The mask draws by a leaf's place, which differs between frameworks. So here only the kernel has blocks."""
    return family.make(name) if "fd" in name else family.make(name, **family.BLOCKS)


@pytest.fixture
def mesh():
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Auto,))):
        yield


def error(outputs):
    return jnp.mean((outputs - Y) ** 2)


def trained_on_plain_arrays(tx, params, steps=3):
    slope, state = jax.grad(lambda p: error(X @ p["kernel"] + p["bias"])), None
    for _ in range(steps):
        params, state = take_steps(tx, params, [0], state, like=lambda _, params=params: slope(params))
    return params


@each_kind_of_state
@boxed_or_not
@pytest.mark.matrix
def test_linen_train_state(name, boxed, mesh):
    init = nn.initializers.lecun_normal()
    model = nn.Dense(4, kernel_init=nn.with_partitioning(init, (None, "model")) if boxed else init)
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X)["params"], tx=make(name))
    expected = trained_on_plain_arrays(make(name), nn.unbox(state.params))
    step = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(lambda p: error(s.apply_fn({"params": p}, X)))(s.params)))
    if boxed:
        state = jax.jit(lambda s: s, out_shardings=nn.get_sharding(state, jax.sharding.get_mesh()))(state)
    state = step(step(step(state)))
    chex.assert_trees_all_close(*relative(nn.unbox(state.params), expected), rtol=0, atol=1e-3)
    if boxed:
        assert all(x.sharding.spec[:2] == P(None, "model")[:] for x in jax.tree.leaves(state.opt_state) if x.ndim == 3)


@each_kind_of_state
@boxed_or_not
@pytest.mark.matrix
def test_nnx_optimizer(name, boxed, mesh):
    init = nnx.initializers.lecun_normal()
    model = nnx.Linear(
        8, 4, kernel_init=nnx.with_partitioning(init, (None, "model")) if boxed else init, rngs=nnx.Rngs(0)
    )
    expected = trained_on_plain_arrays(make(name), {"kernel": model.kernel[...], "bias": model.bias[...]})
    optimizer = nnx.Optimizer(model, make(name), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: error(m(X)))(model)) and None)
    for _ in range(3):
        step(model, optimizer)
    chex.assert_trees_all_close(
        *relative({"kernel": model.kernel[...], "bias": model.bias[...]}, expected), rtol=0, atol=1e-3
    )
    report = ab.diagnostics(optimizer.opt_state, block_size=4)
    leaf = "kernel/rotated" if "rotated" in name else "kernel"
    assert report["kernel/escaped_share"] == 0 if "fd" in name else report[f"{leaf}/log_det_gap"] > 0
    if boxed:
        assert all(
            x.sharding.spec[:2] == P(None, "model")[:] for x in jax.tree.leaves(optimizer.opt_state) if x.ndim == 3
        )


def test_nnx_paths_and_a_switch_from_adam():
    model = nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0)))
    slope = nnx.grad(lambda m: error(m(X)))
    adam = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    adam.update(model, slope(model))
    partition = ab.by_path({"^layers/0/kernel$": ab.Blocks(8, 0)}, default=ab.Diagonal())
    ours = nnx.Optimizer(model, ab.adablock(0.1, partition=partition), wrt=nnx.Param)
    ours.opt_state = ab.from_adam(adam.opt_state, ours.opt_state)
    before = error(model(X))
    ours.update(model, slope(model))
    assert error(model(X)) < before
    assert ours.opt_state[0].count[...] == 2
    assert ours.opt_state[0].nu["layers"][0]["kernel"].shape == (8, 4, 5)


@each_kind_of_state
@pytest.mark.matrix
def test_equinox(name):
    model, tx = eqx.nn.MLP(8, 4, 4, depth=0, key=jax.random.key(0)), make(name)
    expected = trained_on_plain_arrays(tx, {"kernel": model.layers[0].weight.T, "bias": model.layers[0].bias})

    @eqx.filter_jit
    def step(model, state):
        gradients = eqx.filter_grad(lambda m: error(jax.vmap(m)(X)))(model)
        updates, state = tx.update(gradients, state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state

    model, _ = step(*step(*step(model, tx.init(eqx.filter(model, eqx.is_inexact_array)))))
    chex.assert_trees_all_close(
        *relative({"kernel": model.layers[0].weight.T, "bias": model.layers[0].bias}, expected), rtol=0, atol=1e-3
    )
