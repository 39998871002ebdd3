"""What an update costs beside Muon's as matrices grow: its time, its multiply-adds, and what eight devices exchange."""

import math
import multiprocessing
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.baselines.soap import soap
from benchmarks.harness import cli, results
from benchmarks.timing import clock, traffic

WIDTHS, SPLIT_WIDTH, DEVICES = (64, 256, 1024, 2048), 4096, 8
STRETCH = 10
"""The updates that are timed together, so that a refresh at every tenth step gets its true share."""
PAST_THE_START = 100
"""The count from which updates are timed, since the first steps all refresh."""
COUNTED = {
    "Muon": optax.contrib.muon(1e-3),
    "adablockw": ab.adablockw(1e-3),
    "rotated_adam": ab.rotated_adam(1e-3),
    "rotated_adablock": ab.rotated_adablock(1e-3),
}
"""All their steps are alike, so their work can be counted from the program."""
TIMED = COUNTED | {
    "SOAP, every=1": soap(1e-3, every=1),
    "rotated_adam, every=10": ab.rotated_adam(1e-3, every=10),
    "rotated_adablock, every=10": ab.rotated_adablock(1e-3, every=10),
    "SOAP, every=10": soap(1e-3, every=10),
}


def nanoseconds(width: int) -> dict[str, float]:
    """Each optimizer's mean time a weight, on one square matrix."""
    params = {"kernel": jnp.zeros((width, width))}

    def stretch(tx: optax.GradientTransformation) -> Callable[[], Any]:
        warm = clock.warm_state(tx, params, 20)
        state = jax.tree.map(lambda x: jnp.full_like(x, PAST_THE_START) if x.dtype == jnp.int32 else x, warm)
        update = clock.updater(tx, params, state)
        return lambda: [update() for _ in range(STRETCH)]

    seconds = clock.race({name: stretch(tx) for name, tx in TIMED.items()}, rounds=3)
    return {name: 1e9 * time / STRETCH / width**2 for name, time in seconds.items()}


def multiply_adds(jaxpr: jax.extend.core.Jaxpr) -> int:
    """Those of a program's matrix products, with each loop as often as it runs, and each dearest branch."""
    total = 0
    for step in jaxpr.eqns:
        if step.primitive.name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            total += step.outvars[0].aval.size * math.prod(step.invars[0].aval.shape[axis] for axis in summed)
        inner = map(multiply_adds, jax.extend.core.jaxprs_in_params(step.params))
        total += max(inner) if step.primitive.name == "cond" else step.params.get("length", 1) * sum(inner)
    return total


def on_gpt2_small() -> list[dict[str, Any]]:
    """The products for the hidden matrices of twelve layers of width 768, with the queries, keys and values apart."""
    shapes = [(768, 768)] * 4 + [(768, 3072), (3072, 768)]
    params, counts = [{"kernel": jax.ShapeDtypeStruct(shape, jnp.float32)} for shape in shapes * 12], {}
    for name in ("Muon", "rotated_adam", "rotated_adablock"):
        tx = COUNTED[name]
        counts[name] = multiply_adds(jax.make_jaxpr(tx.update)(params, jax.eval_shape(tx.init, params), params).jaxpr)
    return [{"optimizer": name, "billions": x / 1e9, "÷ Muon": x / counts["Muon"]} for name, x in counts.items()]


def exchanged(name: str, width: int, axis: int) -> int:
    """The bytes that a device receives in a step, when a square matrix and its state are split along `axis`."""
    tx, mesh = COUNTED[name], jax.make_mesh((DEVICES,), ("devices",), (AxisType.Auto,))

    def split(like: Any) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec(*[None] * axis, "devices") if like.ndim > 1 else PartitionSpec()
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(mesh, spec))

    params = {"kernel": split(jax.ShapeDtypeStruct((width, width), jnp.float32))}
    state = jax.tree.map(split, jax.eval_shape(tx.init, params))
    step = jax.jit(tx.update, out_shardings=jax.tree.map(lambda x: x.sharding, (params, state)))
    return traffic.bytes_received(step.lower(params, state, params).compile().as_text())


def traffic_table() -> list[dict[str, Any]]:
    """In megabytes. It needs a process in which JAX has not started. The devices are the CPU's, and nothing is run."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    return [
        {"split along": side} | {name: exchanged(name, SPLIT_WIDTH, axis) / 1e6 for name in COUNTED}
        for axis, side in enumerate(("inputs", "outputs"))
    ]


if __name__ == "__main__":
    folder = cli.parser(__doc__, reads_data=False).parse_args().results
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        tables = {"growth in traffic": fresh.apply(traffic_table), "growth in multiply-adds": on_gpt2_small()}
    times = {width: nanoseconds(width) for width in tqdm(WIDTHS)}
    tables["growth in nanoseconds"] = [{"width": width} | own for width, own in times.items()]
    tables["growth in time"] = [
        {"optimizer": name} | {f"÷ Muon at {width:,}": own[name] / own["Muon"] for width, own in times.items()}
        for name in list(TIMED)[1:]
    ]
    results.save(folder / "growth.json", tables=tables)
