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


def sides(params, **options):
    """By leaf, each rotated side's length and tiles."""
    found = ab.describe(params, ab.Diagonal(), rotate="both", **options)
    return {
        path: {side: (n, found.tiles[path][side]) for side, n in own.items()} for path, own in found.rotated.items()
    }


def expected_for(matrices):
    return reference.rotated_directions(matrices, "both", 0.9, 0.999, decay=0.99, floor=0)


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
    assert ab.diagnostics(state) == {}
    chex.assert_trees_all_close(*relative(found, run(optax.scale_by_adam(), gradients)[0]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("names", ["abc", "abcdefghijklmnopq"], ids=["few", "many"])
def test_leaves_that_share_their_products_do_not_affect_one_another(names, x64):
    gradients = {name: normal(14, 5, 4, seed=ord(name)).astype(float) for name in names}
    gradients["b"][5, 0, 0], gradients["b"][7, 1, 1] = 1e20, np.nan
    found, _ = run(rotated_adam(), gradients)
    assert max(step_errors(found[name], expected_for(gradients[name])).max() for name in names if name != "b") < 1e-6


def test_a_long_side_is_cut_into_tiles_and_the_long_side_of_a_thin_matrix_is_left_alone():
    shapes = {"head": (512, 50_000), "adapter": (384, 8), "first": (2, 64), "up": (768, 3072), "wide": (4096, 4096)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    assert sides(params) == {
        "head": {"inputs": (512, 1)},
        "adapter": {"outputs": (8, 1)},
        "first": {"inputs": (2, 1), "outputs": (64, 1)},
        "up": {"inputs": (768, 1), "outputs": (3072, 3)},
        "wide": {"inputs": (4096, 1), "outputs": (4096, 1)},
    }
    assert sides(params, max_size=1000)["wide"] == {"inputs": (4096, 5), "outputs": (4096, 5)}


@pytest.mark.parametrize("shape", [(512, 1, 64), (512, 2, 64), (768, 50_257), (4096, 8)])
@pytest.mark.filterwarnings("ignore:.*guessed from their names")
def test_thin_matrices_and_stacks_of_them_keep_their_state_in_proportion(shape):
    params = jax.ShapeDtypeStruct(shape, "float32")
    ours, adams = (jax.tree.leaves(jax.eval_shape(tx.init, params)) for tx in (ab.rotated_adam(1.0), optax.adam(1.0)))
    assert sum(x.size * x.dtype.itemsize for x in ours) < 1.7 * sum(x.size * x.dtype.itemsize for x in adams)


def test_traced_axes_find_the_sides_of_a_flax_attention_layer():
    model, x = nn.MultiHeadDotProductAttention(2, qkv_features=4, use_bias=False), normal(3, 5, 6)
    params = model.init(jax.random.key(0), x)["params"]
    axes = ab.trace_axes(lambda own: jnp.sum(model.apply({"params": own}, x) ** 2), params)
    found = sides(params, axes=axes)
    assert found["query/kernel"] == {"inputs": (6, 1), "outputs": (4, 1)}
    assert found["out/kernel"] == {"inputs": (4, 1), "outputs": (6, 1)}


def test_an_equinox_model_with_a_frozen_layer():
    params = eqx.filter(eqx.nn.MLP(3, 2, 5, 1, key=jax.random.key(0)), eqx.is_array)
    params = eqx.tree_at(lambda model: model.layers[1].weight, params, None)
    tx = ab.rotated_adablock(0.1)
    updates, state = tx.update(params, tx.init(params), params)
    assert state[0].outputs.layers[0].weight.shape == (5, 3, 4)  # 15 weights hold 2 × 5² floats in 4 slots.
    assert updates.layers[1].weight is None
    assert jnp.vdot(updates.layers[0].weight, params.layers[0].weight) < 0


@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (ab.rotated_adam(0.1), {"rotate": "both"}),
        (ab.rotated_adablock(0.1), {"rotate": "outputs"}),
    ],
)
def test_describe_counts_the_states_true_bytes(tx, options):
    params = {"kernel": jnp.ones((3, 20, 6), "bfloat16"), "bias": jnp.ones(6)}
    description = ab.describe(params, **options)
    assert description.state_bytes == sum(x.nbytes for x in jax.tree.leaves(tx.init(params)) if x.ndim)
    assert description.rotated["kernel"]["outputs"] == 6
    assert "6 outputs" in repr(description)
