"""A rotation's state goes wherever Adam's does, and is never taken for a plain optimizer's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization, traverse_util
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from tests.family import both_aliases, make, take_steps, tree
from tests.helpers import correlated, normal, relative, run, size_ratios


def nested(seed=0):
    return {"layers": {name: tree(seed + index) for index, name in enumerate("ab")}}


@both_aliases
def test_a_state_is_flattened_by_slashes_and_back(name):
    _, state = take_steps(make(name), nested(), [1, 2], like=nested)
    flat = traverse_util.flatten_dict(serialization.to_state_dict(state), keep_empty_nodes=True, sep="/")
    chex.assert_trees_all_equal(serialization.from_state_dict(state, traverse_util.unflatten_dict(flat, "/")), state)


@both_aliases
def test_tree_map_params_gives_each_side_its_leafs_entry(name):
    tx, specs = make(name), {"layers": {key: {"kernel": P(key), "bias": P()} for key in "ab"}}
    found = optax.tree_map_params(tx, lambda _, x: x, tx.init(nested()), specs, transform_non_params=lambda _: P())
    assert found[0].outputs == specs
    assert found[0].steps == P()


def test_nnx_shards_the_bases_of_a_stack_as_it_does_the_stack():
    class Stack(nnx.Module):
        def __init__(self):
            self.kernel = nnx.Param(jnp.ones((2, 6, 4)), sharding_names=("layers", None, None), eager_sharding=False)

    axes = {"kernel": ab.Matrix(1, 2, stack=0)}
    specs = nnx.get_partition_spec(nnx.state(nnx.Optimizer(Stack(), ab.rotated_adam(0.1, axes=axes), wrt=nnx.Param)))
    for side in ("inputs", "outputs"):
        assert jax.tree.leaves(specs["opt_state"][0][side]) == [P("layers", None, None)]


def test_the_bases_lie_in_the_order_of_the_parameters():
    """A checkpoint that is restored by position relies on that. As joined names, "10" would come before "2"."""
    params = [jnp.ones((2 + index, 3)) for index in range(12)]
    state = jax.eval_shape(ab.rotated_adam(0.1).init, params)[0]
    assert [x.shape[:-1] for x in jax.tree.leaves(state.inputs)] == [x.shape for x in params]


@both_aliases
def test_a_rotated_optimizer_takes_over_from_adam(name):
    schedule, gradients = optax.linear_schedule(1.0, 0.5, 400), correlated(340)
    adam, tx = optax.nadam(schedule, 0.95, 0.95), make(name, None, schedule, b1=0.95)
    _, adam_state = run(adam, gradients[:300])
    state = ab.from_adam(adam_state, tx.init(gradients[0]), b1=0.95, b2=0.95)
    np.testing.assert_allclose(state[0].inner_state[0].mu, adam_state[0].mu, rtol=1e-5)
    assert state[-1].count == 300
    ratios = size_ratios(run(tx, gradients[300:], state)[0], run(adam, gradients[300:], adam_state)[0])
    assert 0.4 < ratios.min() <= ratios.max() < 2
    assert 0.7 < np.median(ratios) < 1.3


@pytest.mark.parametrize("steps", [20, 100])
def test_rotated_adam_takes_over_from_adam_with_no_jump_when_both_have_their_defaults(steps):
    """Their `b2` differ. Adam's V, read with our bias correction, gives steps two to five times too long."""
    gradients, adam, tx = correlated(steps + 1), optax.nadam(1.0), ab.rotated_adam(1.0)
    _, adam_state = run(adam, gradients[:steps])
    found, _ = run(tx, gradients[steps:], ab.from_adam(adam_state, tx.init(gradients[0])))
    assert 0.6 < size_ratios(found, run(adam, gradients[steps:], adam_state)[0]).item() < 1.3


