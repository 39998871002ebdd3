"""The pending value, spectrum clipping, the layer mask and orthogonalization."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.family import tree
from tests.helpers import both_solvers, normal, relative, run, step_errors


@pytest.mark.parametrize(
    "stage",
    [
        optax.scale(2.0),
        optax.clip(1.0),
        optax.clip_by_global_norm(1.0),
        optax.add_decayed_weights(0.1),
        optax.trace(0.9),
        optax.scale_by_adam(),
        optax.scale_by_schedule(lambda _: 1.0),
        optax.zero_nans(),
        optax.centralize(),
        optax.scale_by_sign(),
        optax.scale_by_trust_ratio(),
        optax.stateless(lambda updates, params: optax.apply_updates(params, updates)),
        optax.stateless(jax.jit(lambda updates, params: updates)),
        ab.block_moments(),
    ],
)
def test_a_pending_update_cannot_be_used(stage):
    tx = optax.chain(ab.block_moments(), stage, ab.precondition())
    with pytest.raises(TypeError, match=r"add precondition\(\) first"):
        tx.update(tree(), tx.init(tree()), tree())


@pytest.mark.parametrize("stage", [ab.precondition(), ab.clip_spectrum(0, 1), ab.random_layer_mask()])
def test_later_stages_need_block_moments(stage):
    with pytest.raises(TypeError, match=r"'bias'.*needs block_moments"):
        stage.update(tree(), stage.init(tree()))


def test_clip_and_mask_commute_and_share_one_solve():
    gradients, middle = (
        [normal(10, 8, 3, seed=n) for n in range(2)],
        (ab.clip_spectrum(0.8, 1.2), ab.random_layer_mask(1)),
    )
    results = []
    for stages in (middle, middle[::-1]):
        tx = optax.chain(ab.block_moments(block_size=4), *stages, ab.precondition(solver="native"))
        results.append(run(tx, gradients)[0])
        params = [x[0] for x in gradients]
        compiled = jax.jit(tx.update).lower(params, tx.init(params)).compile().as_text()
        assert compiled.count('custom_call_target="adablock_solve"') == 4  # Each leaf's update of V, and its solve.
        assert compiled.count(" conditional(") == 2
    chex.assert_trees_all_equal(*relative(*results))


def test_diagonal_clipping_has_adabounds_bounds():
    gradients = normal(50, 7) * np.geomspace(0.01, 100, 7, dtype="f")
    found, _ = run(ab.adablock_clip(0.01, gamma=0.05, partition=ab.Diagonal()), gradients)
    m = v = 0
    for t, g in enumerate(gradients.astype(float), start=1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        rate = np.clip(0.01 / (np.sqrt(v / (1 - 0.999**t)) + 1e-8), 0.1 - 0.1 / (0.05 * t + 1), 0.1 + 0.1 / (0.05 * t))
        np.testing.assert_allclose(found[t - 1], -rate * m / (1 - 0.9**t), rtol=2e-4)


@both_solvers
def test_clipping_ends_as_momentum_sgd(solver):
    gradients = normal(200, 8, 3)
    found, _ = run(ab.adablock_clip(1e-3, final_learning_rate=0.5, gamma=100.0, block_size=4, solver=solver), gradients)
    assert step_errors(found, run(optax.sgd(0.5 * (1 - 0.9), momentum=0.9), gradients)[0])[100:].max() < 1e-3


@pytest.mark.parametrize("wrap", [lambda factory: factory, optax.inject_hyperparams], ids=["plain", "injected"])
def test_the_bounds_follow_the_schedule(wrap):
    schedule, gradients = optax.warmup_cosine_decay_schedule(0.0, 0.01, 10, 40), normal(40, 8, 3)
    with pytest.raises(ValueError, match="`base_learning_rate`"):
        wrap(ab.adablock_clip)(schedule).init(gradients[0])
    found, _ = run(
        wrap(ab.adablock_clip)(schedule, base_learning_rate=0.01, gamma=0.5, partition=ab.fan_in(4)), gradients
    )
    expected = reference.directions(
        gradients, reference.runs((8, 3), 4, 0), bounds=lambda t: (10 - 10 / (0.5 * t + 1), 10 + 10 / (0.5 * t))
    )
    assert not found[0].any()
    assert step_errors(found[1:], (-schedule(np.arange(40))[:, None, None] * expected)[1:]).max() < 1e-3


def selections(num_layers, steps, seed=0, state=None):
    """Which of five matrices get the block update. On a constant gradient its entries are ½, and Adam's are 1."""
    gradients = {"matrices": [np.ones((steps, 4, 1), "f")] * 5, "vector": np.ones((steps, 4), "f")}
    updates, state = run(ab.radablock(1.0, num_layers=num_layers, seed=seed), gradients, state)
    return np.stack([update[:, 0, 0] > -0.75 for update in updates["matrices"]], 1), state


def test_the_mask_draws_exactly_and_uniformly():
    chosen, _ = selections(2, 2000)
    assert (chosen.sum(1) == 2).all()
    counts = [chosen[:, pair].all(1).sum() for pair in itertools.combinations(range(5), 2)]
    assert sum((count - 200) ** 2 / 200 for count in counts) < 27.9  # χ² with 9 degrees, at p = 0.001.
    first, state = selections(2, 20)
    np.testing.assert_array_equal(np.concatenate([first, selections(2, 20, state=state)[0]]), chosen[:40])
    assert (selections(2, 20, seed=1)[0] != first).any()
    assert selections(9, 20)[0].all()


@both_solvers
def test_unselected_leaves_take_adams_step_and_still_update_v(solver):
    gradients = [normal(30, 4, 2, seed=n) for n in range(5)]
    found, _ = run(ab.radablock(-1.0, solver=solver), gradients)
    for update, gradient, chosen in zip(found, gradients, selections(2, 30)[0].T, strict=True):
        expected = reference.directions(gradient, reference.runs((4, 2), 4, 0), selected=lambda t, c=chosen: c[t - 1])
        assert step_errors(update, expected)[6:].max() < 1e-3


def test_mu_dtype_sets_only_the_first_moment():
    moments = run(ab.adablock(0.1, mu_dtype=jnp.bfloat16), normal(2, 4, 3))[1][0]
    assert (moments.mu.dtype, moments.nu.dtype) == (jnp.bfloat16, jnp.float32)
