"""One of two `jax.distributed` processes. It trains a model sharded over both, and then alone."""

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


def train_together():
    train = jax.jit(lambda weights: minimize(ab.adablock(0.1, eps=1e-3, block_size=4), loss, weights, 30))
    start = np.zeros((8, 6), np.float32)
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,)), PartitionSpec(None, "x"))
    trained = train(jax.make_array_from_callback(start.shape, sharding, lambda index: start[index]))
    assert not trained.is_fully_addressable
    sharded = multihost_utils.process_allgather(trained, tiled=True)
    losses = {"first_loss": loss(start), "last_loss": loss(sharded)}
    return {"solver": ab.solver_in_use(), "sharded": sharded, "alone": train(start), **losses}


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
