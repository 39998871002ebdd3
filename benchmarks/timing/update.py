"""Times the whole jitted, donated update beside `optax.adam`, Muon and a plain `vmap(eigh)` AdaBlock."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.baselines.plain_adablock import plain_adablock
from benchmarks.harness import cli, results
from benchmarks.timing import clock

SIZES = (4, 10, 16, 25, 32)
LEAF = ROWS, COLUMNS = 800, 1280  # Every size divides the rows, as the plain version needs.
LARGE_LEAF = 1024, 4096  # Far larger than the caches.
BOUNDS = (0.9, 1.1)  # Random gradients put eigenvalues on both sides of each.


def warm(tx: optax.GradientTransformation, params: Any, size: int, by: Any = None) -> Callable[[], Any]:
    """An updater whose V has full rank. `by` is a quicker optimizer with the same state, to get it there."""
    return clock.updater(tx, params, clock.warm_state(by or tx, params, 2 * size))


def nanoseconds(calls: Mapping[Any, Callable[[], Any]], params: jax.Array, rounds: int = 9) -> dict[Any, float]:
    """Each call's time a weight."""
    return {name: 1e9 * seconds / params.size for name, seconds in clock.race(calls, rounds).items()}


def solvers(size: int) -> dict[str, float]:
    """Every solver, and the native one with fixed spectral bounds."""
    params, native = jnp.zeros(LEAF), ab.adablock(1e-3, block_size=size, solver="native")
    stages = ab.block_moments(block_size=size), ab.clip_spectrum(*BOUNDS), ab.precondition(solver="native")
    calls = {
        "Adam": clock.updater(optax.adam(1e-3), params),
        "native": warm(native, params, size),
        **{x: warm(ab.adablock(1e-3, block_size=size, solver=x), params, size, native) for x in ("portable", "eigh")},
        "plain": warm(plain_adablock(1e-3, size), params, size),
        "native, bounds": warm(optax.chain(*stages, optax.scale_by_learning_rate(1e-3)), params, size),
        "plain, bounds": warm(plain_adablock(1e-3, size, BOUNDS), params, size),
    }
    times = nanoseconds(calls, params, rounds=3)
    ratios = clock.ratios(times, "native ÷ plain", "native, bounds ÷ plain, bounds", "native ÷ Adam")
    return {name: time for name, time in times.items() if name != "plain, bounds"} | ratios


def large_leaf(size: int) -> dict[str, float]:
    """`adablockw` beside AdamW, Muon and float64."""
    params, tx = jnp.zeros(LARGE_LEAF), ab.adablockw(1e-3, block_size=size)
    with jax.enable_x64():
        wide = warm(tx, params.astype(jnp.float64), size)
    calls = {
        "AdamW": clock.updater(optax.adamw(1e-3), params),
        "Muon": clock.updater(optax.contrib.muon(1e-3), params),
        "AdaBlock": warm(tx, params, size),
        "float64": jax.enable_x64()(wide),
    }
    times = nanoseconds(calls, params)
    return times | clock.ratios(times, "AdaBlock ÷ Muon", "float64 ÷ AdaBlock", "AdaBlock ÷ AdamW")


def moments(size: int) -> dict[str, float]:
    """The update of m and V on the large leaf, beside a pass that only scales both in place."""
    params = jnp.zeros(LARGE_LEAF)
    native, plain = (ab.block_moments(block_size=size, solver=solver) for solver in ("native", "portable"))
    state = native.init(params)
    calls = {
        "one pass": clock.stepper(lambda x: optax.tree.scale(0.999, x), (state.mu + 1, state.nu + 1)),
        "native": clock.state_updater(native, params),
        "plain JAX": clock.state_updater(plain, params),
    }
    times = nanoseconds(calls, params)
    return times | clock.ratios(times, "native ÷ one pass", "plain JAX ÷ one pass")


def other_leaves(size: int) -> dict[str, float]:
    """The time a weight on a larger leaf and with other layouts, over that on `LEAF`."""
    cases = {
        "base": (LEAF, 0),
        "ten times larger": ((ROWS, 10 * COLUMNS), 0),
        "blocks on the last axis": ((COLUMNS, ROWS), 1),
        "short last block": ((ROWS + 3, COLUMNS), 0),
        "both": ((COLUMNS, ROWS + 3), 1),
    }
    calls = {
        name: clock.updater(ab.adablock(1e-3, partition=ab.Blocks(size, axis), solver="native"), jnp.zeros(shape))
        for name, (shape, axis) in cases.items()
    }
    times = {name: time / (cases[name][0][0] * cases[name][0][1]) for name, time in clock.race(calls, 3).items()}
    return {name: times[name] / times["base"] for name in list(cases)[1:]}


def in_codes(size: int) -> dict[str, float]:
    """The native update with V in codes, over that with V in floats."""
    row = {}
    for shape in (LEAF, LARGE_LEAF):
        optimizers = {bits: ab.adablock(1e-3, block_size=size, solver="native", nu_bits=bits) for bits in (32, 16, 8)}
        times = clock.race({bits: warm(tx, jnp.zeros(shape), size) for bits, tx in optimizers.items()}, 9)
        row |= {f"{shape[0]} × {shape[1]}, {bits} bits": times[bits] / times[32] for bits in (16, 8)}
    return row


def masking(size: int) -> dict[str, float]:
    """RAdaBlock with 1 of 12 equal layers, over AdaBlock."""
    params, row = [jnp.zeros((ROWS, COLUMNS // 12)) for _ in range(12)], {}
    for solver in ("eigh", "native"):
        options = {"block_size": size, "solver": solver}
        optimizers = {"whole": ab.adablock(1e-3, **options), "masked": ab.radablock(1e-3, num_layers=1, **options)}
        times = clock.race({name: warm(tx, params, size) for name, tx in optimizers.items()}, 3)
        row[solver] = times["masked"] / times["whole"]
    return row


TABLES = {
    "update speed": (solvers, SIZES),
    "large leaf": (large_leaf, (16, 32)),
    "m and V": (moments, (16, 32, 64)),
    "update scaling": (other_leaves, SIZES),
    "V in codes": (in_codes, SIZES),
    "layer mask": (masking, (16,)),
}

if __name__ == "__main__":
    folder = cli.parser(__doc__, reads_data=False).parse_args().results
    tables = {name: [{"b": b} | row(b) for b in tqdm(sizes, name)] for name, (row, sizes) in TABLES.items()}
    results.save(folder / "update_speed.json", tables=tables)
