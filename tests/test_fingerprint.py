"""Whatever keeps the meaning of Adam's state keeps ours usable, and another partition is still refused."""

import functools
import zlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.flatten_util import ravel_pytree

import adablock_optax as ab
from tests import released
from tests.family import every_optimizer, make, take_steps, tree
from tests.helpers import normal, relative
from tests.released import FIXTURES


def through_a_vector(state):
    vector, restore = ravel_pytree(state)
    return restore(vector)


def averaged_over_three_replicas(state):
    return jax.tree.map(lambda x: jnp.stack([x] * 3).mean(0), state)


@every_optimizer
@pytest.mark.matrix
def test_a_state_that_was_zeroed_ravelled_or_averaged(name):
    tx = make(name)
    params, state = take_steps(tx, tree(), range(1, 9))
    update, zeroed = jax.jit(tx.update), jax.tree.map(jnp.zeros_like, state)
    chex.assert_trees_all_equal(*relative(update(tree(9), zeroed, params), update(tree(9), tx.init(params), params)))
    chex.assert_trees_all_equal(
        *relative(update(tree(9), through_a_vector(state), params), update(tree(9), state, params))
    )
    found = tx.update(tree(9), averaged_over_three_replicas(state), params)[0]
    chex.assert_trees_all_close(*relative(found, update(tree(9), state, params)[0]), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, None),
        (ab.by_path({"b": ab.Blocks(4, 1)}),) * 2,
        ({"a": ab.Blocks(4, 0), "b": ab.Full()}, {"a": ab.Blocks(4, 0), "b": ab.Full(), "added": ab.Full()}),
    ],
    ids=["default", "by path", "pytree"],
)
@pytest.mark.matrix
def test_a_layer_added_by_a_partial_restore(before, after, tmp_path):
    def model(seed, names=("a", "b")):
        return {name: normal(*{"a": (20, 3), "b": (3, 5), "added": (7, 2)}[name], seed=seed) for name in names}

    old, new, larger = (
        ab.adablock(0.1, partition=before),
        ab.adablock(0.1, partition=after),
        model(9, ("a", "b", "added")),
    )
    _, state = take_steps(old, model(0), range(3), like=model)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        restored = checkpointer.restore(
            tmp_path / "state", ocp.args.PyTreeRestore(new.init(larger), partial_restore=True)
        )
    for update in (new.update, jax.jit(new.update)):
        updates, next_state = update(larger, restored)
        assert np.isfinite(updates.pop("added")).all()
        chex.assert_trees_all_close(*relative(updates, old.update(model(9), state)[0]), rtol=0, atol=1e-2)
        assert next_state[0].fingerprint == new.init(larger)[0].fingerprint


def test_the_same_blocks_may_be_asked_for_in_another_way():
    params, state = take_steps(ab.adablock(0.1, block_size=4), tree(), [1])
    spelled_out = ab.adablock(0.1, partition={"kernel": ab.Blocks(4, 0), "bias": ab.Diagonal()})
    chex.assert_trees_all_equal(
        *relative(*(take_steps(tx, params, [2], state)[0] for tx in (spelled_out, make("adablock"))))
    )


class Sized(ab.Chooser):
    """Not a dataclass, so its fields are unknown."""

    def __init__(self, size):
        self.size = size

    def choose(self, path, shape):
        return ab.Blocks(self.size, 0)


@pytest.mark.parametrize(
    ("saved", "asked"),
    [
        (ab.fan_in(16), ab.fan_in(17)),
        (ab.fan_in(16), ab.paper_partition(16)),
        (Sized(16), Sized(17)),
        ([ab.Blocks(16, 0), ab.Blocks(16, 1)], [ab.Blocks(16, 1), ab.Blocks(16, 0)]),
    ],
)
def test_another_partition_is_refused_outside_jit_until_the_fingerprint_is_cleared(saved, asked):
    params, tx = [jnp.ones((34, 34))] * 2, ab.adablock(0.1, partition=asked)
    state = through_a_vector(ab.adablock(0.1, partition=saved).init(params))
    with pytest.raises(ValueError, match="another partition"):
        tx.update(params, state)
    assert np.isfinite(tx.update(params, optax.tree.set(state, fingerprint=jnp.uint32(0)))[0]).all()


def test_a_version_1_fingerprint_is_checked_and_then_replaced():
    tx, saved = released.optimizer("adablock"), released.load(FIXTURES / "v1" / "model" / "adablock.msgpack")
    state = serialization.from_state_dict(tx.init(released.LEAVES), saved["state"])
    with pytest.raises(ValueError, match="another partition"):
        ab.diagnostics(state, block_size=17)
    for own in (state, through_a_vector(state)):
        assert tx.update(released.LEAVES, own)[1][0].fingerprint == tx.init(released.LEAVES)[0].fingerprint


def test_the_fingerprint_is_as_documented():
    blocks, request = zlib.crc32(b"version 1;diagonal;runs 8 along 0") % 1024, zlib.crc32(b"FanIn(16)") % 1024
    assert ab.adablock(0.1).init(tree())[0].fingerprint == blocks * 2**14 + request * 2**4 + 3


@pytest.mark.parametrize(
    ("chooser", "spelled"),
    [
        (ab.fan_in(4), "FanIn(4)"),
        (ab.fan_in(4, axes={"kernel": ab.Matrix(0, 1)}), "TracedFanIn(4,<axes>)"),
        (ab.paper_partition(4), "PaperPartition(4)"),
        (ab.by_path({"bias": ab.Full()}, default=ab.Blocks(4, 0)), "ByPath(((bias,Full())),Blocks(4,0))"),
    ],
)
def test_renaming_a_private_class_keeps_the_fingerprint(chooser, spelled, request):
    request.addfinalizer(functools.partial(setattr, type(chooser), "__name__", type(chooser).__name__))
    type(chooser).__name__ = "Renamed"
    fingerprint = int(ab.adablock(0.1, partition=chooser).init(tree())[0].fingerprint)
    assert fingerprint >> 4 & 1023 == zlib.crc32(spelled.encode()) % 1024
