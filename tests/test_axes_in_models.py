"""`trace_axes` on real modules, and the optimizers that take its result."""

import chex
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from adablock_optax import Elementwise, Lookup, Matrix
from tests import reference
from tests.helpers import both_solvers, normal, relative, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY, TOKENS, IMAGES = jax.random.key(0), np.zeros((2, 6), np.int32), np.zeros((2, 8, 8, 4), np.float32)
DENSE, TORCH, CONV = Matrix(0, 1), Matrix(1, 0), Matrix((0, 1, 2), 3)


def grouped(role, count):
    return Matrix(role.inputs, role.outputs, groups=(*role.outputs, count))


def assert_roles(axes, expected):
    """The leaves that are not named are elementwise."""
    assert {name: role for name, role in axes.items() if role != Elementwise()} == expected


def linen_axes(model, x):
    params = jax.eval_shape(model.init, KEY, x)["params"]
    return params, ab.trace_axes(lambda params, x: model.apply({"params": params}, x, mutable=True)[0], params, x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm(name="norm")(x))
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        return x + nn.Dense(16, name="down")(nn.gelu(nn.Dense(32, kernel_init=boxed, name="up")(x))), None


class Transformer(nn.Module):
    stack_axis: int | None = None

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(20, 16, name="embed")
        if self.stack_axis is None:
            return nn.Dense(20, name="head")(Block(name="layers")(embed(tokens))[0])
        options = {"split_rngs": {"params": True}, "length": 3, "metadata_params": {nn.PARTITION_NAME: None}}
        layers = nn.scan(nn.remat(Block), variable_axes={"params": self.stack_axis}, **options)
        return embed.attend(layers(name="layers")(embed(tokens), None)[0])


BLOCK = {
    **{f"layers/attention/{name}/kernel": Matrix(0, (1, 2)) for name in ("query", "key", "value")},
    "layers/attention/out/kernel": Matrix((0, 1), 2),
    "layers/up/kernel": DENSE,
    "layers/down/kernel": DENSE,
}


def test_a_linen_transformer():
    _, axes = linen_axes(Transformer(), TOKENS)
    assert_roles(axes, BLOCK | {"embed/embedding": Lookup(), "head/kernel": Matrix(0, 1, head=True)})


@pytest.mark.parametrize("at", [0, 1])
def test_a_scanned_linen_transformer_with_a_tied_embedding(at):
    def stacked(role):
        return Matrix(*([axis + (axis >= at) for axis in side] for side in (role.inputs, role.outputs)), stack=at)

    _, axes = linen_axes(Transformer(at), TOKENS)
    known = {name: stacked(role) for name, role in BLOCK.items()} | {"embed/embedding": Lookup()}
    assert axes == {name: known.get(name, Elementwise(at)) for name in axes}


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(8, (4, 4), use_bias=False, name="stem")(x))
        x = nn.Conv(8, (3, 3), feature_group_count=8, name="depthwise")(nn.Conv(8, (3, 1), feature_group_count=2)(x))
        x = nn.ConvTranspose(6, (3, 3), transpose_kernel=True, name="flipped")(nn.ConvTranspose(8, (2, 2), (2, 2))(x))
        x = nn.Conv(8, (5,), name="temporal")(nn.GroupNorm(2)(x).mean(1))
        return nn.Dense(3)(nn.WeightNorm(nn.Dense(4, name="normed"))(x.mean(1)))


def test_linen_convolutions():
    _, axes = linen_axes(Convolutions(), IMAGES)
    expected = {"stem/kernel": CONV, "ConvTranspose_0/kernel": CONV}
    expected |= {"Conv_0/kernel": grouped(CONV, 2), "depthwise/kernel": grouped(CONV, 8)}
    others = {"flipped/kernel": Matrix((0, 1, 3), 2), "temporal/kernel": Matrix((0, 1), 2), "normed/kernel": DENSE}
    assert_roles(axes, expected | others | {"Dense_0/kernel": Matrix(0, 1, head=True)})
    chooser = ab.fan_in(8, axes=axes)  # A block spreads over the window where the channels do not fill it.
    assert chooser.choose(("depthwise", "kernel"), (3, 3, 1, 8)) == ab.Blocks(8, (0, 1, 2))
    assert chooser.choose(("stem", "kernel"), (4, 4, 4, 8)) == ab.Blocks(8, (1, 2))
    assert chooser.choose(("ConvTranspose_0", "kernel"), (2, 2, 8, 8)) == ab.Blocks(8, 2)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        for cell in (nn.OptimizedLSTMCell, nn.LSTMCell, nn.GRUCell):
            x = nn.RNN(cell(8))(x)
        return nn.Dense(3, name="head")(x)


