"""Several devices give one device's results, and each solves only its own blocks."""

import contextlib
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from tests.family import PATHS, every_path, make
from tests.helpers import both_solvers, normal, relative, run

pytestmark = pytest.mark.several_devices
both_meshes = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["Auto", "Explicit"])
COLLECTIVE = re.compile(r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(-start)?\(")


def sharded_run(tx, gradients, mesh, spec, context=True):
    """Returns the updates, the last state and the compiled update's text."""
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        params, *steps = (
            jax.device_put(x, NamedSharding(mesh, spec)) for x in (np.ones_like(gradients[0]), *gradients)
        )
        state, updates, update = tx.init(params), [], jax.jit(tx.update)
        for gradient in steps:
            result, state = update(gradient, state, params)
            updates.append(np.asarray(result))
        return np.stack(updates), state, update.lower(params, state, params).compile().as_text()


def assert_sharded_like(state, mesh, spec):
    leaves = [x for x in jax.tree.leaves(state) if x.ndim]
    assert leaves
    assert all(x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim) for x in leaves)


@pytest.mark.parametrize(("name", "solver"), [path for path in PATHS if "rotated" not in path[0]])
@both_meshes
@pytest.mark.matrix
def test_shards_of_whole_blocks_need_no_collectives(name, solver, kind):
    mesh, spec, gradients = jax.make_mesh((2, 4), ("x", "y"), (kind, kind)), P("x", "y"), normal(8, 24, 20)
    tx = make(name, solver)
    updates, state, text = sharded_run(tx, gradients, mesh, spec)
    chex.assert_trees_all_close(*relative(updates[5:], run(tx, gradients)[0][5:]), rtol=0, atol=1e-4)
    assert_sharded_like(state, mesh, spec)
    assert "24,20" not in re.sub(r"metadata=\{.*?\}|frontend_attributes=.*", "", text)
    if solver is None:  # A sketch sums τ × τ matrices over the devices.
        assert {match[1] for match in COLLECTIVE.finditer(text)} == {"all-reduce"}
    else:
        assert not COLLECTIVE.search(text)
        assert ("s8[12,5,2]" if "bits" in name else "f32[12,5,3]") in text
        assert ('"adablock_solve"' in text) == (solver == "native")


@both_solvers
@both_meshes
@pytest.mark.parametrize(
    ("rule", "shape", "spec", "dtype"),
    [
        (ab.Blocks(4, 1), (2, 8, 4), P(None, "x"), "float16"),
        (ab.Blocks(3, 0), (16, 8), P("x"), "float32"),
        (ab.Blocks(4, (1, 0)), (8, 3), P("x"), "float32"),
        (ab.Groups(np.arange(16).reshape(8, 2) % 4), (8, 2), P("x"), "float32"),
    ],
    ids=["float16", "ragged", "two axes", "groups"],
)
@pytest.mark.matrix
def test_shards_that_cut_blocks_still_work(solver, kind, rule, shape, spec, dtype):
    mesh, tx = jax.make_mesh((8,), ("x",), (kind,)), ab.adablock(0.1, partition=rule, solver=solver)
    gradients = normal(9, *shape).astype(dtype)
    gradients[0] = 0
    updates, state, _ = sharded_run(tx, gradients, mesh, spec)
    assert not updates[0].any()
    chex.assert_trees_all_close(*relative(updates[6:], run(tx, gradients)[0][6:]), rtol=0, atol=2e-3)
    assert_sharded_like(state, mesh, spec)


@pytest.mark.parametrize("name", ["adablock", "adablock_muon", "adablock_muon with slow momentum", "ada_fd"])
@both_meshes
@pytest.mark.matrix
def test_a_mesh_that_only_the_arrays_know(name, kind):
    mesh, gradients, tx = jax.make_mesh((4,), ("x",), (kind,)), normal(8, 8, 12), make(name)
    updates, state, text = sharded_run(tx, gradients, mesh, P(None, "x"), context=False)
    chex.assert_trees_all_close(*relative(updates[5:], run(tx, gradients)[0][5:]), rtol=0, atol=1e-3)
    assert_sharded_like(state, mesh, P(None, "x"))
    assert name != "adablock" or not COLLECTIVE.search(text)


@both_solvers
def test_shardings_that_only_jit_knows(solver):
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (AxisType.Auto,)), P(None, None, "x"))
    gradients, tx = normal(8, 8, 12), make("adablock", solver)
    for function in (
        jax.jit(lambda g: scanned(tx, g), in_shardings=sharding),
        jax.jit(lambda g: scanned(tx, jax.lax.with_sharding_constraint(g, sharding))),
    ):
        chex.assert_trees_all_close(
            *relative(np.asarray(function(gradients))[5:], run(tx, gradients)[0][5:]), rtol=0, atol=1e-4
        )


