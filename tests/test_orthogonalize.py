"""`orthogonalize`, `add_slow_momentum`, and `adablock_muon`, which chains them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

import adablock_optax as ab
from tests import reference
from tests.family import make, take_steps, tree
from tests.helpers import both_solvers, normal, relative, run, step_errors
from tests.reference import newton_schulz


@both_solvers
def test_adablock_muon_orthogonalizes_the_chosen_leaves(solver):
    gradients = {"conv": normal(14, 2, 4, 3), "head": normal(14, 4, 3, seed=1)}
    numbers = {"conv": MuonDimensionNumbers((0, 1), 2), "head": None}
    tx = ab.adablock_muon(1.0, weight_decay=0.1, block_size=4, solver=solver, muon_weight_dimension_numbers=numbers)
    found, _ = run(tx, gradients)
    plain = {
        k: reference.directions(g, reference.runs(g.shape[1:], 4, -2), nesterov=True) for k, g in gradients.items()
    }
    expected = np.array([0.2 * 8**0.5 * newton_schulz(x.reshape(8, 3)) for x in plain["conv"]])
    assert step_errors(found["conv"], -expected - 0.1)[8:].max() < 1e-3
    assert step_errors(found["head"], -plain["head"] - 0.1)[8:].max() < 1e-3


def test_bad_dimension_numbers_name_the_leaf():
    tx = ab.adablock_muon(1.0, muon_weight_dimension_numbers=MuonDimensionNumbers())
    with pytest.raises(ValueError, match=r"`muon_weight_dimension_numbers`.*'bias'"):
        jax.eval_shape(tx.update, tree(), tx.init(tree()))


def rms(matrix):
    return np.sqrt(np.mean(np.square(matrix, dtype=float)))


def with_slow_momentum(updates, decay):
    """The sum over earlier steps, written out."""
    age = np.subtract.outer(np.arange(len(updates)), np.arange(len(updates)))
    return updates + np.tensordot(np.tril((1 - decay) * decay**age), updates, 1)


def test_after_a_momentum_it_is_optaxs_muon():
    gradients = normal(5, 6, 10)
    ours = optax.chain(optax.trace(0.9), ab.orthogonalize(consistent_rms=0.3), optax.scale(-1))
    theirs = optax.contrib.muon(1.0, beta=0.9, nesterov=False, consistent_rms=0.3)
    chex.assert_trees_all_close(*relative(run(ours, gradients)[0], run(theirs, gradients)[0]), rtol=0, atol=1e-4)


def test_exact_rms_scales_each_layer_of_a_stack_apart():
    stack = normal(8, 2, 12)
    stack[:4, 0] *= 1e-4  # Five steps leave half of this layer's singular values near 0.
    axes = ab.Axes({"stack": ab.Matrix(inputs=0, outputs=2, stack=1), "table": ab.Lookup()})
    updates = {"stack": stack, "table": normal(5, 3)}
    found, _ = ab.orthogonalize(axes=axes, exact_rms=True).update(updates, optax.EmptyState())
    for layer in range(2):
        unit = newton_schulz(stack[:, layer].astype(float))
        chex.assert_trees_all_close(*relative(found["stack"][:, layer], 0.2 * unit / rms(unit)), rtol=0, atol=1e-3)
    chex.assert_trees_all_equal(*relative(found["table"], updates["table"]))


@pytest.mark.parametrize("size", [1.0, 1e-14, 0.0])
def test_exact_rms_stretches_a_matrix_of_low_rank_four_times_at_most(size):
    update = size * np.outer(normal(64), normal(64, seed=1))
    plain, exact = (ab.orthogonalize(exact_rms=flag).update(update, optax.EmptyState())[0] for flag in (False, True))
    chex.assert_trees_all_close(*relative(exact, 4 * plain), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-7)])
def test_the_slow_momentum_against_its_sum(dtype, tolerance):
    updates = jnp.asarray(1 + normal(600, 3), dtype)  # An average kept in bfloat16 would stall at this decay.
    found, state = run(ab.add_slow_momentum(0.999), updates)
    assert (found.dtype, state.average.dtype) == (dtype, "float32")
    chex.assert_trees_all_close(
        *relative(found, with_slow_momentum(np.asarray(updates, float), 0.999)), rtol=0, atol=tolerance
    )


def test_exact_rms_and_slow_decay_against_float64():
    gradients = {"hidden": normal(14, 8, 3), "head": normal(14, 4, 3, seed=1)}
    axes = ab.Axes({"hidden": ab.Matrix(0, 1), "head": ab.Matrix(0, 1, head=True)})
    found, _ = run(ab.adablock_muon(1.0, block_size=4, axes=axes, exact_rms=True, slow_decay=0.8), gradients)
    plain = {k: reference.directions(g, reference.runs(g.shape[1:], 4, 0), nesterov=True) for k, g in gradients.items()}
    units = [newton_schulz(x) for x in with_slow_momentum(plain["hidden"], 0.8)]
    assert step_errors(found["hidden"], [-0.2 * unit / rms(unit) for unit in units])[8:].max() < 1e-3
    assert step_errors(found["head"], -with_slow_momentum(plain["head"], 0.8))[8:].max() < 1e-3


def test_migrate_starts_a_slow_momentum_at_zero_and_keeps_one_that_runs():
    slow, name = make("adablock_muon with slow momentum"), "average"
    params, without = take_steps(make("adablock_muon"), tree(), [1, 2])
    state = ab.migrate(without, slow.init(params), old=ab.fan_in(4), new=ab.fan_in(4))
    assert not optax.tree.get(state, name)["kernel"].any()
    chex.assert_trees_all_close(*relative(state[0].nu, without[0].nu), rtol=0, atol=1e-5)
    params, state = take_steps(slow, params, [3], state)
    narrower = make("adablock_muon with slow momentum", partition=ab.fan_in(2)).init(params)
    moved = ab.migrate(state, narrower, old=ab.fan_in(4), new=ab.fan_in(2))
    assert optax.tree.get(state, name)["kernel"].all()
    chex.assert_trees_all_equal(*relative(optax.tree.get(moved, name), optax.tree.get(state, name)))


def test_exact_rms_and_slow_decay_can_be_injected():
    options = {"exact_rms": True, "slow_decay": 0.9}
    injected = optax.inject_hyperparams(ab.adablock_muon)(0.1, **options)
    jitted = optax.GradientTransformation(injected.init, jax.jit(injected.update))
    chex.assert_trees_all_close(
        *relative(*(take_steps(tx, tree(), [1, 2])[0] for tx in (jitted, ab.adablock_muon(0.1, **options)))),
        rtol=0,
        atol=1e-2,
    )


@pytest.mark.parametrize("stage", [ab.orthogonalize, ab.add_slow_momentum])
def test_a_pending_update_is_refused_by_name(stage):
    tx = optax.chain(ab.block_moments(), stage(), ab.precondition())
    with pytest.raises(TypeError, match=rf"{stage.__name__} got a pending update for 'bias': add precondition"):
        jax.eval_shape(tx.update, tree(), tx.init(tree()))


@pytest.mark.parametrize(
    ("make_it", "argument"),
    [
        (lambda: ab.add_slow_momentum(1.0), "decay"),
        (lambda: ab.adablock_muon(0.1, slow_decay=-0.1), "slow_decay"),
        (lambda: ab.orthogonalize(consistent_rms=0), "consistent_rms"),
    ],
)
def test_a_bad_argument_is_named(make_it, argument):
    with pytest.raises(ValueError, match=f"`{argument}`"):
        make_it()
