"""What the rotated optimizers cost beside Muon: the time of an update, its multiply-adds, and its compilation."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import optax
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.baselines.soap import soap
from benchmarks.harness import cli, results
from benchmarks.timing import clock

STRETCH = 10
"""The updates that are timed together. Each interval divides it, so the refreshes get their true share."""
PAST_THE_START = 100
"""The count from which updates are timed, since the first steps all refresh."""
ALIASES = {"rotated_adam": ab.rotated_adam, "rotated_adablock": ab.rotated_adablock}


def update_times(width: int, every: int) -> dict[str, Any]:
    """One row of the table, for one square matrix."""
    params = {"kernel": jnp.zeros((width, width))}

    def stretch(tx: optax.GradientTransformation) -> Callable[[], Any]:
        state = jax.tree.map(
            lambda x: jnp.full_like(x, PAST_THE_START) if x.dtype == jnp.int32 else x, clock.warm_state(tx, params, 20)
        )
        update = clock.updater(tx, params, state)
        return lambda: [update() for _ in range(STRETCH)]

    rotating = {"SOAP": functools.partial(soap, b1=0.9, b2=0.99), **ALIASES}
    optimizers = {"Muon": optax.contrib.muon(1e-3)} | {name: own(1e-3, every=every) for name, own in rotating.items()}
    times = clock.race({name: stretch(tx) for name, tx in optimizers.items()}, rounds=3)
    beside = clock.ratios(times, *(f"{name} ÷ Muon" for name in rotating))
    return {"width": width, "every": every, "Muon, ms": 1e3 * times["Muon"] / STRETCH} | beside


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


def kernels(shapes: list[tuple[int, int]]) -> list[dict[str, jax.ShapeDtypeStruct]]:
    """An abstract model with a layer of each shape."""
    return [{"kernel": jax.ShapeDtypeStruct(shape, jnp.float32)} for shape in shapes]


def on_gpt2_small() -> list[dict[str, Any]]:
    """The hidden matrices of twelve layers of width 768, with the queries, keys and values apart."""
    shapes = [(768, 768)] * 4 + [(768, 3072), (3072, 768)]
    params, counts = kernels(shapes * 12), {}
    for name, alias in {"Muon": optax.contrib.muon, **ALIASES}.items():
        tx = alias(1e-3)
        counts[name] = multiply_adds(jax.make_jaxpr(tx.update)(params, jax.eval_shape(tx.init, params), params).jaxpr)
    return [{"optimizer": name, "billions": x / 1e9, "÷ Muon": x / counts["Muon"]} for name, x in counts.items()]


def compile_times(leaves: int) -> dict[str, Any]:
    """The time to trace, lower and compile the update of so many small matrices, from cold."""
    params, times = kernels([(32, 32)] * leaves), {}
    for name, alias in {"Adam": optax.adam, **ALIASES}.items():
        tx = alias(1e-3)
        state = jax.eval_shape(tx.init, params)
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(tx.update).lower(params, state, params).compile()
        times[name] = time.perf_counter() - start
    return {"leaves": leaves, "Adam, seconds": times["Adam"]} | clock.ratios(times, *(f"{x} ÷ Adam" for x in ALIASES))


if __name__ == "__main__":
    folder = cli.parser(__doc__, reads_data=False).parse_args().results
    jax.config.update("jax_enable_compilation_cache", False)
    cases = [(width, every) for width in (64, 256, 1024) for every in (1, 10)]
    tables = {
        "rotation speed": [update_times(*case) for case in tqdm(cases)],
        "rotation multiply-adds": on_gpt2_small(),
        "rotation compile time": [compile_times(leaves) for leaves in (100, 1000)],
    }
    results.save(folder / "rotation_speed.json", tables=tables)
