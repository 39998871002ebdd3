"""Checks and times every solver on this machine's GPU or TPU. It needs no download. It has never run on either.

Each measurement stands alone: one that fails is recorded with its error, and the result file is rewritten after every
part. The exit status is 1 if any failed.
"""

import argparse
import functools
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adablock_optax as ab
from adablock_optax import build
from adablock_optax._src.solvers import platforms
from adablock_optax._src.solvers.native import toolchain
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.baselines.plain_adablock import plain_adablock
from benchmarks.harness import results
from benchmarks.tasks import full_size
from benchmarks.timing import clock

TOLERANCE = 1e-3
FAILED = "FAILED"
SIZES = (8, 16, 32, 64)
EIGH_ROUTINES = {"cpu": ["QR"], "cuda": ["QR", "Jacobi"], "tpu": ["Jacobi"], "other": []}
"""Those that JAX offers on each platform for small matrices."""


def attempt(label: str, measure: Callable[[], float]) -> float | str:
    """The measurement, or what went wrong."""
    try:
        result: float | str = measure()
    except Exception as error:  # Time on the card is scarce, so the other measurements go on.
        traceback.print_exc()
        result = f"{FAILED}: {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    print(f"{label}: {result}", flush=True)
    return result


def over(value: float | str, scale: float | str) -> float | str | None:
    """`value / scale`, or the error."""
    return value if isinstance(value, str) else None if isinstance(scale, str) else value / scale


def error_against_float64(solver: Any, size: int, axis: int, method: str) -> float:
    """The worst block's relative error in the last of many steps. Each run of the leaf ends in a short block."""
    history = np.random.default_rng(0).normal(size=(4 * size, 67, 2 * size + 3)).astype(np.float32)
    bounds = (0.9, 1.1) if method == "bounds" else (0.0, np.inf)
    tx = optax.chain(
        ab.block_moments(None, None, partition=ab.Blocks(size, axis)),
        optax.identity() if method == "plain" else ab.clip_spectrum(*(x / len(history) ** 0.5 for x in bounds)),
        ab.precondition(solver=solver, amsgrad=method == "amsgrad"),  # A sum's eigenvalues only grow.
    )
    gradients = history if axis else history.swapaxes(1, 2)
    _, updates = jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], tx.init(gradients[0]), gradients)
    last, errors = np.asarray(updates[-1] if axis else updates[-1].T) * len(history) ** 0.5, []
    for start in range(0, history.shape[-1], size):
        blocks = history[..., start : start + size].astype(np.float64)
        values, vectors = np.linalg.eigh(np.einsum("tni,tnj->nij", blocks, blocks) / len(history))
        exact = np.einsum("nij,nj,nkj,nk->ni", vectors, np.clip(values**-0.5, *bounds), vectors, blocks[-1])
        errors += list(np.linalg.norm(last[:, start : start + size] - exact, axis=1) / np.linalg.norm(exact, axis=1))
    return float(np.max(errors))


def accuracy(solvers: list[str], small: bool) -> list[dict[str, Any]]:
    """Each solver's errors. The cases take every CUDA kernel, at its own size or a padded one."""
    cases = [
        (16, 0, "plain"),
        (16, 1, "bounds"),
        (16, 0, "16 bits"),
        (4, 1, "plain"),
        (8, 0, "amsgrad"),
        (9, 0, "plain"),
        (10, 0, "bounds"),
        (25, 1, "amsgrad"),
        (32, 0, "plain"),
        (32, 0, "16 bits"),
        (40, 1, "bounds"),
        (64, 0, "plain"),
        (65, 1, "plain"),
    ]
    rows = []
    for size, axis, method in cases[:3] if small else cases:
        rows.append({"b": size, "axis": axis, "method": method})
        for solver in solvers:
            if solver == "portable" and method in ("bounds", "amsgrad"):
                rows[-1][solver] = "uses eigh"
                continue
            measure = functools.partial(error_against_float64, solver, size, axis, method)
            if method == "16 bits":
                measure = functools.partial(error_in_codes, solver, size)
            error = attempt(f"{solver}, b = {size}", measure)
            too_large = not isinstance(error, str) and not error < TOLERANCE
            rows[-1][solver] = f"{FAILED}: {error:.1e}" if too_large else error
    return rows


