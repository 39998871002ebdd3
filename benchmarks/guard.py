"""How often the guard cuts a step back in real training runs.

Each run takes AdaBlock's steps. Every step is solved a second time, from the same m and V but with no limit on its
length, and the two are compared.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

import adablock_optax as ab
from benchmarks.harness import cli, report
from benchmarks.harness.training import Contender, Setting, Task, Trainer, Tuned
from benchmarks.race import TASKS

RATE = 0.008
DECAYS = 0.999, 0.99, 0.7
"""The values of b2. The last is under b1², where steps have no limit but the guard's."""


def counting(tuned: Tuned) -> optax.GradientTransformation:
    """AdaBlock. Its state ends with the share of weights whose step was cut by 0.1% or more, summed over the steps."""
    moments, solve = ab.block_moments(b2=tuned.knob), ab.precondition()

    def update(gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
        pending, new_moments = moments.update(gradients, state[0])
        unlimited = jax.tree.map(lambda own: dataclasses.replace(own, reach=None), pending)
        step, free = (solve.update(own, ab.PreconditionState(None))[0] for own in (pending, unlimited))
        cut = optax.tree.sum(jax.tree.map(lambda x, y: jnp.abs(x) < 0.999 * jnp.abs(y), step, free))
        updates = optax.tree.scale(-tuned.schedule(state[0].count), step)
        return updates, (new_moments, state[1] + cut / optax.tree.size(step))

    return optax.GradientTransformation(lambda params: (moments.init(params), jnp.zeros(())), update)


def shares_cut(task: Task, steps: int) -> dict[str, str]:
    """For each b2, the mean share over one run."""
    trainer, shares = Trainer(task, Contender(counting, RATE)), {}
    step = jax.jit(trainer.step)
    for b2 in DECAYS:
        setting = Setting(RATE, b2, steps, seed=0)
        carry = trainer.start(setting)
        for index, batch in zip(range(steps), task.batches(setting.seed), strict=False):
            carry, _ = step(carry, batch, index, setting)
        _, (_, total) = carry
        shares[f"b2 = {b2}"] = f"{100 * float(total) / steps:.2g}%"
    return shares


def main() -> None:
    """Runs each of the race's tasks at its full length."""
    args, rows = cli.parser(__doc__, TASKS).parse_args(), []
    for name in args.only:
        load, steps, _ = TASKS[name]
        with cli.plain_data_errors():
            task = load(args.data)
        rows.append({"task": name, **shares_cut(task, steps)})
    report.save(args.results / "guard.json", {"the guard in training": rows})


if __name__ == "__main__":
    main()
