"""States that were restored under other blocks, rounded or edited: wherever Adam goes on, so do we."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.family import every_optimizer, make, take_steps, tree
from tests.helpers import correlated_inputs, normal, run, size_ratios, step_errors

ADAM = optax.adam(1.0)
every_form = pytest.mark.parametrize(
    ("solver", "bits"), [("native", 32), ("portable", 32), ("native", 8), ("eigh", 16)]
)


@functools.cache
def adablock(solver, bits, **options):
    """One object for each set of arguments, so that its compiled steps are shared."""
    return ab.adablock(1.0, solver=solver, nu_bits=bits, **options)


def trained(bits, gradients):
    """The state after these gradients. Every solver has the same, so it comes from the quickest."""
    return run(adablock("native", bits), gradients)[1]


def steps_to_watch(solver):
    """V takes thousands of steps to forget an edit, and only the native solver gets through those quickly."""
    return 1700 if solver == "native" else 60


def edited(state, edit):
    """Applies the edit to every array that is shaped like the leaf, as a user's `tree.map` would."""
    return jax.tree.map(lambda x: jnp.asarray(edit(np.array(x)), x.dtype) if x.ndim else x, state)


def through_bfloat16(state, integers=True):
    def cast(x):
        return x.astype(jnp.bfloat16).astype(x.dtype) if integers or jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(cast, state)


def zero_row(row):
    return lambda x: np.where(np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)) == row, 0, x)


@pytest.mark.parametrize(
    ("solver", "bits", "partition"),
    [
        ("native", 32, ab.fan_in(17)),
        ("native", 32, ab.Blocks(16, 1)),
        ("native", 8, ab.fan_in(17)),
        ("eigh", 16, ab.Blocks(16, 1)),
        ("portable", 32, ab.Blocks(16, 1)),
    ],
    ids=str,
)
@pytest.mark.matrix
def test_a_state_from_another_partition_goes_on_from_adams_moments(solver, bits, partition):
    gradients, after = normal(330, 34, 34), adablock(solver, bits, partition=partition)
    found, state = run(after, gradients[300:], trained(bits, gradients[:300]))
    ratios = size_ratios(found, run(ADAM, gradients)[0][300:])
    assert 0.7 < ratios.min() <= ratios.max() < 1.4
    assert state[0].fingerprint == after.init(gradients[0])[0].fingerprint


def test_on_correlated_gradients_those_steps_dip_to_about_half():
    gradients = correlated_inputs(600, 34, 34)
    found, _ = run(adablock("native", 32, partition=ab.fan_in(17)), gradients[300:], trained(32, gradients[:300]))
    assert 0.45 < size_ratios(found, run(ADAM, gradients)[0][300:]).min() < 0.7


@pytest.mark.parametrize("solver", ["native", "eigh"])
def test_only_the_diagonal_is_kept_of_another_partition_and_no_peaks(solver):
    gradients, blocks = correlated_inputs(41, 10, 10), reference.runs((10, 10), 5, 1)
    _, state = run(ab.block_amsgrad(1.0, block_size=4, solver=solver), gradients[:40])
    after = ab.block_amsgrad(-1.0, partition=ab.Blocks(5, 1), solver=solver)
    (found,), _ = run(after, gradients[40:], state)

    last = np.float64(gradients[40]).ravel()
    matrix = 0.999 * np.diag(np.diag(reference.second_moments(gradients[:40]))) + 0.001 * np.outer(last, last)
    momentum = 0.1 * 0.9 ** np.arange(41)[::-1] @ gradients.reshape(41, -1) / (1 - 0.9**41)
    for block in blocks:
        expected, _ = reference.solve(matrix[np.ix_(block, block)] / (1 - 0.999**41), momentum[block])
        np.testing.assert_allclose(found.ravel()[block], expected, atol=1e-3)


@pytest.mark.parametrize("bits", [8, 32])
def test_a_leaf_with_no_gradient_loses_the_other_partitions_correlations_too(bits):
    gradients = {"a": correlated_inputs(20, 10, 10), "b": correlated_inputs(20, 10, 10)}
    _, state = run(ab.adablock(1.0, block_size=4, nu_bits=bits), gradients)
    after = ab.adablock(1.0, block_size=5, nu_bits=bits)
    moments = jax.jit(after.update)({"a": gradients["a"][0], "b": None}, state)[1][0]
    assert not (moments.nu["b"][..., 1:] if bits == 32 else moments.codes["b"]).any()
    np.testing.assert_array_equal(*(ab.to_adam(own, ADAM.init(moments.mu))[0].nu["b"] for own in (moments, state)))