def test_linen_recurrent_cells():
    _, axes = linen_axes(Recurrent(), IMAGES[0])
    kernels = {name: DENSE for name in axes if name.endswith("kernel")}
    assert len(kernels) == 8 + 8 + 6 + 1
    assert_roles(axes, kernels | {"head/kernel": Matrix(0, 1, head=True)})


class Expert(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="down")(nn.relu(nn.Dense(8, name="up")(x)))


class Mixture(nn.Module):
    @nn.compact
    def __call__(self, x):
        experts = nn.vmap(Expert, {"params": 0}, {"params": True}, in_axes=None, axis_size=3)(name="experts")
        gates = nn.softmax(nn.DenseGeneral(3, name="router")(x))
        return nn.DenseGeneral((2, 5), name="q_proj")(jnp.einsum("be,ebd->bd", gates, experts(x)))


def test_a_linen_mixture_of_experts():
    _, axes = linen_axes(Mixture(), IMAGES[0, 0])
    kernels = {f"experts/{name}/kernel": Matrix(1, 2, 0) for name in ("up", "down")}
    assert_roles(axes, kernels | {"router/kernel": DENSE, "q_proj/kernel": Matrix(0, (1, 2), head=True)})


@pytest.mark.parametrize("alias", [ab.adablockw, ab.adablock_muon])
@pytest.mark.parametrize(("model", "x"), [(Transformer(), TOKENS), (Convolutions(), IMAGES), (Recurrent(), IMAGES[0])])
def test_plain_flax_models_raise_no_doubt(alias, model, x):
    params = jax.eval_shape(model.init, KEY, x)["params"]
    jax.eval_shape(alias(0.1).init, params)  # A warning is an error in this file.
    assert ab.describe(params).notes == {}


def test_muon_warns_of_the_stacked_kernels_that_it_passes_over():
    params, axes = linen_axes(Transformer(0), TOKENS)
    jax.eval_shape(ab.adablockw(0.1).init, params)
    with pytest.warns(UserWarning, match="stacked kernels.*trace_axes") as caught:
        jax.eval_shape(ab.adablock_muon(0.1).init, params)
    assert len(caught) == 1
    assert {name for name in axes if f"'{name}'" in str(caught[0].message)} == set(BLOCK)
    jax.eval_shape(ab.adablock_muon(0.1, axes=axes).init, params)
    assert set(ab.describe(params, axes=axes, muon=True).orthogonalized) == set(BLOCK)
    assert "[1] to [2, 3]" in str(ab.describe(params, ab.fan_in(axes=axes), muon=True))
    assert "embed/embedding" in ab.describe(params, muon=True).orthogonalized


class Adapted(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(20, 8, rngs=rngs), nnx.RMSNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3))
        self.adapted = nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
        self.head = nnx.Einsum("btd,vd->btv", (20, 8), rngs=rngs)

    def __call__(self, tokens):
        x = self.attention(self.norm(self.embed(tokens)))
        x = nnx.scan(lambda x, layer: nnx.relu(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)
        return self.head(self.adapted(x)).mean()


@pytest.mark.parametrize("trained", [nnx.Param, nnx.LoRAParam])
@pytest.mark.parametrize("ours", [True, False], ids=["adablock_muon", "optax's muon"])
@pytest.mark.matrix
def test_nnx(trained, ours):
    model = Adapted(nnx.Rngs(0))
    graph, params, rest = nnx.split(model, trained, ...)
    axes = ab.trace_axes(lambda params, rest, tokens: nnx.merge(graph, params, rest)(tokens), params, rest, TOKENS)
    expected = {"adapted/lora/lora_a": DENSE, "adapted/lora/lora_b": DENSE}
    if trained is nnx.Param:
        expected |= {name.removeprefix("layers/"): role for name, role in BLOCK.items() if "attention" in name}
        expected |= {"stack/kernel": Matrix(1, 2, 0), "stack/bias": Elementwise(0), "adapted/kernel": DENSE}
        expected |= {"embed/embedding": Lookup(), "head/kernel": Matrix(1, 0, head=True)}
        assert ab.trace_axes(lambda model: model(TOKENS), model) == axes
    assert_roles(axes, expected)
    theirs = optax.contrib.muon(1e-3, muon_weight_dimension_numbers=ab.muon_dimension_numbers(axes))
    optimizer = nnx.Optimizer(model, ab.adablock_muon(1e-3, axes=axes) if ours else theirs, wrt=trained)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: m(TOKENS), argnums=nnx.DiffState(0, trained))(model)
        optimizer.update(model, gradients)
        return loss

    assert step(model, optimizer) > step(model, optimizer)


