"""Leaves that are alike share one loop of the eigh solver or of ADA-FD, unless the compiler chooses their shardings."""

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
from adablock_optax._src.execution import jobs
from tests import reference
from tests.family import make
from tests.helpers import normal, relative, run, step_errors
from tests.test_sharding import COLLECTIVE, both_meshes


@contextlib.contextmanager
def each_leaf_apart():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "MOST_IN_A_LOOP", 1)
        jax.clear_caches()
        yield
    jax.clear_caches()


def loops(tx, params):
    """How many calls to the solver XLA has to compile."""
    text = jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()
    return len(re.findall('target="lapack_.(?:syevd|gesvd)', text))


def test_each_leaf_gets_its_own_solution():
    shapes = [(8, 3), (4, 5), (8, 3)] * 3 + [(8, 3)] * 29  # 35 of one shape, which take two loops.
    gradients = [normal(12, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    tx = ab.scale_by_adablock(block_size=4, solver="eigh")
    updates, _ = run(tx, gradients)
    assert loops(tx, [g[0] for g in gradients]) == 3
    for found, own in zip(updates, gradients, strict=True):
        assert step_errors(found, reference.directions(own, reference.runs(own.shape[1:], 4, 0)))[-3:].max() < 1e-3


@pytest.mark.parametrize("name", ["radablock_clip", "block_amsgrad", "ada_fd_dual_averaging"])
@pytest.mark.matrix
def test_masks_bounds_and_peaks_stay_with_their_leaves(name):
    tx, gradients = (
        make(name, None if "fd" in name else "eigh"),
        [normal(10, 8, 3, seed=seed) * 10**seed for seed in range(4)],
    )
    updates, state = run(tx, gradients)
    shared = loops(tx, [g[0] for g in gradients])
    with each_leaf_apart():
        expected, expected_state = run(tx, gradients)
        assert (shared, loops(tx, [g[0] for g in gradients])) == (1, 4)
    chex.assert_trees_all_close(
        *relative(([x[6:] for x in updates], state), ([x[6:] for x in expected], expected_state)), rtol=0, atol=1e-3
    )


def test_a_leaf_with_no_gradient_is_passed_over():
    tx, params = make("block_amsgrad", "eigh"), [normal(4, 3, seed=seed) for seed in range(4)]
    gradients = [params[0], None, *params[2:]]
    found = tx.update(gradients, tx.init(params))
    assert found[0][1] is None
    with each_leaf_apart():
        chex.assert_trees_all_close(*relative(found, tx.update(gradients, tx.init(params))), rtol=0, atol=1e-2)


def test_two_clipping_stages_keep_the_loop():
    clips = ab.clip_spectrum(0.5, 2.0), ab.clip_spectrum(lambda count: 0.1 * count, 1.5)
    assert loops(optax.chain(ab.block_moments(), *clips, ab.precondition(solver="eigh")), [normal(4, 3)] * 5) == 1


def test_derivatives_under_vmap(x64):
    gradients = [normal(6, 4, 2, seed=seed).astype(np.float64) for seed in range(3)]

    def total(b2):
        tx = ab.scale_by_adablock(b2=b2, block_size=4, solver="eigh")
        start = tx.init([g[0] for g in gradients])
        _, updates = jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], start, gradients)
        return sum(weight * jnp.sum(x[-1] ** 3) for weight, x in enumerate(updates, 1))

    rates, step = np.array([0.5, 0.9]), 1e-6
    found = jax.jit(jax.vmap(jax.grad(total)))(rates)
    total = jax.jit(total)
    np.testing.assert_allclose(found, [(total(x + step) - total(x - step)) / (2 * step) for x in rates], rtol=1e-4)


@pytest.mark.several_devices
@both_meshes
@pytest.mark.parametrize("context", [True, False])
@pytest.mark.matrix
def test_equal_shapes_keep_their_different_shardings(kind, context):
    mesh, tx = jax.make_mesh((2,), ("x",), (kind,)), make("adablock", "eigh")
    shardings = [NamedSharding(mesh, spec) for spec in [P("x"), P(None, "x")] * 3]
    gradients = [normal(8, 8, 6, seed=seed) for seed in range(6)]
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        steps = [jax.device_put([g[step] for g in gradients], shardings) for step in range(8)]
        state, update = tx.init(steps[0]), jax.jit(tx.update)
        for step in steps:
            updates, state = update(step, state)
        assert not COLLECTIVE.search(update.lower(step, state).compile().as_text())
        assert loops(tx, step) == (2 if kind == AxisType.Explicit else 6)
    assert all(x.sharding.is_equivalent_to(own, 2) for x, own in zip(updates, shardings, strict=True))
    chex.assert_trees_all_close(*relative(updates, [x[-1] for x in run(tx, gradients)[0]]), rtol=0, atol=1e-4)


@pytest.mark.several_devices
def test_inside_shard_map():
    tx, gradients = make("adablock", "eigh"), [normal(8, 8, 6, seed=seed) for seed in range(3)]

    def local(gradients):
        start = tx.init(optax.tree.zeros_like([g[0] for g in gradients]))
        return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], start, gradients)[1]

    mesh, spec = jax.make_mesh((2,), ("x",), (AxisType.Auto,)), P(None, None, "x")
    found = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec))(gradients)
    chex.assert_trees_all_close(
        *relative([np.asarray(x)[5:] for x in found], [x[5:] for x in run(tx, gradients)[0]]), rtol=0, atol=1e-4
    )
