"""What an update costs as a square matrix grows: its time a weight, and what eight devices exchange for it."""

import multiprocessing
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import adablock_optax as ab
from benchmarks.baselines.soap import scale_by_soap
from benchmarks.harness import cli, results
from benchmarks.timing import clock, traffic

WIDTHS = (128, 256, 512, 1024, 2048, 4096)
DEVICES = 8
REFRESH = 10
OPTIMIZERS = {
    "AdamW": optax.adamw(1e-3),
    "AdaBlock-16": ab.adablockw(1e-3),
    "AdaBlock-32": ab.adablockw(1e-3, block_size=32),
    "AdaBlock-32 + Muon": ab.adablock_muon(1e-3, block_size=32),
    "Muon": optax.contrib.muon(1e-3),
    "SOAP": scale_by_soap(every=REFRESH),
}
SOAP_STEPS = {10 * REFRESH + 1: 1 - 1 / REFRESH, 10 * REFRESH: 1 / REFRESH}
"""The count before an ordinary step of SOAP and before one that refreshes its bases, each with its share of steps."""


def kinds_of_step(name: str) -> list[tuple[optax.GradientTransformation, float]]:
    """Each kind of step, with its share. A fixed count lets the compiler drop SOAP's other branches."""
    tx = OPTIMIZERS[name]

    def at(count: int) -> optax.GradientTransformation:
        def update(gradients: Any, state: Any, params: Any) -> Any:
            fixed = jax.tree.map(lambda x: jnp.int32(count) if x.dtype == jnp.int32 else x, state)
            return tx.update(gradients, fixed, params)

        return optax.GradientTransformation(tx.init, update)

    return [(at(count), share) for count, share in SOAP_STEPS.items()] if name == "SOAP" else [(tx, 1.0)]


def _busy_state(tx: optax.GradientTransformation, width: int) -> Any:
    """A state in which nothing is zero, and V has full rank. Solvers finish unfairly early otherwise."""
    state = jax.eval_shape(tx.init, {"kernel": jax.ShapeDtypeStruct((width, width), jnp.float32)})

    def filled(like: Any, small: jax.Array) -> jax.Array:
        repeats = [size // own for size, own in zip(like.shape, small.shape, strict=True)]
        return jnp.tile(small, repeats) if small.ndim else jnp.copy(small)

    return jax.tree.map(filled, state, clock.warm_state(tx, {"kernel": jnp.ones((32, 32))}, 64))


def nanoseconds(width: int) -> dict[str, float]:
    """Each optimizer's mean time a weight. The large widths, where a call takes seconds, get one round."""
    params = {"kernel": jnp.ones((width, width))}
    calls: dict[Any, Callable[[], Any]] = {}
    for name, whole in OPTIMIZERS.items():
        state = _busy_state(whole, width)
        for tx, share in kinds_of_step(name):
            calls[name, share] = clock.updater(tx, params, jax.tree.map(jnp.copy, state))
    seconds = clock.race(calls, rounds=3 if width < 2048 else 1)
    return {
        name: 1e9 * sum(share * time for (own, share), time in seconds.items() if own == name) / width**2
        for name in OPTIMIZERS
    }


def exchanged(name: str, width: int, axis: int) -> float:
    """The mean bytes that a device receives in a step, when the matrix and its state are split along `axis`."""
    mesh = jax.make_mesh((DEVICES,), ("devices",), (AxisType.Auto,))

    def split(like: Any) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec(*[None] * axis, "devices") if like.ndim > 1 else PartitionSpec()
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(mesh, spec))

    def received(tx: optax.GradientTransformation) -> int:
        params = {"kernel": split(jax.ShapeDtypeStruct((width, width), jnp.float32))}
        state = jax.tree.map(split, jax.eval_shape(tx.init, params))
        step = jax.jit(tx.update, out_shardings=jax.tree.map(lambda x: x.sharding, (params, state)))
        return traffic.bytes_received(step.lower(params, state, params).compile().as_text())

    return sum(share * received(tx) for tx, share in kinds_of_step(name))


def traffic_table() -> list[dict[str, Any]]:
    """It needs a process in which JAX has not started. The devices are the CPU's, and nothing is run."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    return [
        {"width": width, "split along": side} | {name: exchanged(name, width, axis) / 1e6 for name in OPTIMIZERS}
        for width in WIDTHS
        for axis, side in enumerate(("inputs", "outputs"))
    ]


if __name__ == "__main__":  # It needs about 10 GB of memory.
    folder = cli.parser(__doc__, reads_data=False).parse_args().results
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        exchanges = fresh.apply(traffic_table)
    rows = [{"width": width} | nanoseconds(width) for width in WIDTHS]
    lines = {name: [WIDTHS, [row[name] for row in rows]] for name in OPTIMIZERS}
    axes = {"xlabel": "width", "ylabel": "nanoseconds a weight", "xscale": "log", "yscale": "log"}
    tables = {"growth in time": rows, "growth in traffic": exchanges}
    results.save(folder / "growth.json", tables=tables, figures={"growth": [{"lines": lines, "axes": axes}]})