@pytest.mark.parametrize("leaves", [1, 2, 3])
def test_a_fingerprint_that_went_through_bfloat16_is_accepted(leaves):
    params = [{"kernel": jnp.ones((2 + leaves, 2))}] * leaves
    for tx in (ab.adablock(1.0), ab.adablock(1.0, nu_bits=8)):
        state = tx.init(params)
        assert through_bfloat16(state)[0].fingerprint != state[0].fingerprint
        assert tx.update([{"kernel": None}] * leaves, through_bfloat16(state))[1][0].fingerprint == state[0].fingerprint


@every_optimizer
@pytest.mark.matrix
def test_every_optimizer_goes_on_from_a_state_that_went_through_bfloat16(name):
    tx = make(name)
    params, state = take_steps(tx, tree(), range(1, 9))
    found, expected = (tx.update(tree(9), own, params)[0]["kernel"] for own in (through_bfloat16(state), state))
    assert 0.8 < size_ratios([found], [expected]) < 1.25


@every_form
@pytest.mark.matrix
def test_steps_after_the_floats_went_through_bfloat16(solver, bits):
    tx, noise = adablock(solver, bits), normal(1000 + steps_to_watch(solver), 32, 8)
    shared_rows = normal(len(noise), 1, 8, seed=1), normal(1, 1, 8, seed=1)
    for gradients, least, most in [(noise, 0.8, 1.25), *((row + 0.03 * noise, 0.25, 1.5) for row in shared_rows)]:
        state = trained(bits, gradients[:1000])
        ratios = size_ratios(*(run(tx, gradients[1000:], own)[0] for own in (through_bfloat16(state, False), state)))
        assert least < ratios.min() <= ratios.max() < most


@pytest.mark.parametrize("solver", ["native", "eigh"])
def test_a_rounded_v_has_its_correlations_lowered_once_and_an_exact_sum_never(solver):
    gradients, tx = np.sign(normal(60, 16, 3)), ab.block_moments(None, None, solver=solver)

    def after(state, gradients):
        return jax.lax.scan(lambda state, gradient: (tx.update(gradient, state)[1], None), state, gradients)[0]

    state = after(tx.init(gradients[0]), gradients)
    exact = reference.packed_sums(gradients, reference.runs((16, 3), 16, 0))
    np.testing.assert_allclose(state.nu, exact, atol=1e-4)
    lowered = exact * np.where(np.arange(9) == 0, 1, 1 - 4 / 256)
    np.testing.assert_allclose(after(through_bfloat16(state), 0 * gradients).nu, lowered, atol=1e-3)


@every_form
@pytest.mark.matrix
def test_the_neighbours_of_a_row_that_was_reset_keep_their_steps(solver, bits):
    tx, gradients = adablock(solver, bits), correlated_inputs(300 + steps_to_watch(solver), 32, 8)
    state = trained(bits, gradients[:300])
    found, expected = (run(tx, gradients[300:], own)[0] for own in (edited(state, zero_row(5)), state))
    neighbours = [row for row in range(16) if row != 5]
    ratios = size_ratios(found[:, neighbours], expected[:, neighbours])
    assert 0.7 < ratios.min() <= ratios.max() < 1.4
    assert np.abs(found).max() < 4


@pytest.mark.parametrize(
    ("rule", "blocks"),
    [
        (ab.Blocks(6, 0), reference.runs((16, 9), 6, 0)),
        (ab.Blocks(4, 1), reference.runs((16, 9), 4, 1)),
        (ab.Groups(np.arange(144).reshape(16, 9) % 25), reference.groups(np.arange(144) % 25)),
    ],
    ids=["first axis", "last axis", "groups"],
)
def test_a_pruned_weight_is_as_one_that_never_had_a_gradient(rule, blocks):
    gradients, kept = correlated_inputs(60, 16, 9), normal(16, 9) > -0.5
    tx = ab.scale_by_adablock(partition=rule)
    state = edited(run(tx, gradients[:30])[1], lambda x: (x.T * kept.T).T)
    expected = reference.directions(np.concatenate([gradients[:30] * kept, gradients[30:]]), blocks)
    assert step_errors(run(tx, gradients[30:], state)[0], expected[30:]).max() < 5e-3


