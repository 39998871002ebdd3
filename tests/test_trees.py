"""Unusual leaves and trees."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests.family import every_optimizer, make, take_steps, tree
from tests.helpers import both_solvers, normal, relative, run


@every_optimizer
def test_bare_none_scalar_empty_and_python_leaves(name):
    def odd(seed):
        return {
            "kernel": tree(seed)["kernel"],
            "none": None,
            "0-d": jnp.array(0.5),
            "empty": jnp.ones((0, 4)),
            "float": 0.5,
        }

    found, _ = take_steps(make(name), odd(0), [1, 2], like=odd)
    bare, _ = take_steps(make(name), tree()["kernel"], [1, 2], like=lambda seed: tree(seed)["kernel"])
    chex.assert_trees_all_close(*relative(found["kernel"], bare), rtol=0, atol=1e-5)
    assert found["none"] is None
    assert found["empty"].shape == (0, 4)
    assert found["0-d"] == pytest.approx(found["float"])
    assert found["float"] < 0.5


@every_optimizer
def test_a_tree_with_no_leaves(name):
    tx = make(name)
    assert tx.update({}, tx.init({}), {})[0] == {}


@every_optimizer
@pytest.mark.parametrize(("dtype", "advice"), [("int32", "masked"), ("complex64", "split_real_and_imaginary")])
def test_integer_and_complex_leaves_are_refused_by_path(name, dtype, advice):
    with pytest.raises(TypeError, match=f"'layer/odd'.*{dtype}.*{advice}"):
        make(name).init({"layer": {"kernel": jnp.ones((8, 3)), "odd": jnp.ones((4, 2), dtype)}})


def test_complex_leaves_work_as_the_error_advises():
    parts = normal(6, 8, 3), normal(6, 8, 3, seed=1)
    found, _ = run(optax.contrib.split_real_and_imaginary(make("adablock")), parts[0] + 1j * parts[1])
    chex.assert_trees_all_close(*relative((found.real, found.imag), run(make("adablock"), parts)[0]), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["adablock", "ada_fd"])
def test_a_gradient_of_another_shape_is_refused_by_path(name):
    tx = make(name)
    with pytest.raises(ValueError, match=r"'kernel' has shape \(3, 8\)"):
        tx.update({"kernel": jnp.ones((3, 8)), "bias": jnp.ones(3)}, tx.init(tree()), tree())


@both_solvers
@pytest.mark.parametrize("partition", [ab.fan_in(4), ab.paper_partition(4)])
@pytest.mark.matrix
def test_stacked_layers_never_mix(solver, partition):
    shapes = {
        "mlp": {"kernel": (6, 4), "bias": (4,)},
        "query": {"kernel": (6, 2, 2), "bias": (2, 2)},
        "norm": {"scale": (6,)},
    }
    stack = jax.tree.map(lambda shape: normal(8, 3, *shape), shapes, is_leaf=lambda x: isinstance(x, tuple))
    tx = ab.adablock(0.1, partition=partition, solver=solver)
    second = jax.tree.map(lambda x: np.ascontiguousarray(x[:, 1]), (stack, run(tx, stack)[0]))
    chex.assert_trees_all_close(*relative(second[1], run(tx, second[0])[0]), rtol=0, atol=2e-3)