def error_in_codes(solver: Any, size: int) -> float:
    """The relative error of the last of many steps with V in 16 bits, against the eigh solver's with V in floats."""
    gradients = np.random.default_rng(0).normal(size=(4 * size, 2 * size + 3, 67)).astype(np.float32)

    def last_step(**options: Any) -> np.ndarray:
        tx = ab.scale_by_adablock(block_size=size, **options)
        return np.asarray(jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(gradients[0]), gradients)[1][-1])

    found, expected = last_step(solver=solver, nu_bits=16), last_step(solver="eigh")
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def seconds(call: Callable[[], Any]) -> float:
    """The median time of a call."""
    return clock.race({"": call}, rounds=2)[""]


def plain_routines(small: bool) -> dict[str, float | str]:
    """Seconds a weight for plain `vmap(eigh)` at b = 16. Whole models have too many blocks for one call."""
    params, kinds = jnp.zeros(2**12 if small else 2**20), jax.lax.linalg.EighImplementation

    def measure(routine: Any) -> float:
        tx = plain_adablock(1e-3, 16, implementation=routine)
        return seconds(clock.updater(tx, params, clock.warm_state(tx, params, 32))) / params.size

    routines = {"default": None} | {name: kinds[name.upper()] for name in EIGH_ROUTINES[platforms.default_platform()]}
    return {name: attempt(f"plain, {name}", functools.partial(measure, kind)) for name, kind in routines.items()}