def equinox_model():
    return {
        "embed": eqx.nn.Embedding(20, 8, key=KEY),
        "attention": eqx.nn.MultiheadAttention(2, 8, key=KEY),
        "stack": eqx.filter_vmap(lambda key: eqx.nn.Linear(8, 8, key=key))(jax.random.split(KEY, 3)),
        "gru": eqx.nn.GRUCell(8, 8, key=KEY),
        "lstm": eqx.nn.LSTMCell(8, 8, key=KEY),
        "conv": eqx.nn.Conv2d(4, 8, 3, groups=2, key=KEY),
        "up": eqx.nn.ConvTranspose2d(8, 8, 2, stride=2, key=KEY),
        "mlp": eqx.nn.MLP(8, 3, 8, 1, key=KEY),
    }


def test_equinox():
    def forward(model, tokens, image):
        x = jax.vmap(model["embed"])(tokens)
        x = model["attention"](x, x, x)
        x, _ = jax.lax.scan(lambda x, layer: (jax.vmap(layer)(x), None), x, model["stack"])
        h, _ = jax.lax.scan(lambda h, row: (model["gru"](row, h), None), jnp.zeros(8), x)
        h, _ = model["lstm"](model["up"](model["conv"](image)).mean((1, 2)), (h, h))
        return model["mlp"](h)

    model = eqx.filter_eval_shape(equinox_model)  # It holds functions and flags too.
    axes = ab.trace_axes(
        lambda model, *x: jax.vmap(forward, (None, 0, 0))(model, *x), model, TOKENS, IMAGES.swapaxes(1, 3)
    )
    expected = {f"attention/{name}_proj/weight": TORCH for name in ("query", "key", "value", "output")}
    expected |= {f"{cell}/weight_{side}": TORCH for cell in ("gru", "lstm") for side in ("ih", "hh")}
    kernel = Matrix((2, 3, 1), 0)
    expected |= {"conv/weight": grouped(kernel, 2), "up/weight": kernel, "embed/weight": Lookup()}
    expected |= {"stack/weight": Matrix(2, 1, 0), "stack/bias": Elementwise(0)}
    assert_roles(axes, expected | {"mlp/layers/0/weight": TORCH, "mlp/layers/1/weight": Matrix(1, 0, head=True)})
    params = eqx.filter(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    tx = ab.adablock_muon(0.1, axes=axes)
    assert jax.eval_shape(lambda p: tx.update(p, tx.init(p))[0], params)["stack"].weight.shape == (3, 8, 8)


def test_haiku():
    @hk.transform
    def model(tokens, images):
        x = hk.LayerNorm(-1, True, True)(hk.Embed(20, 8)(tokens) + hk.Embed(20, 8, lookup_style="ONE_HOT")(tokens))
        x = hk.MultiHeadAttention(2, 4, w_init=jnp.zeros, name="attention")(x, x, x)
        x = hk.layer_stack(3, name="stack")(lambda x: hk.Linear(8)(x))(x)
        cell = hk.LSTM(8)
        x, _ = hk.dynamic_unroll(cell, x, cell.initial_state(2), time_major=False)
        y = hk.Conv2DTranspose(8, 3, name="up")(hk.DepthwiseConv2D(2, 3, name="depthwise")(hk.Conv2D(4, 3)(images)))
        return hk.Linear(3, name="head")(x.mean(1) + y.mean((1, 2)))

    axes = ab.trace_axes(model.apply, jax.eval_shape(model.init, KEY, TOKENS, IMAGES), None, TOKENS, IMAGES)
    expected = {f"attention/{name}/w": DENSE for name in ("query", "key", "value", "linear")}
    expected |= {"embed/embeddings": Lookup(), "embed_1/embeddings": Lookup(), "lstm/linear/w": DENSE}
    expected |= {"stack/linear/w": Matrix(1, 2, 0), "stack/linear/b": Elementwise(0)}
    expected |= {"conv2_d/w": CONV, "depthwise/w": grouped(CONV, 4), "up/w": Matrix((0, 1, 3), 2)}
    assert_roles(axes, expected | {"head/w": Matrix(0, 1, head=True)})


def stacked_loss(params, x):
    """The kernels are [outputs, layers, inputs], which no name would reveal."""
    layers = jnp.moveaxis(params["w"], 1, 0), params["g"]
    return jax.lax.scan(lambda x, p: (x @ p[0].T * p[1], None), x, layers)[0] @ params["head"]


def unstacked_loss(params, x):
    for w, g in zip(params["w"], params["g"], strict=True):
        x = x @ w * g
    return x @ params["head"]


GRADIENTS = {"w": normal(12, 6, 2, 6), "g": normal(12, 2, 6, seed=1), "head": normal(12, 6, 3, seed=2)}


def unstacked(tree):
    """From a stack of steps of the stacked model to the other's."""
    return tree | {"w": [tree["w"][:, :, i].swapaxes(1, 2) for i in (0, 1)], "g": [tree["g"][:, i] for i in (0, 1)]}


def traced(loss, gradients):
    return ab.trace_axes(loss, jax.tree.map(lambda x: x[0], gradients), normal(2, 6))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda axes: ab.adablockw(0.1, partition=ab.fan_in(4, axes=axes)),
        lambda axes: ab.adablock_muon(0.1, block_size=4, axes=axes),
        lambda axes: optax.contrib.muon(0.1, muon_weight_dimension_numbers=ab.muon_dimension_numbers(axes)),
    ],
    ids=["adablockw", "adablock_muon", "optax's muon"],
)
def test_a_stacked_models_updates_equal_the_unstacked_models(optimizer):
    found, _ = run(optimizer(traced(stacked_loss, GRADIENTS)), GRADIENTS)
    expected, _ = run(optimizer(traced(unstacked_loss, unstacked(GRADIENTS))), unstacked(GRADIENTS))
    chex.assert_trees_all_close(*relative(unstacked(found), expected), rtol=0, atol=2e-3)


