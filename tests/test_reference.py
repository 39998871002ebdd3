"""Every rule and every optimizer against the float64 reference."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import adablock_optax as ab
from tests import reference
from tests.helpers import both_solvers, normal, run, step_errors


def check(rule, blocks, shape, solver, seed=0):
    size = max(map(len, blocks))
    gradients = normal(2 * size + 6, *shape, seed=seed)
    updates, state = run(ab.scale_by_adablock(partition=rule, solver=solver), gradients)
    errors = step_errors(updates, reference.directions(gradients, blocks))
    assert errors[-3:].max() < 1e-3
    assert errors.max() < 5e-2  # V is singular, or nearly so, in the early steps.

    expected = reference.packed_sums(gradients, blocks, 0.999, 0.001)
    np.testing.assert_allclose(np.float64(state[0].nu), expected, atol=1e-6, strict=True)


@st.composite
def block_cases(draw):
    shape = tuple(draw(st.lists(st.integers(1, 7), min_size=1, max_size=4)))
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, min(2, len(shape))))]
    axes = tuple(axis - len(shape) * draw(st.booleans()) for axis in axes)
    return shape, draw(st.none() | st.integers(2, 12)), axes[0] if len(axes) == 1 else axes


@both_solvers
@settings(max_examples=25)
@given(case=block_cases(), seed=st.integers(0, 99))
@pytest.mark.matrix
def test_blocks_of_any_shape_axis_and_size(solver, case, seed):
    shape, size, axis = case
    check(ab.Blocks(size, axis), reference.runs(shape, size, axis), shape, solver, seed)


@pytest.mark.parametrize("solver", ["native", pytest.param("eigh", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("size", [2, 3, 10, 16, 25, 32, 64, 128])
def test_sizes_with_a_short_last_block(solver, size):
    shape = (size + size // 2, 37 if size <= 32 else 2)
    check(ab.Blocks(size, 0), reference.runs(shape, size, 0), shape, solver)


@both_solvers
@settings(max_examples=5)
@given(shape=st.lists(st.integers(2, 5), min_size=1, max_size=3), count=st.integers(1, 6), seed=st.integers(0, 99))
@pytest.mark.matrix
def test_groups(solver, shape, count, seed):
    labels = 7 * np.random.default_rng(seed).integers(count, size=shape) - 9
    check(ab.Groups(labels), reference.groups(labels), tuple(shape), solver, seed)


@both_solvers
@pytest.mark.parametrize(
    ("rule", "shape", "blocks"),
    [
        (ab.Full(), (3, 2, 4), [list(range(24))]),
        (ab.Diagonal(), (3, 4), reference.singletons((3, 4))),
        (ab.fan_in(4), (2, 2, 6, 3), reference.runs((2, 2, 6, 3), 4, 2)),
        (ab.paper_partition(4), (3, 10), reference.runs((3, 10), 4, 1)),
        (ab.paper_partition(4), (3, 3, 2, 4), reference.runs((3, 3, 2, 4), 9, (0, 1))),
        (ab.by_path({}, default=ab.Blocks(5, (2, 0))), (3, 2, 4), reference.runs((3, 2, 4), 5, (2, 0))),
    ],
)
def test_other_rules_and_choosers(solver, rule, shape, blocks):
    check(rule, blocks, shape, solver)


def adabound(t):
    return 2 * (1 - 1 / (0.05 * t + 1)), 2 * (1 + 1 / (0.05 * t))


CLIP = {"final_learning_rate": 1.0, "gamma": 0.05}
FAMILY = {
    "adablock": (ab.adablock, {}, {}),
    "other rates": (ab.adablock, {"b1": 0.5, "b2": 0.9, "eps": 0.3}, {"b1": 0.5, "b2": 0.9, "eps": 0.3}),
    "nesterov": (ab.adablock, {"nesterov": True}, {"nesterov": True}),
    "paper": (ab.adablock, {"bias_correction": False}, {"correct": False}),
    "adablockw": (ab.adablockw, {"weight_decay": 0.2}, {}),
    "adablock_clip": (ab.adablock_clip, CLIP | {"weight_decay": 0.2}, {"bounds": adabound}),
    "radablock": (ab.radablock, {}, {}),
    "radablockw": (ab.radablockw, {"weight_decay": 0.2, "num_layers": 0}, {"selected": lambda t: False}),
    "radablock_clip": (ab.radablock_clip, CLIP, {"bounds": adabound}),
    "block_rmsprop": (ab.block_rmsprop, {"decay": 0.95}, {"b1": 0, "b2": 0.95, "correct": False}),
    "block_adagrad": (ab.block_adagrad, {}, {"b1": 0, "b2": None, "correct": False}),
    "block_adafom": (ab.block_adafom, {}, {"b2": None, "correct": False}),
    "block_amsgrad": (ab.block_amsgrad, {"b2": 0.9}, {"b2": 0.9, "amsgrad": True}),
    "block_adabelief": (ab.block_adabelief, {}, {"belief": True}),
}


@both_solvers
@pytest.mark.parametrize("name", FAMILY)
def test_family(solver, name):
    factory, options, maths = FAMILY[name]
    # The scales put eigenvalues on both sides of the bounds, and the decay leaves AMSGrad's maxima behind.
    gradients = (
        normal(40, 13, 6) * np.geomspace(0.1, 3, 6, dtype="f") * np.linspace(2, 0.5, 40, dtype="f")[:, None, None]
    )
    updates, _ = run(factory(0.5, block_size=5, solver=solver, **options), gradients)
    expected = reference.directions(gradients, reference.runs((13, 6), 5, 0), **maths) + options.get("weight_decay", 0)
    assert step_errors(updates, -0.5 * expected)[8:].max() < 1e-3


@both_solvers
@pytest.mark.parametrize("name", ["radablock", "radablockw", "radablock_clip"])
def test_the_randomized_family_on_several_leaves(solver, name):
    factory, options, maths = FAMILY[name]
    gradients = [normal(30, 7, 2, seed=seed) for seed in range(3)]
    updates, _ = run(factory(0.5, block_size=5, solver=solver, **(options | {"num_layers": 1})), gradients)
    errors = []  # By leaf, by whether it is taken as drawn, and by step.
    for found, own in zip(updates, gradients, strict=True):
        ways = [maths | {"selected": lambda t, drawn=drawn: drawn} for drawn in (False, True)]
        expected = [reference.directions(own, reference.runs((7, 2), 5, 0), **way) for way in ways]
        errors.append([step_errors(found, -0.5 * (x + options.get("weight_decay", 0)))[8:] for x in expected])
    assert np.min(errors, axis=1).max() < 1e-3
    drawn = np.argmin(errors, axis=1)
    assert (drawn.sum(0) == 1).all()
    assert drawn.any(1).all()


@both_solvers
def test_float64_is_solved_in_float64(solver, x64):
    gradients = normal(20, 7, 3).astype(np.float64)
    updates, _ = run(ab.scale_by_adablock(block_size=4, solver=solver), gradients)
    expected = reference.directions(gradients, reference.runs((7, 3), 4, 0), floor=reference.FLOOR64)
    assert step_errors(updates, expected)[8:].max() < 1e-11


DIAGONAL = {"partition": ab.Diagonal()}
MASK = {"w": True, "b": False}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ab.adablock(0.1, **DIAGONAL), optax.adam(0.1)),
        (ab.adablock(0.1, nesterov=True, **DIAGONAL), optax.nadam(0.1)),
        (ab.adablockw(0.1, weight_decay=0.3, mask=MASK, **DIAGONAL), optax.adamw(0.1, weight_decay=0.3, mask=MASK)),
        (ab.block_rmsprop(0.1, **DIAGONAL), optax.rmsprop(0.1, eps_in_sqrt=False)),
        (ab.block_adagrad(0.1, eps=0.0, **DIAGONAL), optax.adagrad(0.1, 0.0, eps=0.0)),
        (ab.block_amsgrad(0.1, **DIAGONAL), optax.amsgrad(0.1)),
        (ab.block_adabelief(0.1, **DIAGONAL), optax.adabelief(0.1, eps=1e-8, eps_root=0.0)),
    ],
    ids=["adam", "nadam", "adamw", "rmsprop", "adagrad", "amsgrad", "adabelief"],
)
def test_diagonal_is_optax(ours, theirs):
    gradients = {"w": normal(30, 4, 3), "b": 1e-7 * normal(30, 3, seed=1)}
    for found, expected in zip(*(jax.tree.leaves(run(tx, gradients)[0]) for tx in (ours, theirs)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@both_solvers
def test_groups_span_layers_under_flatten(solver):
    gradients = {"a": normal(20, 2, 2), "b": normal(20, 3, seed=1)}
    labels = np.array([0, 1, 0, 1, 1, 0, 2])
    updates, _ = run(optax.flatten(ab.scale_by_adablock(partition=ab.Groups(labels), solver=solver)), gradients)
    flat = [np.concatenate([tree["a"].reshape(20, -1), tree["b"]], axis=1) for tree in (updates, gradients)]
    assert step_errors(flat[0], reference.directions(flat[1], reference.groups(labels)))[6:].max() < 1e-3
