"""`migrate`, `to_adam`, and what `from_adam` says of Muon."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from tests import reference
from tests.family import take_steps, tree
from tests.helpers import normal, relative, run, size_ratios, step_errors
from tests.test_encoding import correlated
from tests.test_sharding import assert_sharded_like, both_meshes

SHAPE = (19, 2, 6)
LABELS = np.random.default_rng(0).integers(60, size=SHAPE)
PARTITIONS = {
    "16": (ab.Blocks(16, 0), reference.runs(SHAPE, 16, 0)),
    "8": (ab.Blocks(8, 0), reference.runs(SHAPE, 8, 0)),
    "5": (ab.Blocks(5, 0), reference.runs(SHAPE, 5, 0)),
    "last axis": (ab.Blocks(4, 2), reference.runs(SHAPE, 4, 2)),
    "two axes": (ab.Blocks(9, (2, 1)), reference.runs(SHAPE, 9, (2, 1))),
    "groups": (ab.Groups(LABELS), reference.groups(LABELS)),
    "diagonal": (ab.Diagonal(), reference.singletons(SHAPE)),
}


def optimizer(partition, bits=32, factory=ab.adablock):
    return factory(1.0, b2=0.99, partition=PARTITIONS[partition][0], nu_bits=bits)


def switched(gradients, old, new, old_bits=32, new_bits=32, factory=ab.adablock):
    """The state after the gradients, and that state migrated."""
    _, state = run(optimizer(old, old_bits, factory), gradients)
    fresh = optimizer(new, new_bits, factory).init(gradients[0])
    return state, ab.migrate(state, fresh, old=PARTITIONS[old][0], new=PARTITIONS[new][0])


def within(blocks):
    mask = np.zeros((np.prod(SHAPE),) * 2, bool)
    for block in blocks:
        mask[np.ix_(block, block)] = True
    return mask


@pytest.mark.parametrize(
    ("old", "new", "old_bits", "new_bits"),
    [
        ("16", "8", 32, 32),
        ("5", "16", 32, 32),
        ("16", "last axis", 32, 32),
        ("last axis", "two axes", 32, 32),
        ("groups", "16", 32, 32),
        ("two axes", "groups", 32, 16),
        ("diagonal", "5", 8, 32),
        ("16", "diagonal", 8, 8),
        ("16", "16", 32, 8),
        ("16", "5", 16, 32),
        ("16", "16", 16, 8),
    ],
)
@pytest.mark.matrix
def test_every_entry_that_both_partitions_hold_is_kept(old, new, old_bits, new_bits):
    gradients = correlated(60, *SHAPE)
    state, moved = switched(gradients, old, new, old_bits, new_bits)
    expected, moments = reference.second_moments(gradients, 0.99) * within(PARTITIONS[old][1]), jax.device_get(moved[0])
    tolerance = 1e-5 if "diagonal" in (old, new) else {8: 2e-2, 16: 1e-3, 32: 1e-5}[min(old_bits, new_bits)]
    for block in PARTITIONS[new][1]:
        own = expected[np.ix_(block, block)]
        if new_bits == 32:
            found = np.reshape(moments.nu, (len(expected), -1))[block]
            chex.assert_trees_all_close(*relative(found, reference.pack(own, found.shape[1])), rtol=0, atol=tolerance)
        else:
            codes = np.reshape(moments.codes, (len(expected), -1))[block]
            chex.assert_trees_all_close(
                *relative(reference.decode(np.ravel(moments.nu)[block], codes), own), rtol=0, atol=tolerance
            )
    chex.assert_trees_all_equal(
        *relative((moments.count, moments.mu, moments.nu_scale), (state[0].count, state[0].mu, state[0].nu_scale))
    )


def test_from_16_to_8_the_run_goes_on_as_if_it_had_always_had_8():
    gradients = correlated(45, *SHAPE)
    found, _ = run(optimizer("8"), gradients[40:], switched(gradients[:40], "16", "8")[1])
    assert step_errors(-found, reference.directions(gradients, PARTITIONS["8"][1], b2=0.99)[40:]).max() < 1e-3


@pytest.mark.parametrize("bits", [8, 32])
def test_with_nothing_to_change_no_bit_changes(bits):
    chex.assert_trees_all_equal(*relative(*switched(correlated(20, *SHAPE), "16", "16", bits, bits, ab.block_amsgrad)))


@pytest.mark.parametrize(
    ("old", "new", "old_bits", "new_bits", "steps", "factory"),
    [
        ("16", "last axis", 32, 32, 200, ab.adablock),
        ("5", "16", 32, 8, 200, ab.adablock),
        ("16", "16", 32, 8, 5, ab.adablock),  # V is still singular.
        ("16", "16", 8, 32, 5, ab.adablock),
        ("16", "8", 32, 8, 600, ab.block_amsgrad),
        ("diagonal", "5", 32, 32, 600, ab.block_amsgrad),
    ],
)
@pytest.mark.matrix
def test_the_steps_length_does_not_jump(old, new, old_bits, new_bits, steps, factory):
    gradients = normal(steps + 30, *SHAPE) + normal(steps + 30, 1, *SHAPE[1:], seed=1)
    if factory is ab.block_amsgrad:
        gradients[:20] *= 10  # So that the peaks stand far above V.
    state, moved = switched(gradients[:steps], old, new, old_bits, new_bits, factory)
    stayed = run(optimizer(old, old_bits, factory), gradients[steps:], state)[0]
    went = run(optimizer(new, new_bits, factory), gradients[steps:], moved)[0]
    ratios = np.sqrt(np.square(went).sum((1, 2, 3)) / np.square(stayed).sum((1, 2, 3)))
    assert ratios.min() > 0.75
    assert ratios.max() < (1.4 if factory is ab.block_amsgrad else 1.3)  # Peaks have no exact counterpart.


def test_a_v_that_was_rounded_to_bfloat16_becomes_codes():
    gradients = normal(70, 1, *SHAPE[1:], seed=1) + np.float32(0.01) * normal(70, *SHAPE)
    tx, (_, state) = optimizer("16", 8), run(optimizer("16"), gradients[:60])
    rounded = state[0]._replace(nu=state[0].nu.astype(jnp.bfloat16)), *state[1:]
    moved = ab.migrate(rounded, tx.init(gradients[0]), old=ab.Blocks(16, 0), new=ab.Blocks(16, 0))
    found, true = run(tx, gradients[60:], moved)[0], run(optimizer("16"), gradients[60:], state)[0]
    assert 0.2 < np.linalg.norm(found) / np.linalg.norm(true) < 2


@pytest.mark.parametrize(("scale", "measured"), [(0.01, False), (100, False), (300, True)])
def test_layers_added_and_removed(scale, measured):
    def layers(steps, **scales):
        return {
            name: {"kernel": own * normal(steps, 16, 30, seed=ord(name)), "bias": 50 * own * normal(steps, 30)}
            for name, own in scales.items()
        }

    tx = optax.MultiSteps(ab.adablock(optax.linear_schedule(1.0, 0.5, 6000)), 1).gradient_transformation()
    _, state = run(tx, layers(3000, a=1, c=1))
    later = layers(40, a=1, b=scale)
    first = jax.tree.map(lambda x: x[0], later)
    found, _ = run(tx, later, ab.migrate(state, tx.init(first), gradients=first if measured else None))
    chex.assert_trees_all_close(*relative(found["a"], run(tx, layers(40, a=1, c=1), state)[0]["a"]), rtol=0, atol=1e-4)
    for name, steps in found["b"].items():
        assert np.sqrt(np.mean(steps[20:] ** 2) / np.mean(found["a"][name] ** 2)) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adablock", {}),
        ("adablock", {"solver": "eigh"}),
        ("adablock", {"nu_bits": 8}),
        ("adablock", {"nu_bits": 16, "solver": "portable"}),
        ("block_amsgrad", {}),
        ("block_adagrad", {}),
    ],
    ids=str,
)
@pytest.mark.matrix
def test_an_added_leaf_measures_its_variances_and_then_takes_block_steps(name, options):
    def layer(steps, seed):
        return {"kernel": normal(steps, 4, 40, seed=seed), "bias": normal(steps, 160, seed=seed + 1)}

    tx, later = getattr(ab, name)(1.0, **options), {"old": layer(60, 2), "new": optax.tree.scale(0.01, layer(60, 4))}
    _, state = run(getattr(ab, name)(1.0, **options | {"solver": "native"}), {"old": layer(1000, 0)})
    state = ab.migrate(state, tx.init(jax.tree.map(lambda x: x[0], later)))
    steps, end = run(tx, later, state)
    for leaf, own in steps["new"].items():
        ratios = size_ratios(own, steps["old"][leaf])[5:]
        assert 0.7 < ratios.min() <= ratios.max() < (2 if "amsgrad" in name else 1.6)  # A new leaf has no peaks yet.
    correlations = end[0].codes if "nu_bits" in options else jax.tree.map(lambda x: x[..., 1:], end[0].nu)
    assert correlations["new"]["kernel"].any()
    assert all(np.isfinite(value) for value in ab.diagnostics(state).values())


def test_an_added_leafs_variances_are_adams_while_they_are_measured():
    tx, gradients = ab.adablock(1.0), {"a": normal(70, 4, 2), "b": normal(70, 4, 2, seed=1)}
    _, state = run(tx, {"a": gradients["a"][:67]})
    first = jax.tree.map(lambda x: x[0], gradients)
    _, state = run(tx, jax.tree.map(lambda x: x[67:], gradients), ab.migrate(state, tx.init(first)))
    expected = np.tensordot(
        0.1 * 0.9 ** np.arange(3)[::-1] * (1 - 0.999 ** np.arange(65, 68)), gradients["b"][67:] ** 2, 1
    )
    np.testing.assert_allclose(ab.to_adam(state, optax.adam(1.0).init(first))[0].nu["b"], expected, rtol=1e-3)


def test_a_run_adopts_traced_axes_under_nnx():
    model, x = nnx.LinearGeneral(8, (2, 3), rngs=nnx.Rngs(0)), normal(5, 8)

    def loss(model):
        return jnp.square(model(x)).sum()

    graph, params = nnx.split(model)
    traced = ab.fan_in(axes=ab.trace_axes(lambda params: loss(nnx.merge(graph, params)), params))
    with pytest.warns(UserWarning, match="ab.migrate"):
        before = nnx.Optimizer(model, ab.adablock(0.1), wrt=nnx.Param)
    before.update(model, nnx.grad(loss)(model))
    after = nnx.Optimizer(model, ab.adablock(0.1, partition=traced, nu_bits=8), wrt=nnx.Param)
    after.opt_state = ab.migrate(before.opt_state, after.opt_state, new=traced)
    np.testing.assert_array_equal(after.opt_state[0].nu["kernel"][...], before.opt_state[0].nu["kernel"][..., 0])
    start = loss(model)
    after.update(model, nnx.grad(loss)(model))
    assert loss(model) < start


@pytest.mark.several_devices
@both_meshes
@pytest.mark.matrix
def test_a_sharded_state_stays_sharded(kind):
    gradients, old, new = correlated(20, 8, 12), ab.Blocks(4, 0), ab.Blocks(3, 1)
    before, after = ab.block_amsgrad(0.1, partition=old), ab.block_amsgrad(0.1, partition=new, nu_bits=16)
    _, state = run(before, gradients)
    expected = ab.migrate(state, after.init(gradients[0]), old=old, new=new)
    mesh, spec = jax.make_mesh((2, 2), ("x", "y"), (kind, kind)), P("x", "y")
    with jax.set_mesh(mesh):
        state = jax.tree.map(lambda x: jax.device_put(x, spec if x.ndim else P()), state)
        found = ab.migrate(state, after.init(jax.device_put(gradients[0], spec)), old=old, new=new)
    assert_sharded_like(found, mesh, spec)
    chex.assert_trees_all_close(*relative(found, expected), rtol=0, atol=1e-4)


def test_with_the_wrong_partition_only_the_diagonal_is_kept_under_jit():
    gradients, tx = correlated(20, 18, 2), ab.block_amsgrad(0.1, block_size=4)
    _, state = run(ab.block_amsgrad(0.1, block_size=17), gradients)
    moved = jax.jit(ab.migrate, static_argnames=("old", "new"))(state, tx.init(gradients[0]), new=ab.fan_in(4))
    np.testing.assert_array_equal(moved[0].nu[..., 0], state[0].nu[..., 0])
    assert not moved[0].nu[..., 1:].any() and not moved[1].peaks.any()


@pytest.mark.parametrize(
    ("old", "new", "params", "message"),
    [
        (optax.adam(0.1), ab.adablock(0.1), tree(), "`state` holds no"),
        (ab.adablock(0.1), optax.adam(0.1), tree(), "`new_state` holds no"),
        (ab.adablock(0.1, block_size=4), ab.adablock(0.1), tree(), "`state` and `old`.*'kernel'"),
        (ab.adablock(0.1), ab.adablock(0.1, block_size=4), tree(), "`new_state` and `new`.*'kernel'"),
        (ab.adablock(0.1), optax.MultiSteps(ab.adablock(0.1), 2), tree(), "same wrappers"),
        (ab.block_rmsprop(0.1), ab.adablock(0.1), tree(), "no first moment"),
        (ab.adablock(0.1), ab.adablock(0.1), tree() | {"bias": jnp.ones(4)}, "'bias' is \\(3,\\)"),
        (ab.adablock(0.1), ab.adablock(0.1), {"params": tree()}, "share no leaf.*'params/bias'"),
    ],
)
def test_migrate_refuses(old, new, params, message):
    with pytest.raises(ValueError, match=message):
        ab.migrate(old.init(tree()), new.init(params))


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("factory", [ab.adablockw, ab.adablock_muon])
def test_to_adam_gives_the_state_that_adam_would_have_had(factory, bits):
    def wrapped(tx):
        return optax.MultiSteps(optax.chain(optax.clip(2.0), tx), 2).gradient_transformation()

    schedule, gradients = optax.cosine_decay_schedule(0.1, 100), {"kernel": normal(31, 8, 3), "bias": normal(31, 3)}
    adam, ours = wrapped(optax.adamw(schedule)), wrapped(factory(schedule, nu_bits=bits))
    found, expected = ab.to_adam(jax.device_get(run(ours, gradients)[1]), adam.init(tree())), run(adam, gradients)[1]
    chex.assert_trees_all_close(*relative(found, expected), rtol=0, atol=1e-6)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)


@pytest.mark.parametrize("history", [10, 1000])
def test_to_adam_undoes_from_adam(history):
    adam, ours = optax.adam(optax.linear_schedule(0.1, 0.0, 100)), ab.adablock(optax.linear_schedule(0.1, 0.0, 100))
    gradients = normal(50, 8, 3)
    _, state = run(adam, gradients)
    there = ab.from_adam(state, ours.init(gradients[0]), history=history)
    back = jax.jit(ab.to_adam)(there, adam.init(gradients[0]))
    if history > 50:
        chex.assert_trees_all_close(*relative(back, state), rtol=0, atol=1e-6)
    corrected = [
        (own[1].count, own[0].mu / (1 - 0.9 ** own[0].count), own[0].nu / (1 - 0.999 ** own[0].count))
        for own in (back, state)
    ]
    chex.assert_trees_all_close(*relative(*corrected), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "params", "message"),
    [
        (optax.adam(0.1), optax.adam(0.1), tree(), "`state` holds no"),
        (ab.adablock(0.1), optax.sgd(0.1), tree(), "`adam_state` holds no"),
        (ab.adablock(0.1), optax.MultiSteps(optax.adam(0.1), 2), tree(), "same wrappers"),
        (ab.block_rmsprop(0.1), optax.adam(0.1), tree(), "no first moment"),
        (ab.adablock(0.1), optax.adam(0.1), tree() | {"bias": jnp.ones(4)}, "'bias'"),
    ],
)
def test_to_adam_refuses(old, new, params, message):
    with pytest.raises(ValueError, match=message):
        ab.to_adam(old.init(tree()), new.init(params))


@pytest.mark.parametrize("muon", [optax.contrib.muon(0.1), optax.contrib.scale_by_muon()])
def test_from_adam_says_why_it_cannot_take_muons_state(muon):
    params = {"kernel": tree()["kernel"]}
    with pytest.raises(ValueError, match="Muon keeps no second moment"):
        ab.from_adam(take_steps(muon, params, [])[1], ab.adablock_muon(0.1).init(params))
