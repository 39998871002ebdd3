"""The cost of one real step over several micro-batches, for each way of accumulating their gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import adablock_optax as ab
from benchmarks.harness import cli, results
from benchmarks.timing import clock

WIDTH, LAYERS, MICRO_BATCH, MICRO_STEPS = 512, 4, 32, 8


def loss(params: Any, x: jax.Array) -> jax.Array:
    """A tanh network's mean square."""
    return jnp.mean(functools.reduce(lambda h, layer: jnp.tanh(h @ layer["kernel"]), params, x) ** 2)


def summed_in_a_scan(params: Any, batches: jax.Array) -> Any:
    """The mean gradient of all the micro-batches."""

    def add(total: Any, x: jax.Array) -> tuple[Any, None]:
        return optax.tree.add_scale(total, 1 / MICRO_STEPS, jax.grad(loss)(params, x)), None

    return jax.lax.scan(add, optax.tree.zeros_like(params), batches)[0]


def only_at_real_steps(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """The manual's chain."""
    return optax.chain(
        optax.scale(1 / MICRO_STEPS),
        optax.apply_every(MICRO_STEPS),
        optax.conditionally_mask(inner, lambda step: (step + 1) % MICRO_STEPS == 0),
    )


def measured(tx: Any, gradient: Callable[..., Any], inputs: list[jax.Array]) -> tuple[Callable[[], Any], float]:
    """A function that takes one real step, with a call for each of `inputs`, and a call's temporary bytes a weight."""

    def step(carry: Any, x: jax.Array) -> Any:
        params, state = carry
        updates, state = tx.update(gradient(params, x), state, params)
        return optax.apply_updates(params, updates), state

    shapes = [{"kernel": jnp.zeros((WIDTH, WIDTH))}] * LAYERS
    params = optax.tree.scale(WIDTH**-0.5, clock.random_like(shapes, jax.random.key(0)))
    carry = jax.tree.map(jnp.copy, (params, tx.init(params)))
    memory = jax.jit(step, donate_argnums=0).lower(carry, inputs[0]).compile().memory_analysis()
    call = clock.stepper(step, carry)
    return lambda: [call(x) for x in inputs], memory.temp_size_in_bytes / optax.tree.size(params)


def main() -> None:
    """Times all the ways in turns, with Adam beside AdaBlock."""
    args, ways = cli.parser(__doc__, reads_data=False).parse_args(), {}
    batches = jax.random.normal(jax.random.key(1), (MICRO_STEPS, MICRO_BATCH, WIDTH))
    for name, tx in (("AdaBlock", ab.adablock(1e-5)), ("Adam", optax.adam(1e-5))):
        ways["`optax.MultiSteps`", name] = measured(optax.MultiSteps(tx, MICRO_STEPS), jax.grad(loss), list(batches))
        ways["The chain", name] = measured(only_at_real_steps(tx), jax.grad(loss), list(batches))
        ways["The scan", name] = measured(tx, summed_in_a_scan, [batches])
    for _ in range(20):  # The solver is unfairly fast while V has a low rank.
        for call, _ in ways.values():
            call()
    seconds = clock.race({key: call for key, (call, _) in ways.items()}, rounds=9, seconds=0.5)
    rows = [
        {
            "way": way,
            "ms a real step": 1000 * seconds[way, "AdaBlock"],
            "temporary bytes a weight": ways[way, "AdaBlock"][1],
            "with Adam, ms": 1000 * seconds[way, "Adam"],
            "with Adam, bytes": ways[way, "Adam"][1],
        }
        for way in dict.fromkeys(way for way, _ in ways)
    ]
    results.save(args.results / "accumulation.json", tables={"accumulation": rows})


if __name__ == "__main__":
    main()
