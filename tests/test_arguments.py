"""The aliases share one set of arguments and one warning, and the tools know their defaults."""

import contextlib
import inspect
import pydoc
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.family import ALIASES, OPTIONS, make, tree
from tests.helpers import correlated, normal, run, step_errors

every_alias = pytest.mark.parametrize("name", ALIASES)
DOUBTFUL = {"proj_weight": jnp.ones((6, 20)), "experts": {"w": jnp.ones((3, 8, 8))}}
AXES = {"proj_weight": ab.Matrix(inputs=1, outputs=0), "experts/w": ab.Matrix(1, 2, stack=0)}
ONCE_WITHOUT_DECAY = [name for name in ALIASES if name in ("adablock", "radablock") or name.startswith("block_")]


def warnings_of(tx):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            jax.eval_shape(tx.init, DOUBTFUL)
    return [str(warning.message) for warning in caught]


@every_alias
def test_an_alias_with_a_momentum_stores_it_in_mu_dtype(name):
    arguments = inspect.signature(getattr(ab, name)).parameters
    assert ("mu_dtype" in arguments) == ("b1" in arguments)
    if "b1" in arguments:
        state = jax.eval_shape(make(name, mu_dtype=jnp.bfloat16).init, tree())
        assert optax.tree.get(state, "mu")["kernel"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("name", "argument"), [("adablock", "amsgrad"), ("block_adagrad", "nu_bits"), ("rotated_adam", "partition")]
)
def test_an_alias_refuses_what_only_others_take_and_lists_its_own(name, argument):
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected .* '{argument}'. Its arguments are .*axes"):
        getattr(ab, name)(0.1, **{argument: None})


def test_help_shows_every_argument_with_its_default():
    expected = (
        "adablockw(learning_rate, b1=0.9, b2=0.999, eps=1e-08, *, axes=None, block_size=None, partition=None, "
        "solver='auto', weight_decay=0.0001, mask=None, nesterov=False, bias_correction=True, mu_dtype=None, "
        "nu_bits=None)"
    )
    assert expected in pydoc.plain(pydoc.render_doc(ab.adablockw))


def test_rotated_adam_with_its_momentum_in_bfloat16_stays_near_the_reference():
    gradients = correlated(20)
    found, state = run(ab.rotated_adam(-1.0, 0.8, 0.9, mu_dtype=jnp.bfloat16), gradients)
    assert optax.tree.get(state, "mu").dtype == jnp.bfloat16
    assert step_errors(found, reference.rotated_directions(gradients, "both", 0.8, 0.9)).max() < 0.02


@every_alias
@pytest.mark.matrix
def test_only_the_leaves_in_the_mask_decay(name):
    """With no gradient, the decay is the whole step."""
    tx, params = make(name, weight_decay=0.5, mask={"kernel": True, "bias": False}), tree()
    updates, _ = jax.jit(tx.update)(optax.tree.zeros_like(params), tx.init(params), params)
    np.testing.assert_allclose(updates["kernel"], -0.1 * 0.5 * np.float64(params["kernel"]), rtol=1e-6)
    assert not updates["bias"].any()


