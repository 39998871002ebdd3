"""A rotated optimizer is right wherever Adam is: on hard gradients, in long runs, and from edited states."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from adablock_optax._src.rotation import products
from tests.family import both_aliases, make
from tests.helpers import bases_of, correlated, normal, run, size_ratios
from tests.test_edits import EDITS, edited, stream


def assert_orthonormal(state):
    """A long turn leaves an error of up to 2%, which the next one takes back."""
    basis = bases_of(state[0], "outputs", 6)
    np.testing.assert_allclose(basis.T @ basis, np.eye(6), rtol=0, atol=0.02)


@functools.cache
def alias(name, **options):
    """One object for each set of arguments, so that its compiled steps are shared."""
    return make(name, None, 1.0, **options)


def rms(updates):
    return np.sqrt(np.mean(np.asarray(updates, float) ** 2, axis=(-2, -1)))


@both_aliases
def test_zero_gradients_give_zero_steps_and_then_training_starts(name):
    tx, gradients = alias(name), correlated(40)
    found, state = run(tx, 0 * gradients)
    assert not found.any()
    found, state = run(tx, gradients, state)
    assert_orthonormal(state)
    assert 0.7 < np.median(size_ratios(found, run(tx, gradients)[0])[20:]) < 1.4


@both_aliases
def test_a_unit_that_never_has_a_gradient_never_moves(name):
    gradients = correlated(40)
    gradients[:, 3], gradients[:, :, 2] = 0, 0
    found, _ = run(alias(name), gradients)
    assert not found[:, 3].any()
    assert not found[:, :, 2].any()


@both_aliases
@pytest.mark.parametrize("kind", ["equal entries", "rank 1", "softmax", "tiny", "huge"])
def test_singular_and_extreme_gradients_give_sane_steps(name, kind):
    usual = correlated(40)
    gradients = {
        "equal entries": np.ones_like(usual),
        "rank 1": normal(40, 1, 1) * np.outer(normal(8), normal(6, seed=1)),
        "softmax": usual - usual.mean(-1, keepdims=True),
        "tiny": 1e-30 * usual,
        "huge": 1e37 * usual,
    }[kind]
    found, _ = run(alias(name), gradients)
    assert rms(found).max() < 2
    if kind not in ("tiny", "huge"):  # Adam takes no steps on those either.
        assert np.sum(found * gradients) < 0


@both_aliases
@pytest.mark.parametrize("size", [1e3, 1e8, 1e30])
def test_steps_stay_sane_at_a_spike_and_recover(name, size):
    tx, gradients = alias(name, b2=0.9), correlated(300)
    usual, _ = run(tx, gradients)
    gradients[20, 1, 2] = size
    found, state = run(tx, gradients)
    assert_orthonormal(state)
    assert rms(found).max() < 2
    assert 0.8 < np.median(size_ratios(found, usual)[-20:]) < 1.25


@both_aliases
@pytest.mark.parametrize("size", [1e4, 1e30])
@pytest.mark.parametrize(
    "where", [np.s_[0, 1, 2], np.s_[0, :, 2], np.s_[:3, 1]], ids=["one weight", "an output", "an input, three times"]
)
@pytest.mark.parametrize("idle_steps", [0, 1], ids=["at once", "behind a layer of zeros"])
def test_a_spike_in_the_first_gradients_leaves_the_later_steps_their_size(name, size, where, idle_steps):
    tx, gradients = alias(name, b2=0.9), correlated(300)
    gradients[:idle_steps] = 0
    usual, _ = run(tx, gradients)
    gradients[idle_steps:][where] = size
    ratios = size_ratios(run(tx, gradients)[0][20:100], usual[20:100])
    assert 0.75 < np.median(ratios.reshape(4, -1), 1).min() <= np.median(ratios.reshape(4, -1), 1).max() < 1.25


@both_aliases
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_entry_that_is_not_finite_spoils_only_its_own_weight(name, value):
    gradients = correlated(40)
    gradients[20, 1, 2] = value
    found, state = run(alias(name), gradients)
    assert_orthonormal(state)
    assert np.argwhere(~np.isfinite(found)).tolist() == [[20, 1, 2]]
    assert np.isnan(found[20, 1, 2])  # As Adam's is, so that `optax.zero_nans` catches it.


@both_aliases
def test_a_tiny_first_gradient_does_not_hold_back_the_next_ones(name):
    tx, gradients = alias(name), correlated(7)
    gradients[0] *= 1e-30
    found, after_zeros = (run(tx, own)[0][1:] for own in (gradients, gradients * (np.arange(7) > 0)[:, None, None]))
    assert size_ratios(found, after_zeros).min() > 0.7


@pytest.mark.parametrize("size", [8, 32])
def test_a_turn_does_not_lengthen_the_steps_while_the_blocks_are_singular(size):
    aliases, gradients = (ab.rotated_adablock, ab.adablock), correlated(3 * size, 64, 32)
    found, plain = (run(alias(1.0, 0.95, 0.9, block_size=size, nesterov=True), gradients)[0] for alias in aliases)
    assert size_ratios(found, plain).max() < 1.5


@both_aliases
@pytest.mark.parametrize("size", [1e-4, 1e-2, 30])
@pytest.mark.parametrize("edit", ["zeroed", "bases zeroed", "bfloat16", "float16"])
def test_steps_from_an_edited_state_are_of_the_usual_size(name, edit, size):
    """In float16, the variances of the smallest gradients underflow, as Adam's do."""
    tx, (before, after) = alias(name), np.split(np.float32(size) * correlated(120), [100])
    _, state = run(tx, before)
    if edit == "zeroed":
        state = optax.tree.zeros_like(state)
    elif edit == "bases zeroed":
        state = optax.tree.set(state, outputs=optax.tree.zeros_like(state[0].outputs))
    else:
        state = jax.tree.map(lambda x: x.astype(edit).astype(x.dtype) if x.ndim else x, state)
    found, state = run(tx, after, state)
    assert_orthonormal(state)
    assert 0.03 < rms(found).min() <= rms(found).max() < 1.5


