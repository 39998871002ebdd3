"""A rotation takes the steps of its float64 reference, by matrix products alone."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.family import both_aliases, make, take_steps, tree
from tests.helpers import bases_of, correlated, normal, run, step_errors


@pytest.mark.parametrize(("sides", "every"), [("outputs", 2), ("inputs", 1), ("both", 5)])
def test_any_inner_transformation_matches_the_reference_in_float64(sides, every, x64):
    gradients = correlated(100).astype(float)
    found, _ = run(ab.rotate(optax.scale_by_adam(), sides=sides, decay=0.98, every=every), gradients)
    expected = reference.rotated_directions(gradients, sides, 0.9, 0.999, decay=0.98, every=every, floor=0)
    assert step_errors(found, expected).max() < 1e-6


@both_aliases
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-3), ("float64", 1e-6), ("bfloat16", 0.15), ("float16", 0.1)]
)
def test_the_aliases_match_the_reference(name, dtype, tolerance):
    """In bfloat16, one rotated entry in 80 is within the gradient's rounding errors, and takes no step."""
    with jax.enable_x64(dtype == "float64"):
        gradients = jnp.asarray(correlated(20), dtype)
        found, _ = run(make(name, None, 1.0, b1=0.8, b2=0.9), gradients)
    sides, blocks = ("both", None) if name == "rotated_adam" else ("outputs", reference.runs((8, 6), 4, 0))
    floor = reference.FLOOR64 if dtype == "float64" else reference.FLOOR32
    errors = step_errors(-found, reference.rotated_directions(gradients, sides, 0.8, 0.9, blocks=blocks, floor=floor))
    assert found.dtype == dtype
    assert (np.median(errors) if "16" in dtype else errors[4:].max()) < tolerance


@pytest.mark.parametrize(("max_size", "shape", "tile"), [(4, (8, 8), 4), (5, (7, 8), 4), (3, (8, 5), 3)])
def test_a_side_of_any_length_is_cut_into_nearly_equal_tiles(max_size, shape, tile, x64):
    gradients = correlated(20, *shape).astype(float)
    found, _ = run(ab.rotated_adam(-1.0, 0.8, 0.9, max_size=max_size), gradients)
    expected = reference.rotated_directions(gradients, "both", 0.8, 0.9, tile=tile, floor=0)
    assert step_errors(found, expected).max() < 1e-6


@pytest.mark.parametrize(("shape", "tile"), [((8, 6), None), ((8, 7), 4)])
def test_a_tilted_step_matches_the_reference(shape, tile, x64):
    gradients = correlated(20, *shape).astype(float)
    found, _ = run(ab.rotated_adam(-1.0, 0.8, 0.9, max_size=tile, tilt=0.3), gradients)
    expected = reference.rotated_directions(gradients, "both", 0.8, 0.9, tile=tile, floor=0, tilt=0.3)
    assert step_errors(found, expected).max() < 1e-6


@pytest.mark.parametrize("leaves", [3, 17])
def test_each_leaf_of_a_stack_keeps_its_own_moments_and_one_with_no_gradient_is_left_alone(leaves, x64):
    tx, names = ab.rotated_adam(-1.0, 0.8, 0.9), [f"layer{index}" for index in range(leaves)]
    gradients = {name: normal(6, 4, 3, seed=seed).astype(float) for seed, name in enumerate(names)}
    steps = [{name: {"kernel": own[step]} for name, own in gradients.items()} for step in range(6)]
    state = start = tx.init(steps[0] | {"idle": {"kernel": jnp.ones((4, 3))}})
    update = jax.jit(tx.update)
    for step in steps:
        found, state = update(step | {"idle": {"kernel": None}}, state)
    assert found["idle"] == {"kernel": None}
    chex.assert_trees_all_equal_shapes_and_dtypes(state, start)
    assert optax.tree.get(state, "fingerprint") == optax.tree.get(start, "fingerprint")
    for name, own in gradients.items():
        expected = reference.rotated_directions(own, "both", 0.8, 0.9, floor=0)[-1]
        np.testing.assert_allclose(found[name]["kernel"], expected, rtol=0, atol=1e-6)


def test_the_bases_reach_the_eigenvectors_and_diagnostics_says_so():
    left, right = (np.linalg.qr(normal(5, 5, seed=seed))[0] for seed in (1, 2))
    gradients = (left * 2.0 ** np.arange(5)) @ normal(400, 5, 5) @ (right * 2.0 ** np.arange(5)).T
    tx = ab.rotate(optax.identity(), sides="both")
    (_, early), (_, state) = (run(tx, {"kernel": own}) for own in (gradients[:1], gradients))
    for side, vectors in (("inputs", left), ("outputs", right)):
        assert np.abs(vectors.T @ bases_of(state, side, 5)).max(0).min() > 0.995
        key = f"kernel/rotated/{side}_off_diagonal"
        assert ab.diagnostics(state)[key] < 1e-3 < 0.02 < ab.diagnostics(early)[key]


