"""Times the whole jitted, donated update beside `optax.adam` and a plain `vmap(eigh)` AdaBlock."""

import argparse
import functools
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.baselines.plain_adablock import plain_adablock
from benchmarks.harness import report, revision, timing

SIZES = (4, 10, 16, 25, 32)
ROWS = 800  # Every size divides it, as the plain version needs.
BOUNDS = (0.9, 1.1)  # Random gradients put eigenvalues on both sides of each.


def clipped(size: int) -> optax.GradientTransformation:
    """AdaBlock on the native solver, with fixed spectral bounds."""
    stages = ab.block_moments(block_size=size), ab.clip_spectrum(*BOUNDS), ab.precondition(solver="native")
    return optax.chain(*stages, optax.scale_by_learning_rate(1e-3))


def warm(tx: optax.GradientTransformation, params: Any, size: int, by: Any = None) -> Any:
    """An updater whose V has full rank. `by` is a quicker optimizer with the same state, to get it there."""
    return timing.updater(tx, params, timing.warm_state(by or tx, params, 2 * size))


def compare(size: int, columns: int, rounds: int) -> dict[str, Any]:
    """One row of the main table."""
    params = jnp.zeros((ROWS, columns))
    native = ab.adablock(1e-3, block_size=size, solver="native")
    contenders = {
        "native": native,
        "native, bounds": clipped(size),
        "portable": ab.adablock(1e-3, block_size=size, solver="portable"),
        "eigh": ab.adablock(1e-3, block_size=size, solver="eigh"),
        "plain": plain_adablock(1e-3, size),
        "plain, bounds": plain_adablock(1e-3, size, BOUNDS),
    }
    calls = {
        name: warm(tx, params, size, native if name in ("portable", "eigh") else tx) for name, tx in contenders.items()
    }
    times = timing.race({"adam": timing.updater(optax.adam(1e-3), params), **calls}, rounds)
    moments = native.init(params)[0]
    return {
        "b": size,
        **{name: f"{times[name] * 1e9 / params.size:.1f}" for name in times if name != "plain, bounds"},
        "plain ÷ native": f"{times['plain'] / times['native']:.0f}×",
        "with bounds": f"{times['plain, bounds'] / times['native, bounds']:.0f}×",
        "native ÷ adam": f"{times['native'] / times['adam']:.1f}×",
        "floats a weight": (moments.mu.size + moments.nu.size) // params.size,
    }


def multiply_add_seconds(rounds: int) -> float:
    """The time of one float32 multiply-add in a large matrix product, which is near the processor's limit."""
    matrix = jnp.ones((2048, 2048))
    return timing.race({"": timing.stepper(lambda _, x: x @ x, matrix + 0, matrix)}, rounds)[""] / 2048**3


def large_leaf(size: int, columns: int, rounds: int, earlier: ModuleType | None) -> dict[str, Any]:
    """`adablockw` on a leaf far larger than the caches, beside AdamW, Muon, float64 and an earlier version."""
    params, tx = jnp.zeros((1024, columns)), ab.adablockw(1e-3, block_size=size)
    with jax.enable_x64():
        wide = warm(tx, params.astype(jnp.float64), size)
    calls = {
        "AdamW": timing.updater(optax.adamw(1e-3), params),
        "Muon": timing.updater(optax.contrib.muon(1e-3), params),
        "AdaBlock": warm(tx, params, size),
        "its m and V": timing.state_updater(ab.block_moments(block_size=size), params),
        "float64": jax.enable_x64()(wide),
    }
    if earlier:
        calls["earlier"] = warm(earlier.adablockw(1e-3, block_size=size, solver="native"), params, size)
    times = {name: seconds / params.size for name, seconds in timing.race(calls, 3 * rounds).items()}
    times["multiply-adds alone"] = multiply_adds(size) * multiply_add_seconds(rounds)
    row = {"b": size, **{name: f"{seconds * 1e9:.1f}" for name, seconds in times.items()}}
    ratios = {
        f"{name} ÷ AdaBlock": times[name] / times["AdaBlock"]
        for name in ("Muon", "float64", "earlier")
        if name in times
    }
    ratios["AdaBlock ÷ AdamW"] = times["AdaBlock"] / times["AdamW"]
    return row | {name: f"{ratio:.2f}×" for name, ratio in ratios.items()}


def one_pass(size: int, columns: int, rounds: int) -> dict[str, Any]:
    """The update of m and V on the large leaf, beside a pass that only scales both in place."""
    params = jnp.zeros((1024, columns))
    native, plain = (ab.block_moments(block_size=size, solver=solver) for solver in ("native", "portable"))
    state = native.init(params)
    calls = {
        "one pass": timing.stepper(lambda x: optax.tree.scale(0.999, x), (state.mu + 1, state.nu + 1)),
        "native": timing.state_updater(native, params),
        "plain JAX": timing.state_updater(plain, params),
    }
    times = timing.race(calls, 3 * rounds)
    row = {"b": size, **{name: f"{seconds * 1e9 / params.size:.1f}" for name, seconds in times.items()}}
    return row | {f"{name} ÷ one pass": f"{times[name] / times['one pass']:.2f}×" for name in ("native", "plain JAX")}