def test_a_rotated_optimizer_refuses_the_moments_of_adopt():
    _, adopt = run(optax.contrib.adopt(1.0), 1e-3 * correlated(50))
    with pytest.raises(ValueError, match="Adamax or ADOPT"):
        ab.from_adam(adopt, ab.rotated_adam(1.0).init(correlated(1)[0]))


def test_any_rotation_of_adam_takes_over_from_adam():
    _, adam = take_steps(optax.adam(0.1), tree(), [1, 2])
    chex.assert_trees_all_equal(ab.from_adam(adam, ab.rotate(optax.scale_by_adam()).init(tree())).inner_state, adam[0])


@both_aliases
def test_rotated_moments_are_never_taken_for_plain_ones(name):
    rotated, adam, plain = (take_steps(tx, tree(), [1])[1] for tx in (make(name), optax.adam(0.1), make("adablock")))
    with pytest.raises(ValueError, match="`state` is a rotated optimizer's"):
        ab.to_adam(rotated, adam)
    with pytest.raises(ValueError, match="`adam_state` is a rotated"):
        ab.from_adam(ab.rotate(optax.scale_by_adam()).init(tree()), plain)
    for arguments in ((rotated, plain), (plain, rotated)):
        with pytest.raises(ValueError, match="Leaf 'kernel' has bases"):
            ab.migrate(*arguments, old=ab.fan_in(4), new=ab.fan_in(4))


def test_migrating_to_smaller_blocks_keeps_the_rotation():
    wide, narrow = (ab.rotated_adablock(0.1, block_size=size) for size in (8, 4))
    # Neither turns its momentum in so few steps.
    (_, state), (_, expected) = (take_steps(tx, tree(), range(1, 8)) for tx in (wide, narrow))
    moved = ab.migrate(state, narrow.init(tree()), old=ab.fan_in(8), new=ab.fan_in(4))
    steps = (take_steps(narrow, tree(), [13, 14], own)[0] for own in (moved, expected))
    chex.assert_trees_all_close(*relative(*steps), rtol=0, atol=1e-4)


def test_a_leaf_that_migrate_adds_gets_a_basis_and_the_others_keep_theirs():
    def grown(seed=0):
        return tree(seed) | {"new": jnp.asarray(normal(8, 5, seed=seed))}

    tx = make("rotated_adablock")
    _, state = take_steps(tx, tree(), range(1, 13))
    moved = ab.migrate(state, tx.init(grown()), old=ab.fan_in(4), new=ab.fan_in(4))
    chex.assert_trees_all_equal(moved[0].outputs["kernel"], state[0].outputs["kernel"])
    for seed in range(13, 60):
        updates, moved = jax.jit(tx.update)(grown(seed), moved)
        assert 0.005 < np.sqrt(np.mean(updates["new"] ** 2)) < 0.2


@both_aliases
@pytest.mark.filterwarnings("ignore:The axes of some leaves")
def test_traced_axes_restart_only_the_leaves_that_the_guess_misread(name):
    """The square's sides trade places, which the shapes of its state do not show. The table is no longer rotated."""
    axes = {"kernel": ab.Matrix(0, 1), "square": ab.Matrix(inputs=1, outputs=0), "tok_emb": ab.Lookup()}
    gradients = {leaf: correlated(160, 8, 8, seed=seed) for seed, leaf in enumerate(axes)}
    before, after = (jax.tree.map(lambda x, own=own: x[own], gradients) for own in (slice(128), slice(128, None)))
    guessed, traced = (getattr(ab, name)(1.0, axes=own) for own in (None, axes))
    _, state = run(guessed, before)
    fresh = traced.init(jax.tree.map(lambda x: x[0], gradients))
    with pytest.raises(ValueError, match=r"'tok_emb' has bases .* pass them as `old_axes` and `axes`"):
        ab.migrate(state, fresh)

    with pytest.warns(UserWarning, match="starts again: 'square'; 'tok_emb'"):
        moved = ab.migrate(state, fresh, axes=axes)
    assert not moved[0].outputs["square"].any()
    assert not optax.tree.get(moved, "mu")["square"].any()
    found, unmoved = run(traced, after, moved)[0], run(guessed, after, state)[0]
    np.testing.assert_allclose(found["kernel"], unmoved["kernel"], atol=1e-3)
    throughout = run(traced, gradients)[0]
    for leaf in ("square", "tok_emb"):
        assert 0.4 < np.median(size_ratios(found[leaf], throughout[leaf][128:])) < 2

    chex.assert_trees_all_equal(ab.migrate(moved, fresh, old_axes=axes, axes=axes)[0].outputs, moved[0].outputs)


