"""Choosers, `describe`, and the errors of a bad partition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adablock_optax as ab
from tests import reference
from tests.helpers import normal, run, step_errors

PARAMS = {"layers": [{"kernel": jnp.zeros((10, 6)), "bias": jnp.zeros(6)}], "head": {"kernel": jnp.zeros((6, 2))}}


def rules(partition):
    return {row.path: row.rule for row in ab.describe(PARAMS, partition).rows}


@pytest.mark.parametrize(
    ("path", "shape", "fan_in", "paper"),
    [
        ("Dense_0/kernel", (64, 32), ab.Blocks(8, -2), ab.Blocks(8, -1)),
        ("Dense_0/bias", (32,), ab.Diagonal(), ab.Diagonal()),
        ("stack/bias", (12, 32), ab.Diagonal(), ab.Diagonal()),
        ("norm/scale", (12, 32), ab.Diagonal(), ab.Diagonal()),
        ("Embed_0/embedding", (100, 32), ab.Diagonal(), ab.Blocks(8, -1)),
        ("Conv_0/kernel", (3, 3, 16, 32), ab.Blocks(8, -2), ab.Blocks(None, (-4, -3))),
        ("Conv_0/kernel", (1, 1, 16, 32), ab.Blocks(8, -2), ab.Diagonal()),
        ("query/kernel", (64, 4, 16), ab.Blocks(8, -3), ab.Blocks(8, -1)),
        ("value/kernel", (12, 64, 4, 16), ab.Blocks(8, -3), ab.Blocks(8, -1)),
        ("key/kernel", (12, 64, 64), ab.Blocks(8, -2), ab.Blocks(8, -1)),
        ("out/kernel", (4, 16, 64), ab.Blocks(8, -2), ab.Blocks(8, -1)),
        ("linear/weight", (32, 64), ab.Blocks(8, 1), ab.Blocks(8, -2)),
        ("conv/weight", (32, 16, 3, 3), ab.Blocks(8, 1), ab.Blocks(None, (-2, -1))),
    ],
)
def test_choosers(path, shape, fan_in, paper):
    assert ab.fan_in(8).choose(tuple(path.split("/")), shape) == fan_in
    assert ab.paper_partition(8).choose(tuple(path.split("/")), shape) == paper


def test_by_path_takes_the_first_match_and_a_tree_can_be_a_prefix():
    expected = {"head/kernel": ab.Full(), "layers/0/bias": ab.Diagonal(), "layers/0/kernel": ab.Blocks(3, -2)}
    assert rules(ab.by_path({"^head": ab.Full(), "kernel$": ab.fan_in(3)})) == expected
    assert rules({"head": ab.Full(), "layers": ab.fan_in(3)}) == expected


def test_rules_and_choosers_are_hashable_and_not_callable():
    def build():
        return [
            ab.Blocks(4, [0, 1]),
            ab.Diagonal(),
            ab.Full(),
            ab.Groups([0, 0, 1]),
            ab.fan_in(),
            ab.by_path({"a": ab.Full()}),
        ]

    assert len({*build(), *build()}) == len(build())
    assert not any(map(callable, build()))


def test_describe_counts_the_real_state_from_shapes_alone():
    description = ab.describe(jax.eval_shape(lambda: PARAMS), block_size=4)
    moments = ab.adablock(0.1, block_size=4).init(PARAMS)[0]
    assert description.state_bytes == sum(x.nbytes for x in jax.tree.leaves((moments.mu, moments.nu)))
    assert description.adam_bytes == 2 * 4 * 78
    assert [(row.block_size, row.blocks) for row in description.rows] == [(4, 4), (1, 6), (4, 18)]
    assert "layers/0/kernel" in str(description)
    assert description._repr_html_().count("<tr>") == 4


def test_partitions_that_do_nothing_warn():
    with pytest.warns(UserWarning, match="'atention' matches no leaf"):
        ab.adablock(0.1, partition=ab.by_path({"atention": ab.Full()})).init(PARAMS)
    with pytest.warns(UserWarning, match="every leaf diagonal"):
        ab.adablock(0.1).init(jnp.zeros(100))


@pytest.mark.parametrize(
    ("partition", "message"),
    [
        (ab.Blocks(4, 2), "'head/kernel'.*axis 2 is out of range"),
        (ab.Blocks(4, (0, -2)), "'head/kernel'.*twice"),
        (ab.Groups(np.zeros((2, 6), int)), r"'head/kernel'.*`labels` has shape \(2, 6\)"),
        (ab.by_path({"bias": ab.Blocks(4, 1)}), "'layers/0/bias'.*axis 1 is out of range"),
        ({"head": ab.Full(), "layers": [dict.fromkeys(("kernel", "bias"), ab.Blocks(4, 1))]}, "'layers/0/bias'.*range"),
        ({"head": ab.Full()}, "no rule for leaf 'layers/0/bias'"),
        ({"head": ab.Full(), "layers": ab.Full(), "tail": ab.Full()}, "'tail', which is not in the parameters"),
        ({"head": 4, "layers": ab.Full()}, "`partition` at 'head' must be a rule"),
        (ab.fan_in, "`partition` must be a rule"),
    ],
)
def test_a_bad_partition_names_the_leaf(partition, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ab.adablock(0.1, partition=partition).init(PARAMS)


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda: ab.Blocks(0, 0), "size"),
        (lambda: ab.Blocks(2.5, 0), "size"),
        (lambda: ab.Blocks(2, "rows"), "axis"),
        (lambda: ab.Groups([0.5]), "labels"),
        (lambda: ab.fan_in(-1), "size"),
        (lambda: ab.by_path({"(": ab.Full()}), "patterns"),
        (lambda: ab.by_path({}, default=3), "default"),
        (lambda: ab.adablock(0.1, block_size=0), "block_size"),
        (lambda: ab.adablock(0.1, block_size=4, partition=ab.Full()), "block_size"),
        (lambda: ab.adablock(0.1, solver="svd"), "solver"),
        (lambda: ab.adablock(0.1, b2=1.0), "b2"),
        (lambda: ab.adablock(0.1, eps=-1.0), "eps"),
        (lambda: ab.adablock(0.1, mu_dtype=jnp.int8), "mu_dtype"),
        (lambda: ab.adablock_clip(0.1, gamma=0.0), "gamma"),
        (lambda: ab.adablock_muon(0.1, consistent_rms=0.0), "consistent_rms"),
        (lambda: ab.clip_spectrum(2.0, 1.0), "lower"),
        (lambda: ab.radablock(0.1, num_layers=-1), "num_layers"),
        (lambda: ab.radablock(0.1, seed=0.5), "seed"),
    ],
)
def test_a_bad_argument_is_named(call, argument):
    with pytest.raises((TypeError, ValueError), match=f"`{argument}`"):
        call()


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(
    "give",
    [
        lambda rule: rule,
        lambda rule: {"model": rule},
        lambda rule: ab.by_path({"model": rule}),
        lambda rule: ab.by_path({"kernel": rule}, default=rule),
    ],
    ids=["alone", "for a subtree", "under a pattern", "as the default"],
)
def test_a_rule_for_many_leaves_passes_over_those_that_it_cannot_suit(give, axis):
    gradients = {"model": {"kernel": normal(12, 6, 4), "bias": normal(12, 4), "temperature": normal(12)}}
    found, _ = run(ab.scale_by_adablock(partition=give(ab.Blocks(4, axis))), gradients)
    for name, own in gradients["model"].items():
        shape = own.shape[1:]
        blocks = reference.runs(shape, 4, axis) if len(shape) >= -axis else reference.singletons(shape)
        assert step_errors(found["model"][name], reference.directions(own, blocks))[8:].max() < 1e-3


def test_the_warning_of_no_blocks_gives_advice_that_works():
    for params in ({"location": jnp.ones(20), "scale": 1.0}, {"scale": 1.0}):
        with pytest.warns(UserWarning, match=r"as in Adam.*partition=ab.Blocks\(16, axis=-1\)"):
            ab.adablock(0.1).init(params)
        rows = ab.describe(params, ab.Blocks(16, axis=-1)).rows
        assert [row.block_size for row in rows] == [16, 1][-len(params) :]
