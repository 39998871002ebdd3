"""The jobs that are timed. Each compiles from shapes, so that it takes the card's memory only in its turn."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.accelerator.processes import Figures, Measurement
from benchmarks.harness.contest import Contest
from benchmarks.harness.training import Setting, Task
from benchmarks.tasks.full_size import Workload
from benchmarks.timing import clock

Optimizer = Callable[[float], optax.GradientTransformation]

WARM_STEPS = 90
"""After these, V has full rank, and a rotation no longer refreshes at every step."""
STRETCH = 10
"""The steps that are queued before the host waits, as in training. Every period of refreshing divides it."""


def compiled(function: Callable, *arguments: Any, **options: Any) -> Any:
    """The function, compiled for arguments like these. Its `out_info` has the shapes of its results."""
    return jax.jit(function, **options).lower(*arguments).compile()


def milliseconds(step: Callable, carry: Any, inputs: Callable[[int], Any], warm: int) -> float:
    """The median time of `carry = step(carry, inputs(index))` over three stretches, after `warm` steps.

    A stretch is no longer than the warm-up, so a slow step takes few in all.
    """
    times, stretch = [], min(STRETCH, warm)
    for index, steps in enumerate([1] * warm + [stretch] * 3):
        given, carry = jax.block_until_ready((inputs(index), carry))
        start = time.perf_counter()
        for _ in range(steps):
            carry = step(carry, given)
        jax.block_until_ready(carry)
        times.append((time.perf_counter() - start) / steps)
    return 1e3 * statistics.median(times[warm:])


def random_trees(shapes: Any) -> Any:
    """A compiled function from a seed to normal arrays. They are cut from one, which is far quicker to compile."""
    leaves, tree = jax.tree.flatten(shapes)

    def draw(seed: jax.Array) -> Any:
        sizes = [leaf.size for leaf in leaves]
        numbers = jax.lax.optimization_barrier(jax.random.normal(jax.random.key(seed), (sum(sizes),)))
        return tree.unflatten(x.reshape(y.shape) for x, y in zip(jax.lax.split(numbers, sizes), leaves, strict=True))

    return compiled(draw, 0)


def update(optimizer: Optimizer, shapes: Any, warm: int, slow: bool = False) -> Measurement:
    """`tx.update` alone, on random gradients. A `slow` solver is warmed up with no solves, and timed for few steps."""
    tx, random = optimizer(1e-3), random_trees(shapes)

    def start(params: Any) -> Any:
        return optax.tree.zeros_like(params), clock.warm_state(tx, params, warm) if slow else tx.init(params)

    def step(carry: Any, given: Any) -> Any:
        gradients, params = given
        updates, state = tx.update(gradients, carry[1], params)
        return carry[0] if updates is None else updates, state

    start = compiled(start, shapes)
    step = compiled(step, start.out_info, (shapes, shapes), donate_argnums=0, keep_unused=True)

    def measure() -> Figures:
        params = random(0)
        ms = milliseconds(step, start(params), lambda index: (random(1 + index), params), 1 if slow else warm)
        return {"ms": ms, "ns a weight": 1e6 * ms / sum(x.size for x in jax.tree.leaves(shapes))}

    return measure


def stage_alone(stage: Callable[[], optax.GradientTransformation], rate: float) -> optax.GradientTransformation:
    """Advances the stage's state, and gives no updates."""
    tx = stage()
    return optax.GradientTransformation(tx.init, lambda g, state, params: (None, tx.update(g, state)[1]))


def copy(size: int) -> Measurement:
    """Reading and writing so many floats, which is the least that an update of such a state can take."""
    step = compiled(lambda x, _: x + 1, jax.ShapeDtypeStruct((size,), jnp.float32), None, donate_argnums=0)
    return lambda: {"ms": milliseconds(step, jnp.arange(size, dtype=jnp.float32), lambda index: None, STRETCH)}


def whole_step(optimizer: Optimizer, workload_of: Callable[[], Workload], warm: int) -> Measurement:
    """The gradient, the update and its application."""
    tx, workload = optimizer(1e-4), workload_of()

    def step(carry: Any, batches: Any) -> Any:
        (variables, state), params = carry, carry[0]["params"]

        def loss(params: Any, batch: Any) -> jax.Array:
            return workload.model.apply(variables | {"params": params}, batch, True, mutable="batch_stats")[0]["loss"]

        def accumulate(total: Any, batch: Any) -> Any:
            return optax.tree.add(total, jax.grad(loss)(params, batch)), None

        gradients, _ = jax.lax.scan(accumulate, optax.tree.zeros_like(params), batches)
        updates, state = tx.update(gradients, state, params)
        return variables | {"params": optax.apply_updates(params, updates)}, state

    init = compiled(workload.init)
    start = compiled(lambda variables: (variables, tx.init(variables["params"])), init.out_info)
    step = compiled(step, start.out_info, workload.batches, donate_argnums=0)
    return lambda: {"ms": milliseconds(step, start(init()), lambda index: workload.batches, warm)}


def training_run(contest: Contest, task_of: Callable[[], Task], name: str, setting: Setting) -> Measurement:
    """A contender's final validation loss, and the seconds that its training takes."""
    task = task_of()
    trainer = contest.trainers(task)[name]
    carry = trainer.start(setting)
    trainer.step = trainer.step.lower(carry, next(task.batches(0)), 0, setting).compile()
    trainer.evaluate(carry[0], task.validation)

    def measure() -> Figures:
        start = time.perf_counter()
        variables, losses = trainer.train(setting)
        seconds = time.perf_counter() - start
        if not math.isfinite(losses[-1]):
            return {"loss": "diverged"}
        return {"loss": trainer.evaluate(variables, task.validation)["loss"], "seconds": seconds}

    return measure
