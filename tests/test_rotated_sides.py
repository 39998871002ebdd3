"""Which sides of which leaves are rotated, and that each matrix of a stack is alone."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.helpers import normal, relative, run, step_errors


def rotated_adam(**options):
    return ab.rotate(optax.scale_by_adam(), sides="both", **options)


def bases(params, **options):
    return jax.tree.map(jnp.shape, jax.eval_shape(rotated_adam(**options).init, params).bases)


def expected_for(matrices):
    def adam(rotated):
        return reference.directions(rotated, reference.singletons(matrices.shape[1:]))

    return reference.rotated_directions(matrices, adam, "both", 0.99)


@pytest.mark.parametrize(
    ("module", "leaf", "shape", "role", "as_stack"),
    [
        ("Conv_0", "kernel", (3, 3, 2, 4), None, lambda x: x.reshape(-1, 1, 18, 4)),
        ("query", "kernel", (6, 2, 3), None, lambda x: x.reshape(-1, 1, 6, 6)),
        ("out", "kernel", (2, 3, 6), None, lambda x: x.reshape(-1, 1, 6, 6)),
        ("layers", "kernel", (3, 5, 4), None, lambda x: x),
        ("conv", "weight", (4, 2, 3, 3), None, lambda x: x.reshape(-1, 1, 4, 18).mT),
        ("odd", "w", (4, 3, 5), ab.Matrix(inputs=2, outputs=0, stack=1), lambda x: x.transpose(0, 2, 3, 1)),
        ("fused", "w", (5, 8), ab.Matrix(0, 1, groups=(1, 2)), lambda x: x.reshape(-1, 5, 2, 4).transpose(0, 2, 1, 3)),
    ],
    ids=["convolution", "query", "attention's output", "stack", "Equinox", "traced stack", "groups"],
)
def test_each_matrix_of_a_leaf_takes_the_references_steps(module, leaf, shape, role, as_stack, x64):
    gradients = normal(14, *shape).astype(float)
    found, _ = run(rotated_adam(axes=role and {f"{module}/{leaf}": role}), {module: {leaf: gradients}})
    for own, matrices in zip(*(as_stack(x).swapaxes(0, 1) for x in (found[module][leaf], gradients)), strict=True):
        assert step_errors(own, expected_for(matrices)).max() < 1e-3


def test_no_layer_of_a_stack_affects_another():
    tx, gradients = ab.rotated_adablock(0.1, block_size=4), normal(20, 4, 8, 6)
    usual, _ = run(tx, {"kernel": gradients})
    gradients[:, 1], gradients[12, 2, 0, 0], gradients[12, 3, 0, 0] = 0, 1e20, np.nan
    np.testing.assert_array_equal(run(tx, {"kernel": gradients})[0]["kernel"][:, 0], usual["kernel"][:, 0])


def test_vectors_and_lookup_tables_pass_through():
    gradients = {"bias": normal(5, 6), "embed": {"embedding": normal(5, 7, 6)}, "temperature": normal(5)}
    found, state = run(rotated_adam(), gradients)
    assert state.bases == {}
    chex.assert_trees_all_close(*relative(found, run(optax.scale_by_adam(), gradients)[0]), rtol=0, atol=1e-6)


def test_a_long_side_is_left_alone_and_so_is_the_long_side_of_a_thin_matrix():
    shapes = {"head": (512, 50_000), "adapter": (384, 8), "first": (2, 64), "last": (32, 1)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    small = {"adapter": {"outputs_1": (8, 8)}, "last": {"inputs_0": (32, 32)}}
    first = {"inputs_0": (2, 2), "outputs_1": (64, 64)}
    assert bases(params) == small | {"first": first, "head": {"inputs_0": (512, 512)}}
    assert bases(params, max_size=32) == small | {"first": {"inputs_0": (2, 2)}}


def test_traced_axes_find_the_sides_of_a_flax_attention_layer():
    model, x = nn.MultiHeadDotProductAttention(2, qkv_features=4, use_bias=False), normal(3, 5, 6)
    params = model.init(jax.random.key(0), x)["params"]
    axes = ab.trace_axes(lambda own: jnp.sum(model.apply({"params": own}, x) ** 2), params)
    found = bases(params, axes=axes)
    assert found["query/kernel"] == {"inputs_0": (6, 6), "outputs_1_2": (4, 4)}
    assert found["out/kernel"] == {"inputs_0_1": (4, 4), "outputs_2": (6, 6)}


def test_an_equinox_model_with_a_frozen_layer():
    params = eqx.filter(eqx.nn.MLP(3, 2, 5, 1, key=jax.random.key(0)), eqx.is_array)
    params = eqx.tree_at(lambda model: model.layers[1].weight, params, None)
    tx = ab.rotated_adablock(0.1)
    updates, state = tx.update(params, tx.init(params), params)
    assert jax.tree.map(jnp.shape, state[0].bases) == {"layers/0/weight": {"outputs_0": (5, 5)}}
    assert updates.layers[1].weight is None
    assert jnp.vdot(updates.layers[0].weight, params.layers[0].weight) < 0


@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (ab.rotated_adam(0.1), {"partition": ab.Diagonal(), "rotate": "both"}),
        (ab.rotated_adablock(0.1), {"rotate": "outputs"}),
    ],
)
def test_describe_counts_the_states_true_bytes(tx, options):
    params = {"kernel": jnp.ones((3, 20, 6), "bfloat16"), "bias": jnp.ones(6)}
    description = ab.describe(params, **options)
    assert description.state_bytes == sum(x.nbytes for x in jax.tree.leaves(tx.init(params)) if x.ndim)
    assert description.rotated["kernel"]["outputs"] == 6
    assert "6 outputs" in repr(description)