@pytest.mark.parametrize(
    ("name", "argument"), [("rotated_adam", "weight_decay"), ("adablock_muon", "weight_decay"), ("ada_fd", "l2")]
)
def test_an_injected_decay_needs_the_parameters_only_if_it_is_not_zero(name, argument):
    static = {"static_args": "sketch_size"} if name == "ada_fd" else {}
    tx, gradients = optax.inject_hyperparams(getattr(ab, name), **static)(0.1), tree()
    update, state = jax.jit(tx.update), tx.init(gradients)
    expected, _ = update(gradients, state, tree(1))
    chex.assert_trees_all_close(update(gradients, state)[0], expected, atol=1e-6)
    decaying = optax.tree.set(state, **{argument: jnp.float32(0.5)})
    with pytest.raises(Exception, match=f"needs `params`, since `{argument}` is not 0"):
        jax.block_until_ready(update(gradients, decaying))
    with contextlib.suppress(Exception):  # JAX would raise the same error again when the process ends.
        jax.effects_barrier()


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("rotated_adam", {"b2": None}),
        ("rotated_adablock", {"b1": None}),
        ("rotated_adam", {"weight_decay": "1e-4"}),
        ("adablock", {"learning_rate": "1e-3"}),
        ("ada_fd", {"learning_rate": "1e-3"}),
        ("adablockw", {"mask": {"kernal": True, "bias": False}}),
    ],
)
def test_a_wrong_argument_is_named_before_the_first_step(name, wrong):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(wrong))}` must be"):
        getattr(ab, name)(**{"learning_rate": 0.1} | wrong).init(tree())


@pytest.mark.parametrize("name", ONCE_WITHOUT_DECAY)
def test_a_state_has_no_place_for_a_decay_that_its_release_lacked(name):
    state = jax.eval_shape(optax.inject_hyperparams(getattr(ab, name))(0.1, **OPTIONS[name]).init, tree())
    assert "weight_decay" not in state.hyperparams
    assert isinstance(state.inner_state[-2], ab.PreconditionState)


@pytest.mark.parametrize("name", ["block_adagrad", "block_adafom", "adablock", "rotated_adablock"])
def test_a_solver_in_plain_jax_leaves_no_native_call(name):
    """An exported step could not run without our library otherwise."""
    programs = {}
    for solver in ("native", "eigh"):
        tx = make(name, solver)
        programs[solver] = jax.jit(tx.update).lower(tree(), jax.eval_shape(tx.init, tree())).as_text()
    assert "@adablock_solve" in programs["native"]
    assert "@adablock_solve" not in programs["eigh"]


def test_axes_lay_the_blocks_along_the_inputs():
    gradients = normal(12, 3, 8)
    found, _ = run(ab.adablock(-1.0, block_size=4, axes={"w": ab.Matrix(inputs=1, outputs=0)}), {"w": gradients})
    assert step_errors(found["w"], reference.directions(gradients, reference.runs((3, 8), 4, 1)))[8:].max() < 1e-3


@pytest.mark.parametrize("name", [*ALIASES, "scale_by_adablock"])
def test_an_alias_warns_once_and_its_remedy_works(name):
    alias, rate = getattr(ab, name), [0.1] if name in ALIASES else []
    (message,) = warnings_of(alias(*rate))
    assert message.count("'proj_weight'") == message.count("'experts/w'") == message.count("has 3 axes") == 1
    assert "pass axes=ab.trace_axes(loss, params, batch) to the optimizer" in message
    assert ("stacked kernels" in message) == (name == "adablock_muon")

    tx = alias(*rate, axes=AXES)
    assert warnings_of(tx) == []
    slots = optax.tree.get(jax.eval_shape(tx.init, DOUBTFUL), "nu")["proj_weight"].shape[-1]
    assert slots == (1 if name == "rotated_adam" else 9)  # The guess would give blocks of 6, in 4 slots.


def test_the_stages_warn_once_and_their_remedies_work():
    assert len(warnings_of(ab.rotate(ab.scale_by_adablock()))) == 1
    assert warnings_of(ab.rotate(ab.scale_by_adablock(axes=AXES), axes=AXES)) == []
    (message,) = warnings_of(ab.block_moments())
    assert "partition=ab.fan_in(axes=" in message
    assert warnings_of(ab.block_moments(partition=ab.fan_in(axes=AXES))) == []


def test_an_init_that_fails_does_not_swallow_later_warnings():
    with pytest.raises(TypeError, match="must be real floating point"):
        ab.rotated_adam(0.1).init({"kernel": jnp.ones((4, 4), int)})
    assert len(warnings_of(ab.adablock(0.1))) == 1


def test_describe_marks_what_a_rotation_or_muon_would_warn_of():
    assert set(ab.describe(DOUBTFUL, rotate="both").notes) == set(AXES)
    assert ab.describe(DOUBTFUL, rotate="both", axes=AXES).notes == {}
    assert "stacked kernels" in ab.describe(DOUBTFUL, ab.Diagonal(), muon=True).notes["experts/w"]


@pytest.fixture(scope="module")
def rotated_adams_state():
    return run(ab.rotated_adam(0.1), {"kept": correlated(5), "removed": correlated(5, seed=1)})[1]


@pytest.mark.parametrize("options", [{}, {"axes": dict.fromkeys(["kept", "removed"], ab.Matrix(0, 1))}])
def test_diagnostics_needs_no_partition_for_rotated_adam(rotated_adams_state, options):
    expected = ab.diagnostics(rotated_adams_state, partition=ab.Diagonal(), **options)
    assert expected["kept/rotated/condition"] == 1
    chex.assert_trees_all_equal(ab.diagnostics(rotated_adams_state, **options), expected)
    with pytest.raises(ValueError, match="another partition"):
        ab.diagnostics(rotated_adams_state, block_size=16, **options)


def test_blocks_under_a_rotation_of_both_sides_are_still_seen():
    state = ab.rotate(ab.scale_by_adablock(), sides="both").init(tree())
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state) if leaf.ndim)
    assert ab.describe(tree(), block_size=16, rotate="both").state_bytes == size
    assert ab.migrate(state, state, old=ab.fan_in()).inner_state[0].nu["kernel"].shape == (8, 3, 5)


@pytest.mark.parametrize("migrate", [ab.migrate, jax.jit(ab.migrate)], ids=["eager", "jit"])
def test_migrate_needs_no_partition_to_change_the_leaves_of_rotated_adam(rotated_adams_state, migrate):
    fresh = ab.rotated_adam(0.1).init({"kept": jnp.ones((8, 6)), "added": jnp.ones((8, 6))})
    old, new = rotated_adams_state, migrate(rotated_adams_state, fresh)
    for field in ("inputs", "outputs", "mu", "nu"):
        before, after = (optax.tree.get(own, field) for own in (old, new))
        assert set(after) == {"kept", "added"}
        np.testing.assert_array_equal(after["kept"], before["kept"])