def test_diagnostics_gives_the_share_that_is_off_the_diagonal_for_each_member_of_an_ensemble():
    tx, gradients = ab.rotate(optax.identity(), max_size=3), correlated(2)
    states = jax.vmap(lambda g: tx.update({"w": g}, tx.init({"w": g}))[1])(gradients)
    grams = np.float64(states.outputs["w"]).reshape(2, -1)[:, 18:36].reshape(2, 2, 3, 3) ** 2
    expected = 1 - np.einsum("mtii->m", grams) / grams.sum((1, 2, 3))
    np.testing.assert_allclose(ab.diagnostics(states, max_size=3)["w/rotated/outputs_off_diagonal"], expected, 1e-5)
    assert np.isnan(ab.diagnostics(states)["w/rotated/outputs_off_diagonal"]).all()


def lowered(tx, params, batched=False):
    step, arguments = tx.update, (params, tx.init(params))
    if batched:
        step, arguments = jax.vmap(step), jax.tree.map(lambda x: jnp.stack([x, x]), arguments)
    return jax.jit(step).lower(*arguments).as_text()


@pytest.mark.parametrize("batched", [False, True], ids=["alone", "under vmap"])
@pytest.mark.parametrize(("every", "conditionals"), [(1, 0), (10, 1)])
def test_the_whole_tree_has_at_most_one_conditional_and_no_factorization(every, conditionals, batched):
    text = lowered(ab.rotated_adam(0.1, every=every), [jnp.ones((n, 4)) for n in (3, 4, 5)], batched)
    assert len(re.findall(r"stablehlo\.(case|if|while)", text)) == conditionals
    assert "custom_call" not in text


def test_members_of_an_ensemble_refresh_at_their_own_intervals():
    def steps(every):
        tx = ab.rotated_adam(0.1, every=every)
        return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], tx.init(gradients[0]), gradients)[1]

    gradients = correlated(100, 4, 3).astype(float)
    with jax.enable_x64():
        for every, found in zip((2, 7), jax.vmap(steps)(jnp.array([2, 7])), strict=True):
            expected = reference.rotated_directions(gradients, "both", 0.9, 0.95, every=every, floor=0)
            assert step_errors(found, -0.1 * expected).max() < 1e-5


def test_leaves_of_one_shape_share_their_products():
    counts = [lowered(ab.rotated_adam(0.1), [jnp.ones((5, 4))] * n).count("dot_general") for n in (1, 12)]
    assert counts[0] == counts[1]


def test_the_products_follow_jaxs_precision_unless_they_are_given_one():
    def precisions(**options):
        products = re.findall(
            r"dot_general.*precision = \[(\w+).*: \(tensor<\w+x\w+x\w+x\w+x\w+>, tensor<\w+x\w+x\w+x\w+x\w+>",
            lowered(ab.rotated_adam(0.1, **options), tree()),
        )
        return set(products)

    assert precisions() == {"DEFAULT"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions() == {"HIGH"}
        assert precisions(precision="highest") == {"HIGHEST"}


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
    chex.assert_trees_all_close(found, optax.tree.scale(3.0, tree()), atol=0.1)  # A basis is orthonormal to 2%.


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
    [
        ("sides", "left"),
        ("decay", 1.5),
        ("every", 0),
        ("every", 1.5),
        ("max_size", 0),
        ("inner", optax.adam),
        ("precision", "exact"),
    ],
)
def test_a_bad_argument_is_named(argument, value):
    with pytest.raises((TypeError, ValueError), match=f"`{argument}`"):
        ab.rotate(**{"inner": optax.identity(), argument: value})


@pytest.mark.parametrize("tilt", [-0.1, 2, "yes"])
def test_a_bad_tilt_is_named(tilt):
    with pytest.raises((TypeError, ValueError), match="`tilt`"):
        ab.rotated_adam(0.1, tilt=tilt)


def test_a_state_from_other_sides_is_refused_by_the_leafs_name():
    state = ab.rotate(optax.identity(), sides="inputs").init(tree())
    with pytest.raises(ValueError, match=r"leaf 'kernel'.*`sides`"):
        ab.rotate(optax.identity()).update(tree(), state)