def of_low_rank(rng, gradients):
    """The gradients within a few directions of each side, and perhaps within others from some step on."""

    def projector(length):
        directions = np.linalg.qr(rng.normal(size=(length, rng.integers(1, 4))))[0]
        return directions @ directions.T

    parts = np.split(gradients, [rng.integers(2 * len(gradients))])
    return np.float32(np.concatenate([projector(part.shape[1]) @ part @ projector(part.shape[2]) for part in parts]))


@pytest.mark.parametrize(
    ("name", "options"),
    [("rotated_adablock", {}), ("rotated_adam", {}), ("rotated_adam", {"tilt": 0.5})],
    ids=["rotated_adablock", "rotated_adam", "tilted"],
)
@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.matrix
def test_every_step_is_bounded_whatever_the_gradients_decays_and_edits(name, options, every):
    """The bound of docs/maths.md on a rotated step."""
    rng, shape, steps = np.random.default_rng(every), (12, 7), 120

    @jax.jit
    def go_on(b1, b2, state, gradients):
        tx = make(name, None, 1.0, b1=b1, b2=b2, every=every, nesterov=False, **options)
        return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], state, gradients)

    for edit_name, edit in [*EDITS.items()] * 6:
        b1, b2 = rng.choice([0, 0.5, 0.9, 0.99]), rng.choice([0.5, 0.9, 0.99, 0.999])
        gradients = stream(rng, 2 * steps, shape)
        gradients = of_low_rank(rng, gradients) if rng.random() < 0.7 else gradients
        state, before = go_on(b1, b2, make(name).init(gradients[0]), gradients[:steps])
        seed = rng.integers(2**32)
        with np.errstate(all="ignore"):
            state = edited(state, lambda x, edit=edit, seed=seed: edit(x, np.random.default_rng(seed)))
        found = np.concatenate([before, go_on(b1, b2, state, gradients[steps:])[1]])

        t = np.arange(1, 2 * steps + 1)
        second = np.where(t > 1, (1 - b2 ** (t - 1)), np.inf)
        bound = np.sqrt((1 - b2**t) * (b1**2 / (b2 * second) + (1 - b1) ** 2 / (1 - b2))) / (1 - b1**t)
        if name == "rotated_adablock":  # A block of 4 may go as far as its guard allows.
            bound = np.maximum(bound, (1 + np.sqrt(4) + 8) / np.sqrt(4))
        if np.abs(gradients).max() < 1e18:  # Beyond that, Adam's own V overflows.
            assert np.isfinite(found).all(), edit_name
        assert not (rms(found) > 1.1 * bound).any(), edit_name


