"""One of two `jax.distributed` processes. `tests/test_processes.py` starts them."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import adablock_optax as ab
from adablock_optax._src.solvers import agreement, dispatch
from adablock_optax._src.solvers.native import cpu
from tests.helpers import minimize, normal


def loss(weights):
    return jnp.mean((normal(64, 8) @ (weights - normal(8, 6, seed=1))) ** 2)


def on_both(function, array):
    """The function's result, with the array split along its last axis over the two processes."""
    spec = PartitionSpec(*[None] * (array.ndim - 1), "x")
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,)), spec)
    result = jax.jit(function)(jax.make_array_from_callback(array.shape, sharding, lambda index: array[index]))
    assert not result.is_fully_addressable
    return multihost_utils.process_allgather(result, tiled=True)


def train_together():
    """Steps are compared on given gradients: a sharded loss rounds differently, and training enlarges that."""
    tx, start, gradients = ab.adablock(0.1, eps=1e-3, block_size=4), np.zeros((8, 6), np.float32), normal(9, 8, 6)

    def last_step(gradients):
        return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], tx.init(gradients[0]), gradients)[1][-1]

    return {
        "first_loss": loss(start),
        "last_loss": loss(on_both(lambda weights: minimize(tx, loss, weights, 30), start)),
        "sharded": on_both(last_step, gradients),
        "alone": last_step(gradients),
        "solver": ab.solver_in_use(),
    }


def ask_in_turn():
    agreement.PATIENCE_MS = 1000
    if jax.process_index() == 0:
        ab.solver_in_use()
    multihost_utils.sync_global_devices("the first has asked")
    try:
        return {"solver": ab.solver_in_use()}
    except RuntimeError as error:
        return {"solver": str(error)}


def main(scenario, address, index, output):
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address, initialization_timeout=120)
    if "broken" in scenario and jax.process_index() == 1:
        dispatch.CANDIDATES["auto"] = (cpu.CpuSolver(Path(output).with_name("absent.so")),)
    np.savez(output, **(ask_in_turn() if "late" in scenario else train_together()))


if __name__ == "__main__":
    main(*sys.argv[1:])
