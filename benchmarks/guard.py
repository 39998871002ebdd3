"""How often the guard cuts a step back in real training runs.

Every step of AdaBlock is solved a second time, from the same m and V but with no limit on its length.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

import adablock_optax as ab
from benchmarks import race
from benchmarks.harness import cli, results
from benchmarks.harness.schedules import Schedule, warmup_cosine
from benchmarks.harness.training import Setting, Trainer

DECAYS = 0.999, 0.99, 0.7
"""The values of b2. The last is under b1², where steps have no limit but the guard's."""


def counting(setting: Setting) -> optax.GradientTransformation:
    """AdaBlock. Its state ends with the share of weights whose step was cut by 0.1% or more, summed over the steps."""
    moments, schedule = ab.block_moments(b2=setting.knobs["b2"]), Schedule(0.008, warmup_cosine, setting.steps)

    def update(gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
        pending, new_moments = moments.update(gradients, state[0])
        unlimited = jax.tree.map(lambda own: dataclasses.replace(own, reach=None), pending)
        step, free = (ab.precondition().update(own, ab.PreconditionState(None))[0] for own in (pending, unlimited))
        cut = optax.tree.sum(jax.tree.map(lambda x, y: jnp.abs(x) < 0.999 * jnp.abs(y), step, free))
        return optax.tree.scale(-schedule(state[0].count), step), (new_moments, state[1] + cut / optax.tree.size(step))

    return optax.GradientTransformation(lambda params: (moments.init(params), jnp.zeros(())), update)


def percent_cut(trainer: Trainer, b2: float, steps: int) -> float:
    """The mean share over one run."""
    *_, ((_, (_, total)), _) = trainer.steps(Setting({"b2": b2}, steps))
    return 100 * float(total) / steps


if __name__ == "__main__":
    args, rows = cli.parser(__doc__).parse_args(), []
    for contest in race.CONTESTS:
        trainer = Trainer(contest.task(args.data), counting)
        shares = {f"b2 = {b2}": percent_cut(trainer, b2, contest.rival_steps) for b2 in DECAYS}
        rows.append({"task": contest.name.removeprefix("race-"), **shares})
    results.save(args.results / "guard.json", tables={"the guard in training": rows})