@both_solvers
def test_traced_blocks_give_the_references_steps(solver):
    partition = ab.fan_in(4, axes=traced(stacked_loss, GRADIENTS))
    found, _ = run(ab.scale_by_adablock(partition=partition, solver=solver), GRADIENTS)
    for name, size, axis in [("w", 4, 2), ("g", 1, 0), ("head", 4, 0)]:
        blocks = reference.runs(GRADIENTS[name].shape[1:], size, axis)
        chex.assert_trees_all_close(
            *relative(found[name], reference.directions(GRADIENTS[name], blocks)), rtol=0, atol=5e-3
        )


def test_adablock_muon_takes_blocks_and_matrices_from_axes_given_once():
    axes = traced(stacked_loss, GRADIENTS)
    rules = {"w": ab.Blocks(4, 2), "g": ab.Diagonal(), "head": ab.Blocks(4, 0)}
    numbers = {"w": optax.contrib.MuonDimensionNumbers(2, 0), "g": None, "head": None}
    injected = optax.inject_hyperparams(ab.adablock_muon, static_args="block_size")
    expected, _ = run(injected(0.1, partition=rules, muon_weight_dimension_numbers=numbers), GRADIENTS)
    for tx in (injected(0.1, block_size=4, axes=axes), injected(0.1, partition=ab.fan_in(4, axes=axes))):
        chex.assert_trees_all_close(*relative(run(tx, GRADIENTS)[0], expected), rtol=0, atol=1e-5)


def test_a_state_outlives_an_added_layer_but_not_an_amended_axis():
    axes, params = ab.Axes({"a": DENSE}), {"a": jnp.ones((4, 4))}
    moments, *rest = ab.adablock(0.1, partition=ab.fan_in(4, axes=axes)).init(params)
    with pytest.raises(ValueError, match="another partition"):
        ab.adablock(0.1, partition=ab.fan_in(4, axes=axes | {"a": TORCH})).update(params, (moments, *rest))
    tx, grown = ab.adablock(0.1, partition=ab.fan_in(4, axes=axes | {"b": TORCH})), params | {"b": params["a"]}
    kept = tx.init(grown)[0]._replace(fingerprint=moments.fingerprint)
    np.testing.assert_allclose(tx.update(grown, (kept, *rest))[0]["b"], -0.05, 1e-2)


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.several_devices)])
@pytest.mark.matrix
def test_diagnostics_by_layer_are_the_unstacked_models(sharded):
    def report(loss, gradients, by_layer):
        partition = ab.fan_in(4, axes=traced(loss, gradients))
        _, state = run(ab.adablock(0.1, partition=partition), gradients)
        if sharded and by_layer:
            layers = jax.NamedSharding(jax.make_mesh((2,), ("layers",), (AxisType.Explicit,)), P(None, "layers"))
            state = jax.tree.map(lambda x: jax.device_put(x, layers) if x.shape[:2] == (6, 2) else x, state)
        return ab.diagnostics(state, partition=partition, by_layer=by_layer)

    found, expected = report(stacked_loss, GRADIENTS, True), report(unstacked_loss, unstacked(GRADIENTS), False)
    assert {key: float(found[key]) for key in expected} == pytest.approx(jax.tree.map(float, expected), 1e-3, 1e-3)
    assert float(found["w/log_det"]) == pytest.approx(float(found["w/0/log_det"] + found["w/1/log_det"]), 1e-4)
