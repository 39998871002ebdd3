"""The guard on a block's step, and the arguments and gradients that need it."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.family import every_optimizer, make
from tests.helpers import correlated_inputs, minimize, normal, run, size_ratios, step_errors
from tests.test_edits import adablock, every_form


@dataclasses.dataclass(frozen=True)
class Cholesky(ab.Solver):
    """A user's solver for a leaf that is one block a column. It gives NaN if V is indefinite."""

    name = "cholesky"

    def solve(self, operands, scalars, size, axis, platform):
        index = np.arange(size)
        gap = (index - index[:, None]) % size
        rows, slots = np.where(gap <= size // 2, index[:, None], index), np.minimum(gap, size - gap)
        factor = jnp.linalg.cholesky(jnp.moveaxis(operands.moment[rows, :, slots], 2, 0) * scalars.scale)
        return jnp.linalg.solve(factor, operands.direction.T[..., None])[..., 0].T, operands.peaks


def solve_columns(matrices, directions, solver, peaks=None, **amendments):
    pending = ab.Pending(
        jnp.asarray(directions.T, "f"),
        jnp.ones(()),
        jnp.asarray(np.stack([reference.pack(matrix, 3) for matrix in matrices], 1), "f"),
        jnp.ones(()),
        ab.Blocks(4, 0).layout(directions.T.shape),
        np.dtype("f"),
        **amendments,
    )
    stage = ab.precondition(solver=solver, amsgrad=peaks is not None)
    update, state = stage.update(pending, ab.PreconditionState(peaks))
    return np.asarray(update).T, state.peaks


NEARLY_EQUAL = 0.999 * np.ones((4, 4)) + 0.001 * np.eye(4)
INDEFINITE = 1.5 * np.ones((4, 4)) - 0.5 * np.eye(4)
OVERFLOWED = np.diag([np.inf, 4, 1, 1])
ACROSS = np.array([0.5, -0.5, 0.5, -0.5])


@pytest.mark.parametrize("solver", ["native", "eigh", "portable", Cholesky()], ids=str)
def test_a_long_step_is_cut_back_and_a_block_with_no_solution_takes_adams(solver):
    matrices = [NEARLY_EQUAL] * 3 + [INDEFINITE, OVERFLOWED]
    directions = np.array([0.01, 1, 5, 1, 1])[:, None] * ACROSS
    found, _ = solve_columns(matrices, directions, solver, reach=jnp.array(2.0))
    np.testing.assert_allclose(np.linalg.norm(found[:3], axis=1), [0.01 / 0.001**0.5, 2, 5], rtol=2e-3)
    np.testing.assert_allclose(found[3:], [ACROSS, ACROSS * [0, 0.5, 1, 1]], atol=1e-6)
    np.testing.assert_allclose(found[1] * 2.5, found[2], rtol=1e-3)


@pytest.mark.parametrize("solver", ["native", "eigh", "portable", Cholesky()], ids=str)
def test_shrinkage_lowers_the_correlations(solver):
    found, _ = solve_columns([NEARLY_EQUAL], ACROSS[None], solver, shrinkage=0.1)
    assert np.linalg.norm(found) == pytest.approx((1 - 0.9 * 0.999) ** -0.5, rel=1e-3)


@pytest.mark.parametrize("solver", ["native", "eigh"])
def test_a_block_with_no_solution_keeps_its_peaks_and_its_bounds(solver):
    found, peaks = solve_columns(
        [INDEFINITE, OVERFLOWED], np.stack([ACROSS] * 2), solver, jnp.full((4, 2), 0.1), bounds=(0.25, 5.0)
    )
    np.testing.assert_allclose(found, ACROSS * np.array([[1] * 4, [0.25, 0.5, 1, 1]]), atol=1e-6)
    np.testing.assert_array_equal(peaks, np.float32(0.1))


@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize(
    "maths",
    [
        {},
        {"nesterov": True, "b2": 0.95},
        {"b1": 0.99, "b2": 0.99},
        {"correct": False},
        {"belief": True},
        {"b1": 0, "b2": 0.9, "correct": False},
        {"b1": 0, "b2": None, "correct": False},
        {"b2": None, "correct": False},
    ],
    ids=str,
)
@pytest.mark.matrix
def test_the_guard_leaves_sound_runs_alone(maths, size):
    """The reference has no guard. The columns hold noise, correlated gradients, a steady part, and rare features."""
    noise, shared = normal(300, size, 1), correlated_inputs(300, size, 1)
    gradients = np.concatenate([noise, shared, shared + noise[0], noise * (normal(300, size, 1, seed=5) > 1.3)], -1)
    options = {"bias_correction" if name == "correct" else name: value for name, value in maths.items()}
    found, _ = run(optax.chain(ab.block_moments(block_size=size, **options), ab.precondition()), gradients)
    errors = step_errors(found, reference.directions(gradients, reference.runs((size, 4), size, 0), **maths))
    assert errors.max() < 5e-2  # V is singular, or nearly so, in the early steps.
    assert errors[60:].max() < 3e-3


@every_form
@pytest.mark.matrix
def test_a_first_moment_in_bfloat16_does_not_lengthen_steps(solver, bits):
    noise = normal(500 if solver == "native" else 120, 32, 8)
    spiked = np.where(np.arange(len(noise))[:, None, None] == len(noise) // 5, 1e8 * noise, noise)
    for gradients, least in [(0 * noise + noise[0], 0.9), (noise, 0.9), (spiked, 0.1)]:
        found, expected = (run(adablock(solver, bits, mu_dtype=own), gradients)[0] for own in (jnp.bfloat16, None))
        ratios = size_ratios(found, expected)
        assert least < ratios.min() <= ratios.max() < 1.5


def test_a_network_trains_with_b1_above_b2():
    inputs = np.linspace(-1, 1, 128, dtype="f")[:, None]
    tx = ab.adablock(optax.cosine_decay_schedule(3e-3, 3000), b1=0.99, b2=0.9)

    def loss(layers):
        values = inputs
        for layer in layers[:-1]:
            values = jnp.tanh(values @ layer["kernel"] + layer["bias"])
        return jnp.mean((values @ layers[-1]["kernel"] + layers[-1]["bias"] - np.sin(4 * inputs)) ** 2)

    def final_loss(key):
        layers = [
            {"kernel": jax.random.normal(own, shape) / shape[0] ** 0.5, "bias": jnp.zeros(shape[1])}
            for own, shape in zip(jax.random.split(key, 3), [(1, 32), (32, 32), (32, 1)], strict=True)
        ]
        return loss(minimize(tx, loss, layers, 3000))

    assert jax.lax.map(final_loss, jax.random.split(jax.random.key(0), 4)).max() < 0.05


@every_optimizer
@pytest.mark.matrix
def test_huge_finite_gradients_give_finite_steps_of_the_usual_size(name):
    usual = normal(100, 8, 3)
    one_entry, one_step = usual.copy(), usual.copy()
    one_entry[50, 3, 2] = 1e21
    one_step[20] *= 1e15
    tx = make(name, learning_rate=1.0)
    longest = np.abs(run(tx, usual)[0]).max()
    for gradients in (one_entry, one_step, 0 * usual + 5e18, 1e19 * usual, 5e37 * usual):
        found = np.abs(run(tx, gradients)[0])
        assert np.isfinite(found).all()
        # Clipping turns into SGD, as ADA-FD is outside its sketch. AdaBelief's steps grow on a steady gradient.
        assert re.search("clip|ada_fd|belief", name) or found.max() < max(4, 2 * longest)


@pytest.mark.parametrize("solver", ["native", "eigh", "portable"])
@pytest.mark.matrix
def test_a_block_whose_trace_overflows_goes_on_as_adam(solver):
    steady, noise = np.full((100, 16, 2), 5e18, "f"), 1e17 * normal(3000, 16, 1)
    np.testing.assert_allclose(run(ab.adablock(-1.0, b2=0.95, solver=solver), steady)[0], 1, rtol=1e-4)
    found, expected = (run(tx, noise)[0] for tx in (ab.block_adagrad(1.0, solver=solver), optax.adagrad(1.0)))
    np.testing.assert_allclose(found[-100:], expected[-100:], atol=1e-6)
    assert np.isfinite(found).all()


@pytest.mark.parametrize("options", [{}, {"compensate": True}, {"delta": 1e-8}], ids=str)
@pytest.mark.matrix
def test_a_sketch_takes_steps_of_the_usual_size_at_and_after_any_spike(options):
    tx = ab.ada_fd(1.0, **options)
    for factor in (1e12, 3e13, 1e14, 1e15, 1e18, 1e25, 1e37):
        for where in (20, (20, 3), slice(20, 23), 0, (0, 3)):
            gradients = normal(60, 16)
            gradients[where] *= factor
            lengths = np.linalg.norm(np.float64(run(tx, gradients)[0]), axis=1)
            assert 0.1 < lengths.min() <= lengths.max() < 1.5


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"block_size": 10**6}, (4096, 1024), "blocks of 4,096 weights.* 34,376,515,584 bytes"),
        ({"partition": ab.Full()}, (128, 128), "blocks of 16,384 weights.* 536,936,448 bytes"),
    ],
)
def test_sizes_that_cannot_work_are_refused_at_once(options, shape, message):
    params = {"kernel": jax.ShapeDtypeStruct(shape, jnp.float32)}
    with pytest.raises(ValueError, match=f"'kernel'.*{message}.*block_size=32"):
        jax.eval_shape(ab.adablock(1.0, **options).init, params)
    assert "kernel" in str(ab.describe(params, **options))


def test_a_huge_leaf_of_ordinary_blocks_is_not_refused():
    params = {"kernel": jax.ShapeDtypeStruct((64, 8192, 8192), jnp.float32)}
    state = jax.eval_shape(ab.adablock(1.0, partition=ab.Blocks(128, 1)).init, params)
    assert state[0].nu["kernel"].shape == (64, 8192, 8192, 65)
