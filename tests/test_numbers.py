"""Steps stay bounded on hard gradients."""

import chex
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.helpers import every_solver, normal, relative, run, step_errors

SIZE = 16
methods = pytest.mark.parametrize(
    "method",
    [
        lambda **options: ab.adablock(1.0, block_size=SIZE, solver="eigh", **options),
        lambda **options: ab.adablock(1.0, block_size=SIZE, solver="native", **options),
        lambda **options: ab.block_amsgrad(1.0, block_size=SIZE, solver="native", **options),
    ],
    ids=["eigh", "resolvents", "spectrum"],
)


def repeat(tx, gradient, dtype):
    """The optimizer sees `dtype`. A scan's own buffers are very slow in bfloat16."""
    casts = [optax.stateless_with_tree_map(lambda x, _, to=to: x.astype(to)) for to in (dtype, "float32")]
    return run(optax.chain(casts[0], tx, casts[1]), np.broadcast_to(gradient, (30_000, *gradient.shape)))


def longest(updates):
    """The longest step of each column's block. Adam's is about √SIZE = 4 when every gradient agrees."""
    return np.linalg.norm(np.asarray(updates, np.float64), axis=1).max(0)


@methods
@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_singular_spiky_and_extreme_gradients(method, eps):
    base = normal(120, SIZE)
    spike = np.where(np.arange(120)[:, None] == 60, 1e4, 1) * base
    scaled = [scale * base for scale in (1e-25, 1e-20, 1e-12, 1e-6, 1, 1e6, 1e12, 1e17)]
    columns = [100 * (base - base.mean(1, keepdims=True)), spike, np.outer(base[:, 0], base[0]), 0 * base, *scaled]
    updates, _ = run(method(eps=eps), np.stack(columns, -1).astype(np.float32))
    assert longest(updates).max() < 2
    assert not updates[..., 3].any()
    for column in range(6 if eps == 0 else 8, 12):  # Steps do not depend on the scale.
        chex.assert_trees_all_close(*relative(updates[40:, :, column], updates[40:, :, 8]), rtol=0, atol=2e-3)


@methods
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.matrix
def test_the_same_gradient_for_30_000_steps(method, dtype):
    updates, _ = repeat(method(), normal(SIZE, 2), dtype)
    np.testing.assert_allclose(np.linalg.norm(updates, axis=1), 1, rtol=0.02)


@methods
def test_coordinates_with_no_gradient_never_move(method):
    seen = np.random.default_rng(0).random((SIZE, 40)) < 0.7
    updates, _ = run(method(eps=0.0), normal(30, SIZE, 40) * seen)
    assert not updates[:, ~seen].any()
    assert updates[:, seen].all()


@methods
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_value_spoils_only_its_weight_and_leaves_its_block_adams_steps(method, bad):
    gradients = normal(6, 2 * SIZE, 70)
    expected, _ = run(method(), gradients)
    gradients[3, 5, 33] = bad
    found, adams = (np.array(run(tx, gradients)[0]) for tx in (method(), optax.adam(1.0)))
    np.testing.assert_allclose(found[3:, :SIZE, 33], adams[3:, :SIZE, 33], rtol=1e-4)
    found[3:, :SIZE, 33] = expected[3:, :SIZE, 33]
    np.testing.assert_array_equal(found, expected)


@every_solver
def test_a_tiny_coordinate_gets_its_full_step(solver):
    gradients = normal(400, 4, 1) * np.array([1, 1, 1, 1e-4], "f")[:, None]
    updates, _ = run(ab.scale_by_adablock(block_size=4, solver=solver), gradients)
    exact = reference.directions(gradients, [[0, 1, 2, 3]], floor=0)
    assert step_errors(updates[None, 200:], exact[None, 200:]) < 0.01


@pytest.mark.parametrize("compensate", [False, True])
def test_a_sketch_on_hard_gradients(compensate):
    base = normal(300, SIZE)
    cases = [scale * base for scale in (1e-36, 1e-25, 1e-12, 1, 1e17)]
    cases += [100 * (base - base.mean(1, keepdims=True)), np.where(np.arange(300)[:, None] == 60, 1e4, 1) * base]
    cases += [np.tile(base[0], (300, 1)), np.tile(base[:3], (100, 1)) * (np.arange(SIZE) > 2)]
    tx = ab.scale_by_ada_fd(20, 1e-30, compensate=compensate)
    updates = np.stack([run(tx, case.astype(np.float32))[0] for case in cases], -1)
    assert longest(updates).max() < 1.01
    assert not updates[:, :3, -1].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sketch_of_the_same_gradient_for_30_000_steps(dtype):
    updates, _ = repeat(ab.scale_by_ada_fd(3, 1e-8), normal(SIZE), dtype)
    np.testing.assert_allclose(np.linalg.norm(updates, axis=1), np.arange(1, 30_001) ** -0.5, rtol=0.02)