@both_solvers
def test_a_mesh_with_both_kinds_of_axis(solver):
    mesh = jax.make_mesh((2, 4), ("x", "y"), (AxisType.Explicit, AxisType.Auto))
    gradients, tx = normal(8, 24, 20), make("adablock", solver)
    chex.assert_trees_all_close(
        *relative(sharded_run(tx, gradients, mesh, P("x", "y"))[0][5:], run(tx, gradients)[0][5:]), rtol=0, atol=1e-4
    )


@both_meshes
def test_diagnostics_of_a_sharded_state(kind):
    mesh, gradients, tx = jax.make_mesh((4,), ("x",), (kind,)), normal(8, 8, 12), make("adablock")
    _, state, _ = sharded_run(tx, gradients, mesh, P(None, "x"))
    with jax.set_mesh(mesh):
        found = ab.diagnostics(state, block_size=4)
    chex.assert_trees_all_close(
        *relative(found, ab.diagnostics(run(tx, gradients)[1], block_size=4)), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("name", ["rotated_adablock", "rotated_adam"])
@both_meshes
@pytest.mark.parametrize("spec", [P(None, "x"), P(None, None, "x"), P("x")], ids=["inputs", "outputs", "stack"])
@pytest.mark.filterwarnings("ignore:.*guessed from their names")
@pytest.mark.matrix
def test_a_rotation_of_a_sharded_leaf(name, kind, spec):
    mesh, gradients, tx = jax.make_mesh((2,), ("x",), (kind,)), normal(12, 4, 24, 20), make(name)
    updates, state, text = sharded_run(tx, gradients, mesh, spec)
    chex.assert_trees_all_close(*relative(updates[5:], run(tx, gradients)[0][5:]), rtol=0, atol=2e-3)
    assert_sharded_like(state, mesh, spec)
    if spec == P("x"):
        assert not COLLECTIVE.search(text)


@pytest.mark.parametrize("name", ["rotated_adam", "rotated_adablock"])
@pytest.mark.parametrize("spec", [P(), P(None, "y"), P("x", "y")], ids=["replicated", "one axis", "both axes"])
def test_a_rotation_leaves_a_data_parallel_steps_shardings_as_they_were(name, spec):
    """Otherwise a step with `in_shardings`, or one that was compiled ahead, refuses its own results."""
    tx, mesh = make(name), jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    params = jax.device_put({"kernel": normal(32, 16)}, NamedSharding(mesh, spec))
    batch = jax.device_put(normal(8, 32), NamedSharding(mesh, P("x")))

    def step(carry, batch):
        gradients = jax.grad(lambda params: jnp.mean((batch @ params["kernel"]) ** 2))(carry[0])
        updates, state = tx.update(gradients, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    after = jax.jit(step)((params, tx.init(params)), batch)
    for array in jax.tree.leaves(after):
        assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec if array.ndim else P()), array.ndim)


@both_meshes
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=["inputs", "outputs"])
def test_a_rotation_never_exchanges_v(kind, spec):
    tx, mesh = ab.rotated_adablock(0.1), jax.make_mesh((4,), ("x",), (kind,))
    params = jax.device_put(jnp.ones((64, 64)), NamedSharding(mesh, spec))
    text = jax.jit(tx.update).lower(params, tx.init(params)).compile().as_text()
    exchanged = re.findall(rf"= (.+?) (?:{COLLECTIVE.pattern})", text)
    assert exchanged
    assert not any(",9]" in shapes for shapes, *_ in exchanged)  # V has 9 slots.


