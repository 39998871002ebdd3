"""ADA-FD against a dense float64 reference, its identities, and a general convex solver."""

import cvxpy
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.helpers import normal, run, step_errors

both_rules = pytest.mark.parametrize("factory", [ab.ada_fd, ab.ada_fd_dual_averaging])


def decaying(steps, width, seed=0):
    basis = np.linalg.qr(normal(width, width, seed=seed + 1))[0]
    return normal(steps, width, seed=seed) / np.arange(1, width + 1, dtype="f") @ basis


def rows_and_escaped(state):
    sketch = np.asarray(state.sketch, np.float64).reshape(-1, state.sketch.shape[-1])
    return sketch[:, :-1].T, sketch[0, -1] ** 2


def iterates(tx, gradient_at, start, inputs):
    """The parameters after each step, and each step's gradient."""

    def step(carry, item):
        params, state = carry
        gradient = gradient_at(params, item)
        updates, state = tx.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), (params, gradient)

    start = jnp.asarray(start)
    return [np.asarray(x, np.float64) for x in jax.lax.scan(step, (start, tx.init(start)), inputs)[1]]


@pytest.mark.parametrize("options", [{}, {"compensate": True}, {"decay": 0.9}, {"decay": 0.9, "compensate": True}])
def test_matches_the_svd_form(options):
    gradients = decaying(60, 24)
    updates, _ = run(ab.scale_by_ada_fd(6, 0.3, **options), gradients.reshape(60, 4, 6))
    metrics = reference.frequent_directions(gradients, 6, 0.3, **options)
    assert (
        step_errors(updates, [np.linalg.solve(m[0], g) for m, g in zip(metrics, gradients, strict=True)]).max() < 1e-4
    )


@both_rules
@pytest.mark.parametrize(("width", "rank"), [(30, 7), (5, 5), (1, 1)])
def test_is_full_matrix_adagrad_while_the_rank_is_under_the_sketch_size(factory, width, rank):
    gradients = normal(200, rank) @ normal(rank, width, seed=1) / np.float32(width**0.5)
    start = normal(width, seed=2)
    found, _ = iterates(factory(0.3, 8, 0.1), lambda _, gradient: gradient, start, gradients)
    point, total, outer = start.astype(float), 0.0, 0.0
    for gradient, actual in zip(gradients.astype(float), found, strict=True):
        total, outer = total + gradient, outer + np.outer(gradient, gradient)
        inverse = np.linalg.inv(0.1 * np.eye(width) + reference.matrix_root(outer))
        point = point - 0.3 * inverse @ gradient if factory is ab.ada_fd else start - 0.3 * inverse @ total
        np.testing.assert_allclose(actual, point, atol=2e-4)
    assert factory(0.3, 8).init(start).sketch.shape == (width, min(8, width + 1))


@pytest.mark.parametrize("size", [2, 5, 12])
def test_sandwich_trace_identity_and_tail_bound(size):
    gradients = decaying(300, 25)
    rows, escaped = rows_and_escaped(run(ab.scale_by_ada_fd(size), gradients)[1])
    outer = gradients.astype(float).T @ gradients
    lost, spectrum = np.linalg.eigvalsh(outer - rows.T @ rows), np.linalg.eigvalsh(outer)[::-1]
    slack = 2e-5 * spectrum[0]
    assert escaped > 10 * slack
    assert -slack <= lost.min() and lost.max() <= escaped + slack
    assert lost.sum() == pytest.approx(size * escaped, abs=slack * size)
    assert all(escaped <= spectrum[k:].sum() / (size - k) for k in range(size))


def test_basis_stays_orthonormal_for_100_000_steps():
    gradients = decaying(100_000, 12) * np.float32(0.01)
    rows, escaped = rows_and_escaped(run(ab.scale_by_ada_fd(6), gradients)[1])
    basis = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    np.testing.assert_allclose(basis @ basis.T, np.eye(5), atol=1e-5)
    assert np.sum(rows**2) + 6 * escaped == pytest.approx(np.sum(gradients.astype(float) ** 2), rel=1e-2)


@both_rules
def test_regret_bounds(factory):
    size, delta, rate = 5, 0.5, 0.4
    features, best = decaying(400, 15), normal(15, seed=5)
    labels = features @ best
    points, gradients = iterates(
        factory(rate, size, delta), lambda x, row: jnp.sign(row[0] @ x - row[1]) * row[0], 0 * best, (features, labels)
    )
    played = np.concatenate([0 * points[:1], points[:-1]])
    regret = np.abs((features * played).sum(1) - labels).sum()
    *_, shrinks = zip(*reference.frequent_directions(gradients, size), strict=True)
    gamma, drift, root = (
        np.trace(reference.matrix_root(gradients.T @ gradients)),
        np.sqrt(shrinks).sum(),
        sum(shrinks) ** 0.5,
    )

    def largest(rows):
        return np.linalg.norm(rows, axis=1).max()

    if factory is ab.ada_fd:
        bound = (delta * best @ best + (gamma + size * drift) * largest(played - best) ** 2) / (2 * rate)
        bound += 2 * rate * max(1, root / delta) * gamma
    else:
        bound = ((delta + gamma) * best @ best + drift * largest(points) ** 2) / (2 * rate)
        bound += 2 * rate * max(1, (largest(gradients) + root) / delta) * gamma
    assert regret < min(bound, 0.6 * np.abs(labels).sum())


