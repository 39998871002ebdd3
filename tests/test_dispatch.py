"""Which solver a leaf gets, and what the user is told."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adablock_optax as ab
from adablock_optax._src.basics import messages
from adablock_optax._src.solvers import dispatch
from tests.family import make, tree


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(dispatch, "_warn_once", messages.warn_once())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("solver", ["auto", "native", "eigh"])
@pytest.mark.parametrize(("size", "dtype"), [(1, "float32"), (16, "bfloat16"), (16, "float64"), (128, "float32")])
def test_solver_in_use_names_what_is_in_the_program(solver, size, dtype, x64):
    tx, params = ab.adablock(0.1, partition=ab.Full(), solver=solver), jnp.ones(size, dtype)
    text = jax.jit(tx.update).lower(params, tx.init(params)).as_text()
    found = "native" if "adablock_solve" in text else "eigh" if "syevd" in text else "diagonal"
    assert ab.solver_in_use(solver, size, dtype) == found
    assert found == ("diagonal" if size == 1 else "eigh" if solver == "eigh" else "native")


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("solver", "fast", ValueError),
        ("solver", ["auto"], ValueError),
        ("block_size", 0, ValueError),
        ("block_size", 2.5, TypeError),
        ("dtype", "int32", TypeError),
        ("dtype", "complex64", TypeError),
        ("dtype", "nonsense", TypeError),
        ("dtype", None, TypeError),
    ],
)
def test_solver_in_use_names_a_bad_argument(name, value, error):
    with pytest.raises(error, match=f"`{name}`"):
        ab.solver_in_use(**{name: value})


def test_native_refuses_what_auto_hands_to_eigh():
    params = {"wide": jnp.ones((129, 1))}
    tx = ab.adablock(0.1, partition=ab.Full(), solver="native")
    with pytest.raises(ValueError, match=r"'wide'.*up to 128"):
        tx.update(params, tx.init(params))
    assert (ab.solver_in_use(block_size=128), ab.solver_in_use(block_size=129)) == ("native", "eigh")


def test_auto_warns_once_of_eigh_and_only_for_a_large_leaf(recwarn):
    def warned(solver, **columns):
        tx = ab.adablock(0.1, block_size=129, solver=solver)
        params = {name: jax.ShapeDtypeStruct((129, n), jnp.float32) for name, n in columns.items()}
        jax.eval_shape(tx.update, params, jax.eval_shape(tx.init, params))
        return [str(warning.message) for warning in recwarn]

    assert warned("auto", small=3) == warned("eigh", large=500) == []
    (message,) = warned("auto", large=500, larger=600)
    assert re.search("Leaf 'large'.*eigh.*up to 128", message)


@dataclasses.dataclass(frozen=True)
class Sign(ab.Solver):
    name = "sign"

    def refusal(self, size, dtype):
        return None if size <= 4 else "It takes blocks of up to 4."

    def solve(self, operands, scalars, size, axis, platform):
        return jnp.sign(operands.direction), operands.peaks


def test_a_solver_of_ones_own():
    gradient = tree()["kernel"]
    tx = ab.block_rmsprop(-1.0, block_size=4, solver=Sign())
    np.testing.assert_array_equal(jax.jit(tx.update)(gradient, tx.init(gradient))[0], np.sign(gradient))
    assert ab.solver_in_use(Sign(), 4) == "sign"
    with pytest.raises(ValueError, match="up to 4"):
        ab.solver_in_use(Sign(), 5)


@pytest.mark.parametrize(
    ("name", "scopes"),
    [
        ("radablock_clip", ["block_moments", "random_layer_mask", "clip_spectrum", "precondition", "native"]),
        ("adablock_muon", ["orthogonalize"]),
        ("ada_fd", ["ada_fd"]),
    ],
)
def test_a_profiler_sees_each_stage(name, scopes):
    tx = make(name)
    text = jax.jit(tx.update).lower(tree(), tx.init(tree()), tree()).compile().as_text()
    assert set(scopes) <= {scope for path in re.findall(r'op_name="(.*?)"', text) for scope in path.split("/")}