def updates(title: str, workload: full_size.Workload, plain: float | str) -> list[dict[str, Any]]:
    """Each optimizer's update on the model's tree."""
    shapes = jax.eval_shape(workload.init)["params"]
    description = ab.describe(shapes, block_size=16)

    def measure(tx: optax.GradientTransformation) -> float:
        params = optax.tree.zeros_like(shapes)
        return seconds(clock.updater(tx, params, clock.warm_state(tx, params, 32)))

    def moments(solver: Any) -> float:
        return seconds(clock.state_updater(ab.block_moments(block_size=16, solver=solver), shapes))

    def copy() -> float:
        return seconds(clock.stepper(lambda x: x + 1, jnp.zeros(description.state_bytes // 4)))

    optimizers = {
        "AdamW": optax.adamw(1e-3),
        "Muon": optax.contrib.muon(1e-3, muon_weight_dimension_numbers=hidden_kernels),
        **{f"AdaBlock, b = {size}": ab.adablockw(1e-3, block_size=size) for size in SIZES},
        **{f"AdaBlock, b = {size}, 8 bits": ab.adablockw(1e-3, block_size=size, nu_bits=8) for size in (16, 32)},
        **{
            f"AdaBlock, b = 16, {name}": ab.adablockw(1e-3, block_size=16, solver=name) for name in ("portable", "eigh")
        },
    }
    times = {name: attempt(f"{title}, {name}", functools.partial(measure, tx)) for name, tx in optimizers.items()}
    for name, solver in (("m and V at b = 16", "auto"), ("m and V at b = 16, in plain JAX", "portable")):
        times[name] = attempt(f"{title}, {name}", functools.partial(moments, solver))
    times["copy of the state at b = 16"] = attempt(f"{title}, copy", copy)
    in_blocks = sum(np.prod(row.shape) for row in description.rows if row.block_size > 1)
    times["plain vmap(eigh) at b = 16, scaled up"] = slow = plain if isinstance(plain, str) else plain * in_blocks
    return [
        {
            "model": title,
            "update": name,
            "ms": over(t, 1e-3),
            "÷ AdamW": over(t, times["AdamW"]),
            "plain ÷": over(slow, t),
        }
        for name, t in times.items()
    ]


def whole_steps(title: str, workload: full_size.Workload) -> dict[str, Any]:
    """A training step with AdamW, and with the default AdaBlock."""

    def measure(tx: optax.GradientTransformation) -> float:
        variables = jax.jit(workload.init)()
        params = variables.pop("params")

        def loss(params: Any, batch: Any) -> jax.Array:
            return workload.model.apply({"params": params, **variables}, batch, True, mutable="batch_stats")[0]["loss"]

        def step(carry: Any, batches: Any) -> Any:
            def accumulate(total: Any, batch: Any) -> Any:
                return optax.tree.add(total, jax.grad(loss)(carry[0], batch)), None

            gradients, _ = jax.lax.scan(accumulate, optax.tree.zeros_like(carry[0]), batches)
            updates, state = tx.update(gradients, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return seconds(clock.stepper(step, (params, tx.init(params)), workload.batches))

    adam = attempt(f"{title}, AdamW's step", lambda: measure(optax.adamw(1e-4)))
    ours = attempt(f"{title}, AdaBlock's step", lambda: measure(ab.adablockw(1e-4)))
    return {
        "model": title,
        "AdamW, ms": over(adam, 1e-3),
        "AdaBlock, ms": over(ours, 1e-3),
        "ratio": over(ours, adam),
    }


def targets(tables: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """GPT-2's figures beside what we want of them."""
    rows = {row["update"]: row for row in tables["updates"] if row["model"] == "GPT-2 small"}
    wanted = [
        ("plain vmap(eigh) ÷ the update, b = 16", "at least 100", rows["AdaBlock, b = 16"]["plain ÷"]),
        ("the update ÷ AdamW's, b = 16", "at most 4", rows["AdaBlock, b = 16"]["÷ AdamW"]),
        ("the update ÷ AdamW's, b = 32", "at most 12", rows["AdaBlock, b = 32"]["÷ AdamW"]),
        ("a training step ÷ AdamW's", "under 1.05", tables["whole steps"][0]["ratio"]),
    ]
    return [dict(zip(("figure", "target", "measured"), row, strict=True)) for row in wanted]


def main() -> None:
    """Runs the check, most important parts first."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models, to try the command on a CPU")
    parser.add_argument("--output", type=Path, help="default: a file in benchmarks/results named after the card")
    args = parser.parse_args()
    platform, card = platforms.default_platform(), jax.devices()[0].device_kind
    output = args.output or results.FOLDER / f"accelerator-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"
    solvers = ["native", "portable", "eigh"] if platform in toolchain.PLATFORMS else ["portable", "eigh"]
    if "native" in solvers and not toolchain.library_path(platform).exists():
        print(f"Building the {platform} solver for this machine", flush=True)
        capability = getattr(jax.devices()[0], "compute_capability", None)
        try:
            build.install(platform, architectures=capability and (int(capability.replace(".", "")),))
        except toolchain.BuildError as error:
            print(error)  # Each native measurement then fails, and the others go on.

    tables: dict[str, list[dict[str, Any]]] = {
        "default solver": [{"b": size, "solver": ab.solver_in_use(block_size=size)} for size in SIZES],
        "error against float64": accuracy(solvers, args.small),
    }
    results.write(output, tables=tables)
    plain = plain_routines(args.small)
    tables["plain vmap(eigh)"] = [{"routine": name, "ns a weight": over(t, 1e-9)} for name, t in plain.items()]
    workloads = {"GPT-2 small": full_size.gpt2(args.small), "ResNet-18": full_size.resnet18(args.small)}
    for title, workload in workloads.items():
        tables.setdefault("updates", []).extend(updates(title, workload, plain["default"]))
        results.write(output, tables=tables)
    for title, workload in workloads.items():
        tables.setdefault("whole steps", []).append(whole_steps(title, workload))
        results.write(output, tables=tables)
    tables["targets on an H100"] = targets(tables)
    results.save(output, tables=tables)
    sys.exit(FAILED in str(tables))


if __name__ == "__main__":
    main()
