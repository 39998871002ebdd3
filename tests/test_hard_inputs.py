"""Raw features, spikes, rounded checkpoints and long sums: what Adam survives."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.family import every_optimizer, make, take_steps, tree
from tests.helpers import both_solvers, every_solver, normal, relative, run, step_errors

SCALES = np.array([1e4, 1, 1, 0.3, 1e-3, 1, 0, 30], "f")[:, None]


def regression_loss(tx, scale):
    """y is the sum of 8 features plus noise of 0.1, so the best loss is 0.01. The first feature is given scaled."""
    features = normal(4000, 64, 8)
    targets = features.sum(-1, keepdims=True) + 0.1 * normal(4000, 64, 1, seed=1)
    features[..., 0] *= scale

    def step(carry, batch):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((batch[0] @ w - batch[1]) ** 2))(carry[0])
        updates, state = tx.update(gradient, carry[1], carry[0])
        return (carry[0] + updates, state), loss

    start = jnp.zeros((8, 1))
    return jax.lax.scan(step, (start, tx.init(start)), (features, targets))[1][-20:].mean()


@both_solvers
@pytest.mark.parametrize("scale", [1e4, 1e5])
def test_a_regression_with_one_raw_feature(solver, scale):
    rate = optax.cosine_decay_schedule(0.01, 4000)
    assert regression_loss(ab.adablockw(rate, solver=solver), scale) < 1.2 * regression_loss(optax.adamw(rate), scale)


@both_solvers
@pytest.mark.parametrize("name", ["adablock", "adablock_clip", "block_amsgrad", "block_adagrad", "block_adabelief"])
@pytest.mark.matrix
def test_a_spike_in_one_coordinate_leaves_the_others_their_steps(name, solver):
    calm = normal(400, 4, 20)
    spiked = calm.copy()
    spiked[100, 0] = 1e8
    found, expected = (run(make(name, solver), gradients)[0][150:, 1:] for gradients in (spiked, calm))
    assert 0.8 < found.std() / expected.std() < 1.2


@both_solvers
@pytest.mark.parametrize("eps", [0.0, 1e-8, 1e-3, 1.0, 1e3])
@pytest.mark.parametrize("bounds", [None, (0.0, 2.0), (0.01, 50.0), (3.0, 3.0)])
@pytest.mark.matrix
def test_uncorrelated_coordinates_of_any_size_get_adams_step(solver, eps, bounds):
    scales = np.array([1e4, 1, 1e-3, 30, 1e-7, 1e3])
    gradients = (np.eye(6) * scales)[..., None].astype("f")  # One coordinate at a time, so that V stays diagonal.
    moments = ab.block_moments(0.9, None, bias_correction=False)
    stages = moments, *([ab.clip_spectrum(*bounds)] if bounds else []), ab.precondition(eps, solver=solver)
    momentum = 0.1 * 0.9 ** np.arange(6)[::-1] * scales
    expected = np.clip(1 / (scales + eps), *(bounds or (0, np.inf))) * momentum
    np.testing.assert_allclose(run(optax.chain(*stages), gradients)[0][-1, :, 0], expected, rtol=1e-2)


@every_solver
@pytest.mark.parametrize(
    ("eps", "bounds", "amsgrad"), [(1e-8, None, False), (1.0, None, True), (1e-8, (1e-3, 2.0), False)]
)
def test_lifted_blocks_match_the_reference(solver, eps, bounds, amsgrad):
    """Lifted eigenvalues are 256 machine epsilons of the trace, so float32 knows them to 0.4%."""
    gradients, clip = normal(80, 8, 5) * SCALES, [ab.clip_spectrum(*bounds)] if bounds else []
    updates, _ = run(
        optax.chain(ab.block_moments(), *clip, ab.precondition(eps, solver=solver, amsgrad=amsgrad)), gradients
    )
    maths = {"eps": eps, "amsgrad": amsgrad, "bounds": lambda t: bounds or (0, np.inf)}
    assert (
        step_errors(updates, reference.directions(gradients, reference.runs((8, 5), 8, 0), **maths))[30:].max() < 5e-3
    )


@both_solvers
@pytest.mark.parametrize("bounds", [(1e-3, 2.0), (0.1, 0.2), (0.0, 0.05)])
def test_bounds_hold_in_the_original_coordinates(solver, bounds):
    """Each column of the leaf has the same V and one unit vector as m, so the update is the preconditioner."""
    history = (normal(40, 6) + 3 * normal(40, 1, seed=1)) * np.array([1e4, 1, 1, 0.3, 30, 1e-2])
    tx = optax.chain(
        ab.block_moments(0.5, None, bias_correction=False), ab.clip_spectrum(*bounds), ab.precondition(solver=solver)
    )
    first, *rest = tx.init(jnp.eye(6))
    nu = jnp.asarray(np.repeat(reference.pack(history.T @ history / 40, 4)[:, None], 6, 1), jnp.float32)
    preconditioner, _ = tx.update(jnp.zeros((6, 6)), (first._replace(mu=2 * jnp.eye(6), nu=nu), *rest))
    gains = np.linalg.svd(np.asarray(preconditioner, float), compute_uv=False)
    assert 0.999 * bounds[0] <= gains.min() <= gains.max() <= 1.001 * bounds[1]


@pytest.mark.parametrize("name", ["adablock", "block_amsgrad", "adablock_clip"])
@pytest.mark.matrix
def test_the_derivative_of_a_lifted_block(name, x64):
    scales, tx = np.array([1e9, 1, 3, 1e8])[:, None], make(name, eps=0.1)
    gradients, direction, weights = (normal(9, 4, 1, seed=seed).astype(float) for seed in range(3))

    @jax.jit
    @jax.value_and_grad
    def function(gradients):
        _, updates = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(gradients[0]), gradients * scales)
        return jnp.vdot(updates[6:], weights[6:])

    difference = (function(gradients + 1e-4 * direction)[0] - function(gradients - 1e-4 * direction)[0]) / 2e-4
    assert np.sum(function(gradients)[1] * direction) == pytest.approx(float(difference), rel=1e-2)


@pytest.mark.parametrize(("width", "rows", "compensate"), [(16, 20, False), (64, 8, False), (64, 40, True)])
@pytest.mark.matrix
def test_a_sketch_after_a_spike_or_beside_a_raw_feature(width, rows, compensate):
    cases = [((50,), 1e5), ((50,), 1e8), ((50, 3), 1e8), ((slice(None), 3), 1e4)]
    tx = ab.scale_by_ada_fd(rows, compensate=compensate)
    for where, factor in cases:
        gradients = normal(300, width)
        gradients[where] *= factor
        # The reference takes the root of S's Gram matrix, which even in float64 needs a spike to be smaller.
        milder = gradients.astype(float)
        milder[where] *= min(1, 1e5 / factor)
        metrics = [metric for metric, *_ in reference.frequent_directions(milder, rows, compensate=compensate)]
        expected = np.linalg.solve(metrics, milder[..., None])[..., 0]
        assert step_errors(run(tx, gradients)[0], expected)[-20:].max() < 1e-2


def rounded(state, back):
    def cast(x):
        return x.astype(jnp.bfloat16).astype(back) if x.dtype == jnp.float32 else x

    return jax.tree.map(cast, state)


@pytest.mark.parametrize(
    ("solver", "name"), [("native", "adablock"), ("native", "block_amsgrad"), ("eigh", "adablock")]
)
def test_steps_stay_short_after_a_checkpoint_was_rounded_to_bfloat16(solver, name):
    tx = getattr(ab, name)(1.0, solver=solver)
    for rank, noise in [(1, 0.01), (1, 0.03), (4, 0.01), (15, 0.001)]:
        shared = np.einsum("ctk,cki->tic", normal(20, 130, rank), normal(20, rank, 16, seed=1))
        gradients = shared + noise * normal(130, 16, 20, seed=2)
        _, state = run(tx, gradients[:100])
        found, exact = (run(tx, gradients[100:], own)[0] for own in (rounded(state, jnp.float32), state))
        ratios = np.linalg.norm(found, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
        assert 0.15 < ratios.min() <= ratios.max() < 2


@every_optimizer
@pytest.mark.matrix
def test_a_state_left_in_bfloat16_is_widened(name):
    params, state = take_steps(make(name), tree(), [1, 2])
    found, expected = (take_steps(make(name), params, [3], rounded(state, back)) for back in ("bfloat16", "float32"))
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    chex.assert_trees_all_equal(*relative(found, expected))


@pytest.mark.parametrize(("solver", "b1"), [("native", None), ("eigh", 0.9)], ids=["adagrad", "adafom"])
def test_a_float32_sum_of_a_million_steps_drifts_by_under_2_percent(solver, b1):
    root = reference.matrix_root(reference.with_spectrum(np.random.default_rng(0), np.geomspace(1e-4, 1, 16)))
    gradients = (normal(10**6, 16) @ root).astype("f")
    moments = ab.block_moments(b1, None, partition=ab.Full(), bias_correction=False, solver=solver)
    tx = optax.chain(moments, ab.precondition(solver=solver))
    summed = jax.lax.scan(lambda s, g: (tx.update(g, s)[1], None), tx.init(gradients[0]), gradients[:-50])[0]
    updates, exact = run(tx, gradients[-50:], summed)[0], gradients.astype(float)
    weights = 1.0 * (np.arange(500) == 0) if b1 is None else (1 - b1) * b1 ** np.arange(500)
    directions = np.array([weights[::-1] @ exact[end - 500 : end] for end in range(10**6 - 49, 10**6 + 1)])
    expected = np.linalg.solve(reference.matrix_root(exact.T @ exact), directions.T).T
    assert step_errors(updates, expected).max() < 0.02
