"""A rotation takes the steps of its float64 reference, and sane ones on gradients and states that are hard."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.family import make, take_steps, tree
from tests.helpers import normal, relative, run, size_ratios, step_errors

both_aliases = pytest.mark.parametrize("name", ["rotated_adam", "rotated_adablock"])


def correlated(steps, rows=8, columns=6, seed=0):
    """Gradients whose inputs move together, and whose outputs do too."""
    left, right = (np.eye(n) + 0.5 * normal(n, n, seed=seed + n) for n in (rows, columns))
    return (left @ normal(steps, rows, columns, seed=seed) @ right).astype(np.float32)


def assert_orthonormal(state):
    for basis in jax.tree.leaves(optax.tree.get(state, "bases")):
        np.testing.assert_allclose(np.asarray(basis, float).T @ basis, np.eye(len(basis)), rtol=0, atol=1e-5)


def rms(updates):
    return np.sqrt(np.mean(np.asarray(updates, float) ** 2, axis=(-2, -1)))


@pytest.mark.parametrize(("sides", "every"), [("outputs", 2), ("inputs", 1), ("both", 5)])
def test_any_inner_transformation_matches_the_reference_in_float64(sides, every, x64):
    gradients = correlated(30).astype(float)
    found, _ = run(ab.rotate(optax.scale_by_adam(), sides=sides, decay=0.9, every=every), gradients)
    adam = functools.partial(reference.directions, blocks=reference.singletons((8, 6)), floor=0)
    expected = reference.rotated_directions(gradients, adam, sides, 0.9, every, least_shift=0)
    assert step_errors(found, expected).max() < 1e-7


@both_aliases
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 1e-2), ("float16", 3e-3)])
def test_the_aliases_match_the_reference(name, dtype, tolerance):
    gradients = jnp.asarray(correlated(30), dtype)
    found, _ = run(make(name, None, 1.0, b1=0.8, b2=0.9), gradients)
    blocks, sides = (
        (reference.singletons((8, 6)), "both") if name == "rotated_adam" else (reference.runs((8, 6), 4, 0), "outputs")
    )
    inner = functools.partial(reference.directions, blocks=blocks, b1=0.8, b2=0.9, nesterov=True)
    assert found.dtype == dtype
    assert step_errors(-found, reference.rotated_directions(gradients, inner, sides, 0.9))[4:].max() < tolerance


def test_the_bases_reach_the_eigenvectors():
    left, right = (np.linalg.qr(normal(5, 5, seed=seed))[0] for seed in (1, 2))
    gradients = np.tile(left * np.float32([16, 8, 4, 2, 1]) @ right.T, (40, 1, 1))
    _, state = run(ab.rotate(optax.identity(), sides="both"), {"kernel": gradients})
    for key, vectors in (("inputs_0", left), ("outputs_1", right)):
        np.testing.assert_allclose(np.abs(vectors.T @ state.bases["kernel"][key]), np.eye(5), rtol=0, atol=1e-4)


@both_aliases
def test_weight_decay_acts_on_the_weights_as_they_are_and_follows_its_mask(name):
    plain, decayed = make(name), make(name, weight_decay=0.5, mask={"kernel": True, "bias": False})
    _, state = take_steps(plain, tree(), range(1, 5))
    decayed_state = (state[0], *decayed.init(tree())[1:])
    difference = optax.tree.sub(decayed.update(tree(5), decayed_state, tree())[0], plain.update(tree(5), state)[0])
    chex.assert_trees_all_close(difference, {"kernel": -0.05 * tree()["kernel"], "bias": np.zeros(3)}, atol=1e-6)


def test_the_inner_transformation_gets_rotated_parameters_and_extra_arguments():
    def update(updates, state, params, *, factor):
        return optax.tree.scale(factor, params), state

    tx = ab.rotate(optax.GradientTransformationExtraArgs(optax.init_empty_state, update), sides="both")
    found, _ = tx.update(tree(1), tx.init(tree()), tree(), factor=3.0)
    chex.assert_trees_all_close(found, optax.tree.scale(3.0, tree()), atol=1e-5)


@both_aliases
def test_zero_gradients_give_zero_steps_and_then_training_starts(name):
    tx, gradients = make(name, None, 1.0), correlated(40)
    found, state = run(tx, 0 * gradients)
    assert not found.any()
    assert_orthonormal(state)
    found, state = run(tx, gradients, state)
    assert_orthonormal(state)
    assert 0.7 < np.median(size_ratios(found, run(tx, gradients)[0])[20:]) < 1.4


@both_aliases
def test_a_unit_that_never_has_a_gradient_never_moves(name):
    gradients = correlated(40)
    gradients[:, 3], gradients[:, :, 2] = 0, 0
    found, _ = run(make(name), gradients)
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
    found, state = run(make(name, None, 1.0), gradients)
    assert_orthonormal(state)
    assert rms(found).max() < 2
    if kind not in ("tiny", "huge"):  # Adam takes no steps on those either.
        assert np.sum(found * gradients) < 0


@both_aliases
@pytest.mark.parametrize("size", [1e3, 1e8, 1e30])
def test_steps_stay_sane_at_a_spike_and_recover(name, size):
    tx, gradients = make(name, None, 1.0, b2=0.9), correlated(300)
    usual, _ = run(tx, gradients)
    gradients[20, 1, 2] = size
    found, state = run(tx, gradients)
    assert_orthonormal(state)
    assert rms(found).max() < 2
    assert 0.8 < np.median(size_ratios(found, usual)[-20:]) < 1.25


@both_aliases
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_entry_that_is_not_finite_spoils_only_its_own_weight(name, value):
    gradients = correlated(40)
    gradients[20, 1, 2] = value
    found, state = run(make(name), gradients)
    assert_orthonormal(state)
    assert np.argwhere(~np.isfinite(found)).tolist() == [[20, 1, 2]]


@both_aliases
@pytest.mark.parametrize("edit", ["zeroed", "bases zeroed", "through bfloat16"])
def test_an_edited_state_is_orthonormal_and_sane_at_the_next_step(name, edit):
    tx, gradients = make(name, None, 1.0), correlated(40)
    _, state = run(tx, gradients)  # The next step is not one that refreshes.
    if edit == "zeroed":
        state = optax.tree.zeros_like(state)
    elif edit == "bases zeroed":
        state = optax.tree.set(state, bases=optax.tree.zeros_like(state[0].bases))
    else:
        state = jax.tree.map(lambda x: x.astype("bfloat16").astype(x.dtype) if x.ndim else x, state)
    found, state = run(tx, gradients[:1], state)
    assert_orthonormal(state)
    assert 0.05 < rms(found[0]) < 2


def test_no_step_is_longer_than_the_bound_on_the_inner_one():
    """With b2 under b1 and falling gradients, the guard acts. A rotation keeps lengths, so its bound holds outside."""
    gradients = correlated(60) * (0.5 ** np.arange(60, dtype=np.float32))[:, None, None]
    found, _ = run(make("rotated_adablock", None, 1.0, b1=0.95, b2=0.3, nesterov=False), gradients)
    lengths = []

    def longest_allowed(rotated):
        adam = reference.directions(rotated, reference.singletons((8, 6)), 0.95, 0.3)
        most_reach = 1 + np.sqrt(4) + 8  # σ is at most 1.
        blocks = np.maximum(np.linalg.norm(adam.reshape(60, 2, 4, 6), axis=2), most_reach)
        lengths.extend(np.linalg.norm(blocks, axis=(1, 2)))
        return adam

    reference.rotated_directions(gradients, longest_allowed, "outputs", 0.3)
    assert (np.linalg.norm(found, axis=(1, 2)) < 1.01 * np.array(lengths)).all()


def test_second_derivatives_match_finite_differences(x64):
    tx, direction = ab.rotate(optax.scale_by_adam(eps=1e-3), sides="both"), normal(3, 4, 3, seed=1).astype(float)

    def function(distance):
        gradients = correlated(3, 4, 3).astype(float) + distance * direction
        _, updates = jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], tx.init(gradients[0]), gradients)
        return jnp.vdot(updates, direction)

    slopes = jax.jit(jax.value_and_grad(jax.grad(function)))
    assert slopes(0.0)[1] == pytest.approx(float(slopes(1e-6)[0] - slopes(-1e-6)[0]) / 2e-6, rel=1e-4)


def test_rotated_adam_calls_nothing_native():
    tx = ab.rotated_adam(0.1)
    assert "adablock_solve" not in jax.jit(tx.update).lower(tree(), tx.init(tree())).as_text()


@pytest.mark.parametrize(
    ("argument", "value"),
    [("sides", "left"), ("decay", 1.5), ("every", 0), ("every", 1.5), ("max_size", 0), ("inner", optax.adam)],
)
def test_a_bad_argument_is_named(argument, value):
    with pytest.raises((TypeError, ValueError), match=f"`{argument}`"):
        ab.rotate(**{"inner": optax.identity(), argument: value})


def test_a_state_from_other_sides_is_refused_by_the_leafs_name():
    state = ab.rotate(optax.identity(), sides="inputs").init(tree())
    with pytest.raises(ValueError, match=r"leaf 'kernel'.*`sides`"):
        ab.rotate(optax.identity()).update(tree(), state)


@both_aliases
def test_rotated_moments_are_never_taken_for_plain_ones(name):
    rotated, adam, plain = (take_steps(tx, tree(), [1])[1] for tx in (make(name), optax.adam(0.1), make("adablock")))
    for call, arguments in ((ab.from_adam, (adam, rotated)), (ab.to_adam, (rotated, adam))):
        with pytest.raises(ValueError, match="rotated optimizer's"):
            call(*arguments)
    with pytest.raises(ValueError, match="`adam_state` is a rotated"):
        ab.from_adam(ab.rotate(optax.scale_by_adam()).init(tree()), plain)
    for arguments in ((rotated, plain), (plain, rotated)):
        with pytest.raises(ValueError, match="Leaf 'kernel' has the bases"):
            ab.migrate(*arguments, old=ab.fan_in(4), new=ab.fan_in(4))


def test_migrating_to_smaller_blocks_keeps_the_rotation():
    wide, narrow = (ab.rotated_adablock(0.1, block_size=size) for size in (8, 4))
    (_, state), (_, expected) = (take_steps(tx, tree(), range(1, 13)) for tx in (wide, narrow))
    moved = ab.migrate(state, narrow.init(tree()), old=ab.fan_in(8), new=ab.fan_in(4))
    steps = (take_steps(narrow, tree(), [13, 14], own)[0] for own in (moved, expected))
    chex.assert_trees_all_close(*relative(*steps), rtol=0, atol=1e-4)


def test_a_leaf_that_migrate_adds_gets_a_basis_and_the_others_keep_theirs():
    def grown(seed=0):
        return tree(seed) | {"new": jnp.asarray(normal(8, 5, seed=seed))}

    tx = make("rotated_adablock")
    _, state = take_steps(tx, tree(), range(1, 13))
    moved = ab.migrate(state, tx.init(grown()), old=ab.fan_in(4), new=ab.fan_in(4))
    chex.assert_trees_all_equal(moved[0].bases["kernel"], state[0].bases["kernel"])
    updates, moved = tx.update(grown(13), moved)
    assert_orthonormal(moved)
    assert 0.01 < rms(updates["new"]) < 0.2