EDITS = {
    "none": lambda x, rng: x,
    "a row reset": lambda x, rng: zero_row(rng.integers(len(x)))(x),
    "pruned": lambda x, rng: (x.T * (rng.random(x.shape[:2]) < 0.5).T).T,
    "rows shuffled": lambda x, rng: x[rng.permutation(len(x))],
    "rows copied": lambda x, rng: x[rng.integers(len(x), size=len(x))],
    "rows scaled": lambda x, rng: (x.T * 10 ** rng.uniform(-3, 0, len(x))).T,
    "a row set to the mean": lambda x, rng: np.concatenate([x.mean(0, keepdims=True), x[1:]]),
    "rounded": lambda x, rng: x.astype(jnp.bfloat16).astype(x.dtype),
}


def stream(rng, steps, shape):
    """Noise, shared directions and a steady part in random proportions, at a random scale and perhaps with a spike."""
    parts = [rng.normal(size=(steps, *shape)), correlated_inputs(steps, *shape, noise=0), rng.normal(size=shape)]
    gradients = sum(10 ** rng.uniform(-3, 0) * part for part in parts) * 10 ** rng.uniform(-12, 19)
    gradients[rng.integers(steps), rng.integers(shape[0])] *= 10 ** rng.choice([0, 0, 4, 12, 18])
    return np.float32(gradients)


@pytest.mark.parametrize(
    ("seed", "solver", "bits", "amsgrad"),
    [
        (0, "native", 32, False),
        (1, "native", 32, True),
        (2, "native", 8, False),
        (3, "portable", 32, False),
        (4, "eigh", 16, True),
    ],
)
@pytest.mark.matrix
def test_no_block_steps_further_than_the_bound_whatever_the_gradients_decays_and_edits(seed, solver, bits, amsgrad):
    """The bound of docs/maths.md, against `optax.adam` after the same gradients and the same edit."""
    rng = np.random.default_rng(seed)
    shape, size, steps = (rng.integers(4, 40), rng.integers(1, 6)), int(rng.integers(2, 20)), 150
    blocks = reference.runs(shape, size, 0)

    def ours(b1, b2):
        moments = ab.block_moments(b1, b2, block_size=size, nu_bits=bits, solver=solver)
        return optax.chain(moments, ab.precondition(solver=solver, amsgrad=amsgrad))

    @functools.partial(jax.jit, static_argnums=0)
    def go_on(factory, decays, state, gradients):
        return jax.lax.scan(lambda state, g: factory(*decays).update(g, state)[::-1], state, gradients)

    for name, edit in [*EDITS.items()] * (10 if solver == "native" else 1):
        decays = rng.choice([0, 0.5, 0.9, 0.99]), rng.choice([0.5, 0.9, 0.99, 0.999])
        gradients, edit_seed, lengths = stream(rng, 2 * steps, shape), rng.integers(2**32), []
        for factory in (ours, optax.scale_by_adam):
            state, before = go_on(factory, decays, factory(*decays).init(gradients[0]), gradients[:steps])
            with np.errstate(all="ignore"):
                state = edited(state, lambda x, edit=edit, seed=edit_seed: edit(x, np.random.default_rng(seed)))
            updates = np.float64([*before, *go_on(factory, decays, state, gradients[steps:])[1]]).reshape(2 * steps, -1)
            lengths.append(np.stack([np.linalg.norm(updates[:, block], axis=1) for block in blocks], 1))
        found, adams = lengths

        faded = decays[0] ** np.arange(1, 2 * steps + 1)
        noise = np.sqrt((1 - decays[0]) / (1 + decays[0]) * (1 + faded) / (1 - faded))
        bound = np.maximum(adams, (1 + noise * (np.sqrt(size) + 8))[:, None])
        # Adam squares a gradient before it weighs it, so it overflows, and stops a weight, a little sooner than we do.
        comparable = np.isfinite(adams) & (np.abs(gradients).max() < 1e19)
        assert np.isfinite(found[np.isfinite(adams)]).all(), name
        assert (found <= 1.01 * bound)[comparable].all(), name


@every_form
@pytest.mark.parametrize("name", ["rows shuffled", "rows copied", "a row set to the mean"])
@pytest.mark.matrix
def test_edits_that_leave_v_wrong_give_steps_of_about_adams_size(solver, bits, name):
    def edit(array):
        return EDITS[name](array, np.random.default_rng(0))

    before, after = np.split(correlated_inputs(300 + steps_to_watch(solver), 32, 8), [300])
    if name != "a row set to the mean":  # The model's rows have moved, and so have their gradients.
        after = edit(after.swapaxes(0, 1)).swapaxes(0, 1)
    found = run(adablock(solver, bits), after, edited(trained(bits, before), edit))[0]
    ratios = size_ratios(found, run(ADAM, after, edited(run(ADAM, before)[1], edit))[0])
    assert ratios.mean() > 0.6
    assert ratios[30:].mean() < 1.5
    assert np.abs(found).max() < 4
