"""Grouped convolutions, fused kernels, learned queries, positive scales and complex leaves, in three frameworks."""

import chex
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType

import adablock_optax as ab
from adablock_optax import Elementwise, Matrix
from tests import reference, released
from tests.helpers import ROOT, normal, relative, run, step_errors
from tests.released_axes import COMPLEX, LAYERS, QUERIES, layers, ones, queries, take_steps, traced

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY, X = jax.random.key(0), np.ones((6, 8), np.float32)
split_complex = optax.contrib.split_real_and_imaginary


def self_attention(q, k, v):
    return jax.nn.softmax(q @ k.T) @ v


def fourier(x, spectral):
    """`spectral` is [inputs, outputs, modes]."""
    return jnp.fft.irfft(jnp.einsum("mi,iom->mo", jnp.fft.rfft(x, axis=0)[:3], spectral), len(x), axis=0)


class FlaxModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (4,), feature_group_count=8, name="depthwise")(x)
        x = nn.Conv(8, (3,), feature_group_count=2, name="grouped")(x)
        x *= nn.softplus(self.param("scale", nn.initializers.ones, (8,)))
        x = self_attention(*jnp.unstack(nn.DenseGeneral((3, 8), name="fused")(x), axis=1))
        x = fourier(x, self.param("spectral", nn.initializers.ones, (8, 8, 3), jnp.complex64))
        latents = self.param("latents", nn.initializers.ones, (4, 8))
        return nn.Dense(2)(nn.MultiHeadDotProductAttention(2, name="cross")(nn.LayerNorm()(latents), x))


def test_flax():
    axes = ab.trace_axes(FlaxModel().apply, jax.eval_shape(FlaxModel().init, KEY, X), X)
    expected = {
        "depthwise/kernel": Matrix((0, 1), 2, groups=(2, 8)),
        "grouped/kernel": Matrix((0, 1), 2, groups=(2, 2)),
        "scale": Elementwise(),
        "fused/kernel": Matrix(0, 2, stack=1),
        "spectral": Matrix(0, 1, stack=2),
        **{f"cross/{name}/kernel": Matrix(0, (1, 2)) for name in ("query", "key", "value")},
    }
    assert {name: axes[f"params/{name}"] for name in expected} == expected


def test_equinox():
    def model():
        return {
            "depthwise": eqx.nn.Conv1d(8, 8, 4, padding="SAME", groups=8, key=KEY),
            "grouped": eqx.nn.ConvTranspose1d(8, 8, 3, padding=1, groups=2, key=KEY),
            "scale": jnp.ones(8),
            "fused": eqx.filter_vmap(lambda key: eqx.nn.Linear(8, 8, key=key))(jax.random.split(KEY, 3)),
            "spectral": eqx.nn.Linear(8, 8, dtype=jnp.complex64, key=KEY),
            "latents": jnp.ones((4, 8)),
            "cross": eqx.nn.MultiheadAttention(2, 8, key=KEY),
        }

    def forward(m, x):
        x = m["grouped"](m["depthwise"](x.T)).T * jax.nn.softplus(m["scale"])
        x = self_attention(*eqx.filter_vmap(lambda layer: jax.vmap(layer)(x))(m["fused"]))
        x = jnp.fft.irfft(jax.vmap(m["spectral"])(jnp.fft.rfft(x, axis=0)), axis=0)
        return m["cross"](m["latents"], x, x)

    axes = ab.trace_axes(lambda m, x: jax.vmap(forward, (None, 0))(m, x), eqx.filter_eval_shape(model), X[None])
    expected = {
        "depthwise/weight": Matrix((2, 1), 0, groups=(0, 8)),
        "grouped/weight": Matrix((2, 1), 0, groups=(0, 2)),
        "scale": Elementwise(),
        "fused/weight": Matrix(2, 1, stack=0),
        "spectral/weight": Matrix(1, 0),
        **{f"cross/{name}_proj/weight": Matrix(1, 0) for name in ("query", "key", "value")},
    }
    assert {name: axes[name] for name in expected} == expected