@both_rules
@pytest.mark.parametrize(
    ("l1", "l2", "delta", "compensate"),
    [(0.2, 0, 0.3, False), (0, 0.5, 0.3, False), (0.2, 0.5, 0.3, True), (0.2, 0, 0.02, False)],
)
@pytest.mark.matrix
def test_prox_matches_a_convex_solver(factory, l1, l2, delta, compensate):
    gradients, start, rate = 3 * decaying(12, 20) + 0.3, normal(20, seed=3), 0.7
    tx = factory(rate, 5, delta, l1=l1, l2=l2, compensate=compensate)
    points, _ = iterates(tx, lambda _, gradient: gradient, start, gradients)
    zeros = 0
    for t, (metric, *_) in enumerate(reference.frequent_directions(gradients, 5, delta, compensate), start=1):
        if factory is ab.ada_fd:
            centre, slope, weight = start if t == 1 else points[t - 2], gradients[t - 1], 1
        else:
            centre, slope, weight = start, gradients[:t].sum(0), t
        z = cvxpy.Variable(20)
        linear = slope @ z + weight * (l1 * cvxpy.norm1(z) + l2 * cvxpy.sum_squares(z) / 2)
        distance = cvxpy.sum_squares(reference.matrix_root(metric) @ (z - centre)) / 2
        cvxpy.Problem(cvxpy.Minimize(rate * linear + distance)).solve("CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10)
        np.testing.assert_allclose(points[t - 1], z.value, atol=3e-4 * max(1, np.abs(z.value).max()))
        assert (points[t - 1][np.abs(z.value) < 1e-9] == 0).all()
        zeros += (points[t - 1] == 0).sum()
    assert zeros > 10 if l1 else zeros == 0


def test_flatten_gives_one_sketch_for_the_model():
    gradients = decaying(20, 10)
    tree = {"a": gradients[:, :4].reshape(20, 2, 2), "b": gradients[:, 4:]}
    updates, state = run(optax.flatten(ab.scale_by_ada_fd(4)), tree)
    expected = [
        np.linalg.solve(m[0], g) for m, g in zip(reference.frequent_directions(gradients, 4), gradients, strict=True)
    ]
    assert state.sketch.shape == (10, 4)
    assert step_errors(np.concatenate([updates["a"].reshape(20, 4), updates["b"]], 1), expected).max() < 1e-4


@pytest.mark.parametrize("l1", [0.0, 0.1])
@pytest.mark.parametrize("bad", [np.inf, np.nan, 1e20])
@pytest.mark.matrix
def test_a_wild_gradient_returns_and_stays_in_its_leaf(bad, l1):
    gradients = {"wild": normal(6, 9), "calm": normal(6, 9, seed=1)}
    expected, _ = run(ab.ada_fd(0.1, 4, l1=l1), gradients)
    gradients["wild"][2, 3] = bad
    updates, _ = run(ab.ada_fd(0.1, 4, l1=l1), gradients)
    np.testing.assert_array_equal(updates["calm"], expected["calm"])
    assert (np.isfinite(updates["wild"][2:]).all(axis=1) == np.isfinite(bad)).all()


def test_zero_gradients_change_nothing():
    gradients = np.concatenate([np.zeros((3, 9), "f"), normal(3, 9)])
    updates, _ = run(ab.ada_fd(0.1, 4, compensate=True), gradients)
    assert not updates[:3].any()
    np.testing.assert_array_equal(updates[3:], run(ab.ada_fd(0.1, 4, compensate=True), gradients[3:])[0])


@pytest.mark.parametrize("compensate", [False, True])
def test_a_tiny_delta_does_not_blow_up_the_first_steps(compensate):
    gradients = 10 * normal(10, 500)
    updates, _ = run(ab.scale_by_ada_fd(20, 1e-8, compensate=compensate), gradients)
    np.testing.assert_allclose(np.linalg.norm(updates, axis=1), 1, rtol=2e-3)


def test_memory_is_linear_in_the_leaf():
    tx, params = ab.ada_fd(0.1, 20, l1=0.1), jax.ShapeDtypeStruct((200_000,), jnp.float32)
    compiled = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 20 * 4 * params.size


@pytest.mark.parametrize(
    "options", [{"delta": 0.0}, {"delta": -1.0}, {"sketch_size": 1}, {"l1": -1.0}, {"l2": -1.0}, {"decay": 1.5}]
)
@both_rules
def test_bad_arguments_are_named(factory, options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        factory(0.1, **options)


def test_missing_params_and_another_sketch_size_are_refused():
    params = {"w": jnp.ones(9)}
    for tx in (ab.ada_fd(0.1, l1=0.1), ab.ada_fd_dual_averaging(0.1)):
        with pytest.raises(ValueError, match="`params`"):
            tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match=r"'w' has 4 rows.*`sketch_size` is 5"):
        ab.ada_fd(0.1, 5).update(params, ab.ada_fd(0.1, 4).init(params))


def test_too_large_a_sketch_is_refused():
    with pytest.raises(ValueError, match=r"`sketch_size` is 20000.*'kernel'.*5\.2 GB.*4096"):
        ab.ada_fd(0.1, 20_000).init({"kernel": jnp.zeros((256, 256))})
    assert ab.ada_fd(0.1, 20_000).init(jnp.zeros(9)).sketch.shape == (9, 10)
