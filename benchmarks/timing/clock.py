"""Times jitted steps side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

PAUSE = 0.15
"""Seconds before each turn. LAPACK's threads spin for a while after a call, and would slow whoever came next."""


def stepper(step: Callable[..., Any], carry: Any, *args: Any) -> Callable[..., Any]:
    """A function that runs `carry = step(carry, *args, *its_own_args)`, jitted and donated, and waits for it."""
    compiled = jax.jit(step, donate_argnums=0, keep_unused=True)

    def call(*more: Any) -> Any:
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, *args, *more))
        return carry

    return call


def random_like(tree: Any, key: jax.Array) -> Any:
    """Standard normal arrays in the tree's shapes."""
    return optax.tree.random_like(key, tree, jax.random.normal)


def updater(tx: optax.GradientTransformation, params: Any, state: Any = None) -> Callable[[], Any]:
    """A `stepper` for the whole of `tx.update`. The updates' buffers are donated too, so nothing is allocated."""
    gradients = random_like(params, jax.random.key(0))
    carry = jax.tree.map(jnp.zeros_like, params), tx.init(params) if state is None else state
    return stepper(lambda carry, g, p: tx.update(g, carry[1], p), carry, gradients, params)


def state_updater(stage: optax.GradientTransformation, params: Any) -> Callable[[], Any]:
    """A `stepper` for a stage's state alone. `params` may be abstract."""
    gradients = random_like(params, jax.random.key(0))
    return stepper(lambda state, g: stage.update(g, state)[1], stage.init(gradients), gradients)


def warm_state(tx: optax.GradientTransformation, params: Any, steps: int) -> Any:
    """The state after random gradients. An iterative solver is unfairly fast on a V of low rank."""

    def step(index: int, state: Any) -> Any:
        return tx.update(random_like(params, jax.random.key(index + 1)), state, params)[1]

    return jax.jit(lambda: jax.lax.fori_loop(0, steps, step, tx.init(params)))()


def race(calls: Mapping[str, Callable[[], Any]], rounds: int = 5, seconds: float = 0.1) -> dict[str, float]:
    """Median seconds a call. The calls take turns, so that a slow spell of the machine hits them alike."""
    for call in calls.values():
        call()
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE)
            times: list[float] = []
            while sum(times) < seconds:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            medians[name].append(statistics.median(times))
    return {name: statistics.median(values) for name, values in medians.items()}


def ratios(times: Mapping[str, float], *headings: str) -> dict[str, float]:
    """The quotient that each heading names, such as "Muon ÷ Adam"."""
    return {heading: times[heading.split(" ÷ ")[0]] / times[heading.split(" ÷ ")[1]] for heading in headings}