def test_haiku():
    @hk.transform
    def model(x):
        x = hk.Conv1D(8, 3, feature_group_count=2, name="grouped")(hk.DepthwiseConv1D(1, 4, name="depthwise")(x))[0]
        x *= jax.nn.softplus(hk.get_parameter("scale", (8,), init=jnp.ones))
        x = self_attention(*jnp.einsum("td,sde->ste", x, hk.get_parameter("fused", (3, 8, 8), init=jnp.ones)))
        x = fourier(x, hk.get_parameter("spectral", (8, 8, 3), jnp.complex64, jnp.ones))
        latents = hk.get_parameter("latents", (4, 8), init=jnp.ones)
        return hk.MultiHeadAttention(2, 4, w_init=jnp.ones, name="cross")(latents, x, x)

    axes = ab.trace_axes(model.apply, jax.eval_shape(model.init, KEY, X[None]), None, X[None])
    expected = {
        "depthwise/w": Matrix((0, 1), 2, groups=(2, 8)),
        "grouped/w": Matrix((0, 1), 2, groups=(2, 2)),
        "~/scale": Elementwise(),
        "~/fused": Matrix(1, 2, stack=0),
        "~/spectral": Matrix(0, 1, stack=2),
        **{f"cross/{name}/w": Matrix(0, 1) for name in ("query", "key", "value")},
    }
    assert {name: axes[name] for name in expected} == expected


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda axes: ab.adablock_muon(0.1, axes=axes, exact_rms=True),
        lambda axes: optax.contrib.muon(0.1, muon_weight_dimension_numbers=ab.muon_dimension_numbers(axes)),
    ],
    ids=["adablock_muon", "optax's muon"],
)
def test_weights_that_never_meet_leave_each_others_updates_alone(optimizer):
    gradients = {name: normal(10, *shape) for name, shape in LAYERS.items()}
    silenced = jax.tree.map(np.copy, gradients)
    silenced["depthwise"][..., 3:] = silenced["grouped"][..., 3:] = silenced["qkv"][:, 2] = 0
    tx = optimizer(traced(layers, LAYERS))

    def others(updates):
        return updates["depthwise"][..., :3], updates["grouped"][..., :3], updates["qkv"][:, :2]

    chex.assert_trees_all_close(*relative(others(run(tx, silenced)[0]), others(run(tx, gradients)[0])), atol=1e-5)


@pytest.mark.parametrize("axis", [2, 1, -1], ids=["outputs", "inputs", "counted from the end"])
def test_each_group_takes_the_steps_of_a_matrix_of_its_own(axis):
    """The groups of inputs are 6 long, so their blocks are of 3 and not of 4."""
    gradients, size = normal(14, 2, 12, 8), 3 if axis == 1 else 4
    axes = {"<root>": Matrix((0, 1), axis if axis != 1 else 2, groups=(axis, 2))}
    found, _ = run(ab.adablock_muon(-1.0, block_size=4, axes=axes), gradients)
    for own, steps in zip(*(np.split(x, 2, axis % 3 + 1) for x in (gradients, found)), strict=True):
        matrices = reference.directions(own, reference.runs(own.shape[1:], size, 1), nesterov=True)
        matrices = matrices.reshape(14, -1, own.shape[-1])
        expected = [0.2 * max(matrix.shape) ** 0.5 * reference.newton_schulz(matrix) for matrix in matrices]
        assert step_errors(steps, expected)[8:].max() < 1e-3


@pytest.mark.several_devices
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.matrix
def test_groups_that_shards_cut_through_are_orthogonalized_whole(kind):
    tx, update = ab.orthogonalize(axes={"<root>": Matrix(0, 1, groups=(1, 3))}), normal(5, 12)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
        found, _ = jax.jit(tx.update)(jax.device_put(update, jax.P(None, "d")), optax.EmptyState())
    expected = [0.2 * 5**0.5 * reference.newton_schulz(group) for group in np.split(update, 3, axis=1)]
    np.testing.assert_allclose(found, np.hstack(expected), atol=1e-4)


def test_describe_shows_the_groups():
    description = ab.describe(ones(LAYERS), axes=traced(layers, LAYERS), muon=True)
    assert list(description.orthogonalized) == ["grouped", "qkv"]
    assert str(description).count("[0, 1] to [2], in 2 groups") == 1


COMPLEX_GRADIENTS = {
    name: normal(12, *shape) + 1j * normal(12, *shape, seed=1)
    for name, shape in {"weight": (4, 5), "bias": (3, 4), "kernel": (5, 4)}.items()
}
COMPLEX_AXES = {"weight": Matrix(1, 0), "bias": Elementwise(), "kernel": Matrix(0, 1)}


@pytest.mark.parametrize(
    "partition",
    [
        ab.fan_in(4),
        ab.fan_in(4, axes=COMPLEX_AXES),
        ab.by_path({"weight$": ab.Blocks(4, 1), "^bias$": ab.Diagonal()}, ab.Blocks(4, 0)),
    ],
    ids=["names", "axes", "patterns"],
)
def test_both_parts_of_a_complex_leaf_get_its_blocks(partition):
    found, _ = run(split_complex(ab.scale_by_adablock(partition=partition)), COMPLEX_GRADIENTS)
    for name, size, axis in [("weight", 4, 1), ("bias", 1, 0), ("kernel", 4, 0)]:
        for part in (np.real, np.imag):
            own = part(COMPLEX_GRADIENTS[name])
            expected = reference.directions(own, reference.runs(own.shape[1:], size, axis))
            assert step_errors(part(found[name]), expected)[8:].max() < 1e-3
    rows = ab.describe(jax.tree.map(lambda x: x[0], COMPLEX_GRADIENTS), partition).rows
    assert [(row.path, row.block_size) for row in rows[1:3]] == [("bias/imaginary", 1), ("kernel/real", 4)]