def regression(tx, inputs, weights, steps=20_000, noise=0.1):
    """Fits 16 outputs on batches of 32. `weights(step)` weighs each output's loss. Gives 20 kernels and the truth."""
    truth = normal(inputs.shape[1], 16, seed=5) / np.float32(inputs.shape[1] ** 0.5)
    inputs, targets = jnp.asarray(inputs), jnp.asarray(inputs @ truth + noise * normal(len(inputs), 16, seed=6))

    def step(carry, index):
        kernel, state = carry
        rows = jax.random.randint(jax.random.key(index), (32,), 0, len(inputs))
        gradient = jax.grad(lambda w: jnp.mean(weights(index) * (inputs[rows] @ w - targets[rows]) ** 2))(kernel)
        update, state = tx.update(gradient, state)
        return (kernel + update, state), None

    def stretch(carry, indices):
        carry, _ = jax.lax.scan(step, carry, indices)
        return carry, carry[0]

    start = jnp.zeros_like(truth)
    return np.float64(jax.lax.scan(stretch, (start, tx.init(start)), jnp.arange(steps).reshape(20, -1))[1]), truth


@both_aliases
@pytest.mark.matrix
def test_an_output_that_leaves_the_loss_stays_where_it_is(name):
    kernels, truth = regression(
        getattr(ab, name)(0.01), normal(512, 32), lambda step: (jnp.arange(16) != 3) | (step < 2000), steps=8000
    )
    np.testing.assert_array_equal(kernels[-1, :, 3], kernels[4, :, 3])
    assert np.abs(kernels[-1] - truth).max() < 0.1


@both_aliases
@pytest.mark.matrix
def test_outputs_train_beside_others_that_weigh_ten_billion_times_more(name):
    tx, weights = getattr(ab, name)(optax.cosine_decay_schedule(0.01, 4000)), jnp.tile(jnp.array([1, 1e10]), 8)
    kernels, truth = regression(tx, normal(512, 32), lambda step: weights, steps=4000, noise=0)
    assert np.abs(kernels[-1] - truth).max() < 1e-3


@pytest.fixture(params=[None, 10, 7], ids=["float32", "TF32", "bfloat16"])
def rounded_products(request, monkeypatch):
    """A CPU does not round a product's operands, so this keeps as many bits of their mantissas as a card does."""

    class Rounding:
        def __getattr__(self, name):
            return getattr(jnp, name)

        def einsum(self, subscripts, *operands, precision):
            if request.param and precision != "highest":
                operands = (jax.lax.reduce_precision(x, 8, request.param) for x in operands)
            return jnp.einsum(subscripts, *operands)

    monkeypatch.setattr(products, "jnp", Rounding())
    if request.param:
        monkeypatch.setattr(products, "platform_dependent", lambda operand, cpu, default: default(operand))
    monkeypatch.setattr(products.Products, "__eq__", object.__eq__)  # So that no compiled step is used again.
    return request.param


@both_aliases
@pytest.mark.parametrize("features", ["of rank 8", "more than samples"])
@pytest.mark.matrix
def test_weights_do_not_drift_along_directions_that_have_no_gradient(name, features, rounded_products):
    inputs = normal(512, 8) @ normal(8, 64, seed=1) / np.float32(8**0.5) if features == "of rank 8" else normal(16, 64)
    unseen = np.linalg.svd(np.float64(inputs))[2][np.linalg.matrix_rank(inputs, 1e-3) :]
    kernels, truth = regression(getattr(ab, name)(0.01), inputs, lambda step: 1, steps=10_000)
    drift = rms(unseen @ kernels)
    assert np.mean((inputs @ (kernels[-1] - truth)) ** 2) < 0.015
    assert drift.max() < 0.05
    assert drift[-1] < 1.1 * drift[4] + 0.005