def test_a_partition_beside_axes_that_stay_the_same_restarts_no_leaf():
    axes = {"square": ab.Matrix(inputs=1, outputs=0)}
    old, new = (ab.rotated_adablock(1.0, axes=axes, **own) for own in ({"partition": ab.Diagonal()}, {"block_size": 4}))
    _, state = run(old, {"square": correlated(5, 8, 8)})
    moved = ab.migrate(state, new.init({"square": jnp.ones((8, 8))}), old=ab.Diagonal(), new=ab.fan_in(4, axes=axes))
    chex.assert_trees_all_equal(moved[0].outputs, state[0].outputs)


def test_new_axes_are_refused_where_the_inner_state_cannot_start_again():
    state = ab.rotate(optax.scale_by_adam()).init({"square": jnp.ones((8, 8))})
    with pytest.raises(ValueError, match="rotate 'square' otherwise"):
        ab.migrate(state, state, axes={"square": ab.Matrix(inputs=1, outputs=0)})


def test_another_optimizer_keeps_its_own_injected_rate():
    old, new = optax.inject_hyperparams(ab.adablock)(0.5), optax.inject_hyperparams(ab.adablockw)(0.25)
    assert ab.migrate(old.init(tree()), new.init(tree())).hyperparams["learning_rate"] == 0.25


@pytest.mark.parametrize("migrate", [ab.migrate, jax.jit(ab.migrate)], ids=["eager", "jit"])
def test_opening_a_state_keeps_the_rate_that_the_run_has_injected(migrate):
    tx = optax.inject_hyperparams(ab.rotated_adam)(1e-2)
    state = optax.tree.set(tx.init(tree()), learning_rate=jnp.float32(1e-4))
    for saved in (state, serialization.msgpack_restore(serialization.to_bytes(state))):
        assert migrate(saved, tx.init(tree())).hyperparams["learning_rate"] == np.float32(1e-4)
    grown = tx.init(tree() | {"added": jnp.ones((4, 4))})
    assert migrate(state, grown).hyperparams["learning_rate"] == np.float32(1e-2)


@both_aliases
def test_the_bases_of_a_matrix_that_has_had_only_zero_gradients_fit(name):
    _, state = run(getattr(ab, name)(0.1), {"kernel": 0 * correlated(3)})
    with jax.debug_nans():
        assert ab.diagnostics(state)["kernel/rotated/outputs_off_diagonal"] == 0


@both_aliases
def test_migrate_opens_todays_state_from_plain_dicts_and_names_what_does_not_fit(name):
    tx = make(name)
    _, state = take_steps(tx, nested(), [1, 2], like=nested)
    saved = serialization.msgpack_restore(serialization.to_bytes(state))
    chex.assert_trees_all_equal(ab.migrate(saved, tx.init(nested())), state)
    with pytest.raises(ValueError, match="under the same wrappers"):
        ab.migrate(state, optax.apply_if_finite(tx, 3).init(nested()))
    with pytest.raises(ValueError, match=r"`state` has nothing at '0/\w+puts/layers/c/bias'"):
        ab.migrate(saved, tx.init({"layers": nested()["layers"] | {"c": tree()}}))
    with pytest.raises(ValueError, match=r"`state` has an array at '0/.*layers/b/bias'"):
        ab.migrate(saved, tx.init({"layers": {"a": tree()}}))
