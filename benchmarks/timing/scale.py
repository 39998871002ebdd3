"""Compile time for trees of many matrices, and memory for one shaped like GPT-2 small. It needs about 7 GB."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.harness import cli, results
from benchmarks.tasks import full_size
from benchmarks.timing import clock

TREES = {
    "100 of four shapes": [(256, 256), (256, 1024), (1024, 256), (256, 768)] * 25,
    "100 of 32 × 32": [(32, 32)] * 100,
    "1,000 of 32 × 32": [(32, 32)] * 1000,
}
OPTIMIZERS = {
    "Adam": optax.adam(1e-3),
    "adablock": ab.adablock(1e-3, solver="native"),
    "adablock, 8 bits": ab.adablock(1e-3, solver="native", nu_bits=8),
    "adablock, portable": ab.adablock(1e-3, solver="portable"),
    "adablock, eigh": ab.adablock(1e-3, solver="eigh"),
    "rotated_adam": ab.rotated_adam(1e-3),
    "rotated_adablock": ab.rotated_adablock(1e-3),
    "ada_fd": ab.ada_fd(1e-3),
}


def compile_seconds(tx: optax.GradientTransformation, shapes: list[tuple[int, int]]) -> float:
    """The time to trace, lower and compile the update, from cold."""
    params = [{"kernel": jax.ShapeDtypeStruct(shape, jnp.float32)} for shape in shapes]
    state = jax.eval_shape(tx.init, params)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(tx.update, donate_argnums=1).lower(params, state, params).compile()
    return time.perf_counter() - start


def compile_times() -> list[dict[str, Any]]:
    """Adam's seconds on each tree, and the others' over those. Each is the lesser of two tries."""
    rows = {name: {"optimizer": "Adam, in seconds" if name == "Adam" else name} for name in OPTIMIZERS}
    for title, shapes in tqdm(TREES.items()):
        seconds = {name: min(compile_seconds(tx, shapes) for _ in range(2)) for name, tx in OPTIMIZERS.items()}
        for name, own in seconds.items():
            rows[name][title] = own if name == "Adam" else own / seconds["Adam"]
    return list(rows.values())


def memory(solver: Any, bits: int) -> dict[str, Any]:
    """The state and the temporary memory of a donated step that also applies its update."""
    shapes, tx = jax.eval_shape(full_size.gpt2().init)["params"], ab.adablock(1e-3, solver=solver, nu_bits=bits)

    def step(carry: Any, gradients: Any) -> Any:
        updates, state = tx.update(gradients, carry[1])
        return optax.apply_updates(carry[0], updates), state

    compiled = jax.jit(step, donate_argnums=0).lower((shapes, jax.eval_shape(tx.init, shapes)), shapes).compile()
    row = {
        "solver": solver,
        "nu_bits": bits,
        "state, GB": ab.describe(shapes, nu_bits=bits).state_bytes / 1e9,
        "temporary, GB": compiled.memory_analysis().temp_size_in_bytes / 1e9,
    }
    if solver == "native":
        gradients = clock.random_like(shapes, jax.random.key(0))
        carry = jax.block_until_ready(compiled((optax.tree.zeros_like(gradients), tx.init(gradients)), gradients))
        start = time.perf_counter()
        jax.block_until_ready(compiled(carry, gradients))
        row["seconds a step"] = time.perf_counter() - start
    return row


if __name__ == "__main__":
    folder = cli.parser(__doc__, reads_data=False).parse_args().results
    jax.config.update("jax_enable_compilation_cache", False)
    memories = [memory(solver, bits) for solver in ("native", "portable", "eigh") for bits in (32, 16, 8)]
    results.save(folder / "scale.json", tables={"compile time": compile_times(), "GPT-2 memory": memories})