def small_network(size: int, rounds: int, earlier: ModuleType) -> dict[str, Any]:
    """A training step of six small square layers on a batch of 64, over that with the earlier library."""

    def loss(layers: Any, batch: jax.Array) -> jax.Array:
        return jnp.mean((functools.reduce(lambda x, layer: jnp.tanh(x @ layer), layers, batch) - batch) ** 2)

    def trainer(library: ModuleType, width: int) -> Any:
        tx = library.adablock(1e-3, block_size=size)
        *layers, batch = timing.random_like(
            [jnp.zeros((width, width))] * 6 + [jnp.zeros((64, width))], jax.random.key(0)
        )

        def step(carry: Any) -> Any:
            updates, state = tx.update(jax.grad(loss)(carry[0], batch), carry[1])
            return optax.apply_updates(carry[0], updates), state

        return timing.stepper(step, (optax.tree.scale(width**-0.5, layers), tx.init(layers)))

    row: dict[str, Any] = {"b": size}
    for width in (32, 64, 128, 256):
        times = timing.race({"now": trainer(ab, width), "earlier": trainer(earlier, width)}, 5 * rounds)
        row[f"width {width}"] = f"{times['now'] / times['earlier']:.2f}×"
    return row


def multiply_adds(size: int) -> float:
    """The solve's vector instructions a weight, to leading order: the reduction, and 12 resolvents of 6 each."""
    return 2 / 3 * size**2 + 4 * size + 12 * 6


def scaling(size: int, columns: int, rounds: int) -> dict[str, Any]:
    """Time per weight on a leaf ten times larger, and with other layouts, over that of the main table's leaf."""
    cases = {
        "base": ((ROWS, columns), 0),
        "10× larger": ((ROWS, 10 * columns), 0),
        "blocks on the last axis": ((columns, ROWS), 1),
        "short last block": ((ROWS + 3, columns), 0),
        "both": ((columns, ROWS + 3), 1),
    }
    calls = {
        name: timing.updater(ab.adablock(1e-3, partition=ab.Blocks(size, axis), solver="native"), jnp.zeros(shape))
        for name, (shape, axis) in cases.items()
    }
    times = {name: time / (cases[name][0][0] * cases[name][0][1]) for name, time in timing.race(calls, rounds).items()}
    return {"b": size, **{name: f"{times[name] / times['base']:.2f}×" for name in list(cases)[1:]}}


def in_codes(size: int, columns: int, rounds: int) -> dict[str, Any]:
    """The native update with V in codes over that with V in floats, on the main table's leaf and the large one."""
    row: dict[str, Any] = {"b": size}
    for shape in ((ROWS, columns), (1024, round(3.2 * columns))):
        optimizers = {bits: ab.adablock(1e-3, block_size=size, solver="native", nu_bits=bits) for bits in (32, 16, 8)}
        times = timing.race({bits: warm(tx, jnp.zeros(shape), size) for bits, tx in optimizers.items()}, 3 * rounds)
        row |= {f"{shape[0]} × {shape[1]}, {bits} bits": f"{times[bits] / times[32]:.2f}×" for bits in (16, 8)}
    return row


def masking(solver: Any, columns: int, rounds: int) -> dict[str, Any]:
    """RAdaBlock with 1 of 12 equal layers, over AdaBlock."""
    params = [jnp.zeros((ROWS, max(1, columns // 12))) for _ in range(12)]
    whole, masked = (
        ab.adablock(1e-3, block_size=16, solver=solver),
        ab.radablock(1e-3, num_layers=1, block_size=16, solver=solver),
    )
    times = timing.race({"whole": warm(whole, params, 16), "masked": warm(masked, params, 16)}, rounds)
    return {"solver": solver, "1 of 12 layers ÷ all": f"{times['masked'] / times['whole']:.2f}"}


def main() -> None:
    """Runs the comparisons."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=int, default=1_024_000)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, choices=SIZES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="COMMIT", help="also time the library as it was at this commit")
    parser.add_argument("--output", type=Path, default=report.RESULTS / "update_speed.json")
    args = parser.parse_args()
    shared = max(1, args.weights // ROWS), args.rounds
    earlier = revision.library_at(args.against) if args.against else None
    large = 4 * args.weights // 1000, args.rounds, earlier  # 1024 × 4096 by default.
    print(f"Nanoseconds a weight, on {jax.devices()[0].device_kind}")
    small = {"small networks": [small_network(size, args.rounds, earlier) for size in (16, 32)]} if earlier else {}
    report.save(
        args.output,
        {
            **small,
            "update speed": [compare(size, *shared) for size in tqdm(args.sizes, "solvers")],
            "large leaf": [large_leaf(size, *large) for size in tqdm((16, 32), "large leaf")],
            "m and V": [one_pass(size, *large[:2]) for size in tqdm((16, 32, 64), "m and V")],
            "update scaling": [scaling(size, *shared) for size in tqdm(args.sizes, "shapes")],
            "V in codes": [in_codes(size, *shared) for size in tqdm(args.sizes, "codes")],
            "layer mask": [masking(solver, *shared) for solver in tqdm(("eigh", "native"), "mask")],
        },
    )


if __name__ == "__main__":
    main()