@both_meshes
@pytest.mark.parametrize("leaves", [1, 4])
@pytest.mark.parametrize("spec", [P(), P("x")], ids=["replicated", "inputs"])
@pytest.mark.matrix
def test_a_rotations_products_are_split_among_the_devices(kind, leaves, spec):
    def multiply_adds(devices):
        mesh, tx = jax.make_mesh((devices,), ("x",), (kind,)), ab.rotated_adam(0.1)
        params = jax.device_put([jnp.ones((512, 512))] * leaves, NamedSharding(mesh, spec))
        return jax.jit(tx.update).lower(params, tx.init(params)).compile().cost_analysis()["flops"]

    assert multiply_adds(4) < 0.3 * multiply_adds(1)


def scanned(tx, gradients):
    params = jax.tree.map(lambda x: jnp.ones_like(x[0]), gradients)
    return jax.lax.scan(lambda state, g: tx.update(g, state, params)[::-1], tx.init(params), gradients)[1]


@every_path
@pytest.mark.matrix
def test_pmap_replicas_agree_and_draw_the_same_layers(name, solver):
    tx = make(name, solver, **({"num_layers": 1} if name.startswith("rada") else {}))
    gradients = [normal(2, 8, 4, 3, seed=n) for n in range(2)]
    found = jax.pmap(lambda g: scanned(tx, jax.lax.pmean(g, "batch")), "batch")(gradients)
    expected, _ = run(tx, [g.mean(0) for g in gradients])
    for replica in range(2):
        chex.assert_trees_all_close(
            *relative([x[replica, 5:] for x in map(np.asarray, found)], [x[5:] for x in expected]), rtol=0, atol=1e-4
        )


@every_path
@pytest.mark.matrix
def test_shard_map_runs_on_each_shard(name, solver):
    mesh, gradients, tx = jax.make_mesh((2,), ("x",), (AxisType.Auto,)), normal(8, 8, 6), make(name, solver)
    spec = P(None, None, "x")
    found = jax.jit(jax.shard_map(lambda g: scanned(tx, g), mesh=mesh, in_specs=spec, out_specs=spec))(gradients)
    expected = np.concatenate([run(tx, half)[0] for half in np.split(gradients, 2, -1)], -1)
    chex.assert_trees_all_close(*relative(np.asarray(found)[5:], expected[5:]), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("name", "solver"), [("adablock", "native"), ("block_amsgrad", "eigh"), ("ada_fd", None)])
@both_meshes
@pytest.mark.parametrize("spec", [P("x"), P("x", None, None, "y")], ids=["members", "members and leaves"])
@pytest.mark.matrix
def test_an_ensemble_spread_over_devices(name, solver, kind, spec):
    mesh, gradients, tx = jax.make_mesh((2, 2), ("x", "y"), (kind, kind)), normal(4, 8, 8, 6), make(name, solver)
    with jax.set_mesh(mesh):
        placed, train = jax.device_put(gradients, spec), jax.jit(jax.vmap(lambda g: scanned(tx, g)))
        compiled = train.lower(placed).compile()
        found = np.asarray(compiled(placed))
    allowed = {"all-reduce"} if name == "ada_fd" and "y" in spec else set()
    assert {match[1] for match in COLLECTIVE.finditer(compiled.as_text())} == allowed
    chex.assert_trees_all_close(
        *relative(found[:, 5:], np.stack([run(tx, own)[0][5:] for own in gradients])), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize(("name", "solver"), [("adablock", "native"), ("block_amsgrad", "eigh"), ("ada_fd", None)])
@both_meshes
def test_a_state_sharded_otherwise_than_its_parameters(name, solver, kind):
    """The parameters are whole on every device and the state is split, as in ZeRO."""
    mesh, gradients, tx = jax.make_mesh((2,), ("x",), (kind,)), normal(8, 8, 6), make(name, solver)
    with jax.set_mesh(mesh):
        state, update = tx.init(jax.device_put(gradients[0], P(None, "x"))), jax.jit(tx.update)
        for gradient in gradients:
            found, state = update(jax.device_put(gradient, P()), state)
    chex.assert_trees_all_close(*relative(found, run(tx, gradients)[0][-1]), rtol=0, atol=1e-4)
    assert_sharded_like(state, mesh, P(None, "x"))
