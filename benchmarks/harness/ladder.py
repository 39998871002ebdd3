"""The length of run at which an optimizer meets a target loss. Every run completes its own schedule."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from benchmarks.harness.study import Study
from benchmarks.harness.training import Setting

Ladder = dict[int, list[float]]
"""From a run's length to each seed's final loss."""


def final_losses(study: Study, name: str, setting: Setting, steps: int, seeds: Sequence[int]) -> list[float]:
    """Each seed's final loss at this length."""
    return [study.loss(name, setting._replace(steps=steps, seed=seed)) for seed in seeds]


def climb(
    study: Study, name: str, setting: Setting, lengths: Sequence[int], target: float, seeds: Sequence[int]
) -> Ladder:
    """From the setting's length, goes down the `lengths` while the mean loss meets the target, or up until it does."""
    ladder = {setting.steps: final_losses(study, name, setting, setting.steps, seeds)}
    met = np.mean(ladder[setting.steps]) <= target
    shorter = [steps for steps in sorted(lengths, reverse=True) if steps < setting.steps]
    longer = [steps for steps in sorted(lengths) if steps > setting.steps]
    for steps in shorter if met else longer:
        ladder[steps] = final_losses(study, name, setting, steps, seeds)
        if (np.mean(ladder[steps]) <= target) != met:
            break
    return dict(sorted(ladder.items()))


def crossing(ladder: Ladder, target: float | Sequence[float]) -> tuple[float, float] | None:
    """The length at which the mean loss meets the mean target, and the relative spread that the seeds give it.

    The loss is taken as linear in the log of the length. With a target for each seed, the spread is that of the
    differences, so what a seed does to both sides cancels. None if no two lengths bracket the target.
    """
    level = float(np.mean(target))
    for short, long in itertools.pairwise(sorted(ladder)):
        above, below = float(np.mean(ladder[short])), float(np.mean(ladder[long]))
        if math.inf > above > level >= below:
            share, per_loss = (above - level) / (above - below), math.log(long / short) / (above - below)
            at_crossing = (1 - share) * np.array(ladder[short]) + share * np.array(ladder[long])
            return short * (long / short) ** share, float((at_crossing - target).std(ddof=1) * per_loss)
    return None
