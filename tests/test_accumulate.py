"""V's update in floats: the native kernel, and each way of writing it in plain JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from adablock_optax._src.basics import messages
from adablock_optax._src.solvers import dispatch
from adablock_optax._src.solvers.native import cpu
from adablock_optax._src.storage import products
from tests import reference
from tests.helpers import normal
from tests.test_sharding import COLLECTIVE, both_meshes


def final_v(gradients, size=4, axis=0, b2=0.9, **options):
    tx = ab.block_moments(b2=b2, partition=ab.Blocks(size, axis), **options)
    return jax.lax.scan(lambda state, g: (tx.update(g, state)[1], None), tx.init(gradients[0]), gradients)[0].nu


def expected_v(gradients, size=4, axis=0, b2=0.9):
    return reference.packed_sums(gradients, reference.runs(gradients.shape[1:], size, axis), b2, 1 - b2)


def is_native(function, *arguments):
    """The GPU's call has a name that starts with the CPU's."""
    return cpu.TARGET in jax.jit(function).lower(*arguments).compile().as_text()


@pytest.mark.parametrize(
    ("shape", "size", "axis", "dtype"),
    [
        ((70, 900), 16, 0, "float32"),
        ((30, 70), 32, 1, "float32"),
        pytest.param((3, 13, 4500), 5, 1, "float64", marks=pytest.mark.cpu_only),
        ((200, 10, 3, 3), 32, (1, 2, 3), "float32"),
    ],
)
def test_blocks_that_lie_in_order_are_updated_natively(shape, size, axis, dtype, x64):
    gradients = normal(3, *shape).astype(dtype)
    compiled = jax.jit(lambda g: final_v(g, size, axis)).lower(gradients).compile()
    assert cpu.TARGET in compiled.as_text()
    tolerance = 10 * np.finfo(dtype).eps
    np.testing.assert_allclose(compiled(gradients), expected_v(gradients, size, axis), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("shape", "axis", "solver"), [((150, 3, 150), (2, 0), "auto"), ((256, 256), 0, "eigh")])
def test_a_leaf_that_would_have_to_move_stays_in_plain_jax(shape, axis, solver):
    assert not is_native(lambda g: final_v(g, 16, axis, solver=solver), normal(2, *shape))


def test_the_update_is_in_place_and_spares_a_state_that_was_not_donated():
    tx, gradient = ab.block_moments(), normal(250, 256)
    state = tx.init(gradient)

    def update(state):
        return tx.update(gradient, state)[1]

    compiled = jax.jit(update, donate_argnums=0).lower(state).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < gradient.nbytes
    assert jax.jit(update)(state).nu.any() and update(state).nu.any()
    assert not state.nu.any()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.cpu_only
def test_with_no_library_the_update_goes_on_quietly(monkeypatch, tmp_path):
    monkeypatch.setitem(dispatch.CANDIDATES, "auto", (cpu.CpuSolver(tmp_path / "absent.so"),))
    monkeypatch.setattr(dispatch, "_warn_once", messages.warn_once())
    gradients = normal(3, 10, 3)
    np.testing.assert_allclose(final_v(gradients), expected_v(gradients), atol=1e-6)


@pytest.mark.parametrize("way", [products._by_table, products._by_rolls, products._by_position])
@pytest.mark.parametrize(("shape", "size", "axis"), [((3, 11, 2), 4, 1), ((17, 2), 8, 0), ((2, 10), 5, 1)])
def test_every_platforms_partners_are_right(way, shape, size, axis):
    gradient = normal(*shape)
    found = gradient[..., None] * jax.jit(way, static_argnums=(1, 2))(gradient, size, axis)
    np.testing.assert_allclose(found, reference.packed_sums(gradient[None], reference.runs(shape, size, axis)), 1e-6)


def test_vmap_over_gradients_and_rates():
    gradients, rates = normal(2, 3, 10, 3), np.array([0.5, 0.9])
    function = jax.vmap(lambda g, b2: final_v(g, b2=b2))
    assert is_native(function, gradients, rates)
    found = jax.jit(function)(gradients, rates)
    expected = [expected_v(own, b2=b2) for own, b2 in zip(gradients, rates, strict=True)]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.cpu_only
def test_derivatives_match_finite_differences(order, x64):
    gradients, change, weights = np.float64(normal(3, 6, 2)), normal(3, 6, 2, seed=1), normal(6, 2, 3, seed=2)

    def total(final_v, t):
        return (weights * final_v(gradients + t * change, b2=0.8 + t)).sum()

    assert is_native(lambda t: total(final_v, t), 0.0)
    slope = jax.grad(lambda t: total(final_v, t))
    found = jax.jit(slope if order == 1 else jax.grad(slope))(0.0)
    before, now, after = (total(expected_v, np.float64(t)) for t in (-1e-4, 0, 1e-4))
    assert found == pytest.approx((after - before) / 2e-4 if order == 1 else (after - 2 * now + before) / 1e-8, 1e-4)


@pytest.mark.several_devices
@both_meshes
@pytest.mark.parametrize(
    ("rows", "gradient_spec", "native"),
    [(16, P("x"), True), (16, P(), True), (12, P("x"), False)],
    ids=["whole blocks", "only the state is split", "shards cut blocks"],
)
def test_a_sharded_v_never_moves(kind, rows, gradient_spec, native):
    mesh, gradients, tx = (
        jax.make_mesh((2,), ("x",), (kind,)),
        normal(1, rows, 5),
        ab.block_moments(b2=0.9, block_size=4),
    )
    with jax.set_mesh(mesh):
        arguments = jax.device_put(gradients[0], gradient_spec), tx.init(jax.device_put(gradients[0], P("x")))
        compiled = jax.jit(lambda g, state: tx.update(g, state)[1].nu).lower(*arguments).compile()
        found = compiled(*arguments)
    np.testing.assert_allclose(found, expected_v(gradients), atol=1e-6)
    assert found.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 3)
    assert (cpu.TARGET in compiled.as_text()) == native
    exchanges = [line for line in compiled.as_text().splitlines() if COLLECTIVE.search(line)]
    assert not [line for line in exchanges if native or re.search(r"= f32\[\d+,5,3\]", line)]


@pytest.mark.several_devices
@both_meshes
def test_codes_stay_split_when_only_the_state_is(kind):
    mesh, tx = jax.make_mesh((2,), ("x",), (kind,)), ab.block_moments(block_size=4, nu_bits=8)
    with jax.set_mesh(mesh):
        arguments = jnp.ones((16, 5)), tx.init(jax.device_put(np.ones((16, 5), "f"), P("x")))
        compiled = jax.jit(lambda g, state: tx.update(g, state)[1].codes).lower(*arguments).compile()
    assert compiled.output_shardings.is_equivalent_to(NamedSharding(mesh, P("x")), 3)
    assert not COLLECTIVE.search(compiled.as_text())


@pytest.mark.several_devices
@both_meshes
def test_a_tpu_gets_no_gather_on_a_mesh_or_under_vmap_and_grad(kind):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,))):
        gradients = jax.device_put(normal(2, 3, 16, 5), P(None, None, "x"))
        for function in (lambda g: final_v(g[0]), jax.vmap(final_v), jax.grad(lambda g: final_v(g[0]).sum())):
            text = jax.jit(function).trace(gradients).lower(lowering_platforms=("tpu",)).as_text()
            assert "concatenate" in text and not re.search("gather|scatter", text)


@pytest.mark.several_devices
def test_inside_shard_map():
    mesh, gradients = jax.make_mesh((2,), ("x",), (AxisType.Auto,)), normal(3, 10, 6)
    function = jax.shard_map(final_v, mesh=mesh, in_specs=P(None, None, "x"), out_specs=P(None, "x"))
    assert is_native(function, gradients)
    np.testing.assert_allclose(jax.jit(function)(gradients), expected_v(gradients), atol=1e-6)
