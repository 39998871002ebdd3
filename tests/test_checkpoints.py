"""State resumes exactly, moves between solvers and devices, and is refused under another partition."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from tests import reference
from tests.family import every_optimizer, make, take_steps, tree
from tests.helpers import normal, relative, run, step_errors


def through_flax(state, template, folder):
    return serialization.from_bytes(template, serialization.to_bytes(state))


def through_orbax(state, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", {"optimizer": state})
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", {"optimizer": template})["optimizer"]


@every_optimizer
@pytest.mark.parametrize("through", [through_flax, through_orbax])
@pytest.mark.matrix
def test_resumes_bit_for_bit(name, through, tmp_path):
    params, state = take_steps(make(name), tree(), [1, 2])
    restored = through(state, make(name).init(params), tmp_path)
    chex.assert_trees_all_equal(
        *relative(take_steps(make(name), params, [3, 4], restored), take_steps(make(name), params, [3, 4], state))
    )


@pytest.mark.several_devices
@pytest.mark.parametrize(("first", "second"), [("native", "eigh"), ("eigh", "native")])
def test_resumes_on_another_solver_and_device_count(first, second, tmp_path):
    def placed(array, devices):
        return jax.device_put(array, NamedSharding(jax.make_mesh((devices,), ("x",), (AxisType.Auto,)), P(None, "x")))

    def template(tx, devices):
        fresh = tx.init(placed(gradients[0], devices))
        whole = NamedSharding(fresh[0].nu.sharding.mesh, P())
        return jax.tree.map(lambda x: x if x.ndim else jax.device_put(x, whole), fresh)

    gradients, before, after = normal(9, 8, 8), make("block_amsgrad", first), make("block_amsgrad", second)
    _, state = run(before, gradients[:8], template(before, 4))
    restored = through_orbax(state, template(after, 2), tmp_path)
    assert len(restored[0].nu.devices()) == 2
    found, _ = jax.jit(after.update)(placed(gradients[8], 2), restored)
    chex.assert_trees_all_close(
        *relative(found, -0.1 * reference.directions(gradients, reference.runs((8, 8), 4, 0), amsgrad=True)[8]),
        rtol=0,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("saved", "asked"),
    [
        (ab.Blocks(8, 0), ab.Blocks(9, 0)),
        (ab.Blocks(8, 0), ab.Blocks(8, 1)),
        (ab.Groups(np.arange(324).reshape(18, 18) // 2), ab.Groups(np.arange(324).reshape(18, 18) % 162)),
    ],
)
def test_state_from_another_partition_is_refused_outside_jit(saved, asked):
    params, tx = jnp.ones((18, 18)), ab.adablock(0.1, partition=asked)
    state = through_flax(ab.adablock(0.1, partition=saved).init(params), tx.init(params), None)
    with pytest.raises(ValueError, match="another partition"):
        tx.update(params, state)
    np.testing.assert_allclose(*(jax.jit(tx.update)(params, own)[0] for own in (state, tx.init(params))))


@pytest.mark.parametrize("name", ["rotated_adam", "rotated_adablock", "adablockw", "ada_fd"])
def test_the_state_of_another_optimizer_or_one_with_no_types_is_refused_with_the_way_out(name):
    tx, other = make(name), make("adablock" if "rotated" in name else "rotated_adam")
    plain = serialization.to_state_dict(tx.init(tree()))
    for state in (optax.adamw(0.1).init(tree()), other.init(tree()), plain):
        with pytest.raises(ValueError, match=r"`state` is not this optimizer's. Start from its init"):
            tx.update(tree(), state, tree())


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_reshaped_leaf_is_not_blamed_on_new_axes():
    states = (ab.rotated_adam(0.1).init({"kernel": jnp.ones((8, outputs))}) for outputs in (8, 6))
    with pytest.raises(ValueError, match=r"Leaf 'kernel' is \(8, 8\) in `state`, but \(8, 6\)"):
        ab.migrate(*states)


def test_the_default_partition_is_part_of_the_format():
    """Blocks of 16 and of 17 have states of one shape, so this looks at which coordinates step together."""
    gradients, tx = {"kernel": normal(40, 100, 3), "bias": normal(40, 3)}, ab.scale_by_adablock()
    updates, _ = run(tx, gradients)
    for name, blocks in {"kernel": reference.runs((100, 3), 16, 0), "bias": reference.singletons((3,))}.items():
        assert step_errors(updates[name], reference.directions(gradients[name], blocks))[-3:].max() < 1e-3
