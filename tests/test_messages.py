"""Where warnings point, and what errors show of a wrong argument."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

import adablock_optax as ab

UNNAMED = [(jnp.ones((8, 4)), jnp.ones(4))]
PARAMS = {"layer": {"kernel": jnp.full((8, 4), 0.123)}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ab.adablock(0.1).init(UNNAMED), "'0/0' has a position and no name.*trace_axes"),
        (lambda: jax.jit(optax.MultiSteps(ab.adablockw(0.1), 2).init)(UNNAMED), "no name"),
        (lambda: TrainState.create(apply_fn=None, params=UNNAMED, tx=ab.adablock(0.1)), "no name"),
        (lambda: ab.adablock(0.1).init(jnp.ones(4)), "every leaf diagonal"),
        (lambda: ab.describe(PARAMS, ab.by_path({"kernal": ab.Full()})), "matches no leaf"),
        (lambda: ab.orthogonalize().init({"w": jnp.ones((3, 8, 8))}), "stacked kernels"),
        (lambda: ab.trace_axes(lambda params: 0.0, PARAMS), "is unused"),
    ],
)
def test_a_warning_points_at_the_users_call(call, message):
    with pytest.warns(UserWarning, match=message) as caught:
        call()
    assert [(own.filename, own.lineno) for own in caught] == [(__file__, inspect.getsourcelines(call)[1])]


def test_a_list_raises_no_doubt_once_its_axes_are_stated():
    assert list(ab.describe(UNNAMED).notes) == ["0/0"]
    assert ab.describe(UNNAMED, axes={"0/0": ab.Matrix(0, 1)}).notes == {}
    assert ab.describe(UNNAMED, ab.Blocks(16, axis=0)).notes == {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ab.describe(PARAMS, PARAMS), r"`partition` at 'layer/kernel'.*an array of shape \(8, 4\)"),
        (lambda: ab.describe(ab.adablock(0.1), PARAMS), "`params` must hold arrays, but has a function at 'init'"),
        (lambda: ab.describe(PARAMS, axes=PARAMS), "`axes`.*'layer' to a value of type dict"),
        (lambda: ab.describe(PARAMS, axes=[PARAMS]), "`axes`.*type list"),
        (lambda: ab.describe(PARAMS, muon=PARAMS), r"an array of shape \(8, 4\) at 'layer/kernel'"),
        (lambda: ab.describe(PARAMS, block_size=PARAMS), "`block_size`.*type dict"),
        (lambda: ab.describe(PARAMS, nu_bits=PARAMS), "`nu_bits`.*type dict"),
        (lambda: ab.by_path(PARAMS), r"`patterns\['layer'\]`.*type dict"),
        (lambda: ab.adablock(0.1, PARAMS), "`b1`.*type dict"),
        (lambda: ab.adablock(0.1, b2=PARAMS["layer"]["kernel"]), r"`b2`.*an array of shape \(8, 4\)"),
    ],
)
def test_an_error_names_a_wrong_arguments_type_and_prints_no_array(call, message):
    with pytest.raises(TypeError, match=message) as caught:
        call()
    assert "0.123" not in str(caught.value)