def test_muon_orthogonalizes_each_part_of_a_complex_leaf_in_nnx():
    class Spectral(nnx.Module):
        def __init__(self):
            self.spectral = nnx.Param(jnp.ones((8, 8, 3), jnp.complex64))

    params = nnx.state(Spectral())
    axes = ab.trace_axes(lambda p, x: fourier(x, p["spectral"][...]) @ x.T, params, X)
    gradient = normal(8, 8, 3) + 1j * normal(8, 8, 3, seed=1)
    tx = split_complex(ab.orthogonalize(axes=axes))
    (found,) = jax.tree.leaves(tx.update(jax.tree.map(lambda _: jnp.array(gradient), params), tx.init(params))[0])
    for part in (np.real, np.imag):
        expected = [0.2 * 8**0.5 * reference.newton_schulz(mode) for mode in np.moveaxis(part(gradient), 2, 0)]
        np.testing.assert_allclose(np.moveaxis(part(found), 2, 0), expected, atol=1e-4)


SAVED = released.load(ROOT / "tests" / "fixtures" / "v2" / "axes.msgpack")


def restored(tx, saved):
    return serialization.from_state_dict(tx.init(jax.tree.map(lambda x: x[0], saved["gradients"])), saved["state"])


def assert_resumes(tx, state, saved, leaves):
    """The first step is taken outside jit, where a state from other blocks is refused."""
    tx.update(jax.tree.map(lambda x: x[0], saved["gradients"]), state)
    updates = take_steps(tx, state, saved["gradients"])[1], saved["updates"]
    found, expected = ([np.stack([own[name].real, own[name].imag]) for name in leaves] for own in updates)
    chex.assert_trees_all_close(*relative(found, expected), rtol=0, atol=1e-3)


@pytest.mark.parametrize("model", ["layers", "queries"])
def test_a_released_checkpoint_resumes_under_its_saved_axes(model):
    tx, saved = ab.adablock_muon(0.01, axes=ab.Axes.from_json(SAVED[model]["axes"])), SAVED[model]["adablock_muon"]
    assert_resumes(tx, restored(tx, saved), saved, saved["updates"])


@pytest.mark.exhaustive
def test_a_released_checkpoint_resumes_under_axes_that_are_traced_again():
    axes = traced(layers, LAYERS)
    tx, saved = ab.adablock(0.01, partition=ab.fan_in(axes=axes)), SAVED["layers"]["adablock"]
    assert_resumes(tx, restored(tx, saved), saved, LAYERS)
    tx, saved = ab.adablock_muon(0.01, axes=axes), SAVED["layers"]["adablock_muon"]
    assert_resumes(tx, restored(tx, saved), saved, ["scale", "head"])  # The rest are now orthogonalized in parts.


@pytest.mark.exhaustive
def test_a_released_checkpoint_with_learned_queries_migrates():
    old, new = (
        ab.fan_in(axes=axes) for axes in (ab.Axes.from_json(SAVED["queries"]["axes"]), traced(queries, QUERIES))
    )
    tx, saved = ab.adablock(0.01, partition=new), SAVED["queries"]["adablock"]
    assert old == ab.fan_in(axes=traced(queries, QUERIES) | {"q": Matrix(1, 0)})
    migrated = ab.migrate(restored(tx, saved), tx.init(ones(QUERIES)), old=old, new=new)
    assert_resumes(tx, migrated, saved, ["latents", "k", "head"])
    np.testing.assert_allclose(migrated[0].nu["q"][..., 0], saved["state"]["0"]["nu"]["q"][..., 0], rtol=1e-6)
    unmigrated = take_steps(tx, restored(tx, saved), saved["gradients"])[1]
    chex.assert_trees_all_close(unmigrated["q"], take_steps(tx, migrated, saved["gradients"])[1]["q"], atol=1e-6)


@pytest.mark.exhaustive
def test_a_released_checkpoint_with_complex_leaves_is_not_misread():
    saved, old = SAVED["complex"], ab.by_path({"/(real|imaginary)$": ab.Blocks(16, axis=-2)})
    as_it_was, tx = split_complex(ab.adablock(0.01, partition=old)), split_complex(ab.adablock(0.01))
    state, params = restored(tx, saved), ones(COMPLEX, jnp.complex64)
    assert_resumes(as_it_was, state, saved, COMPLEX)
    with pytest.raises(ValueError, match=r"another partition.*migrate"):
        tx.update(params, state)
    assert_resumes(tx, ab.migrate(state, tx.init(params), old=old), saved, ["kernel"])
