"""A pretrained language model, fine-tuned whole after a short or a long warm-up. Only the rates are tuned."""

import platform
from functools import partial

import optax

import adablock_optax as ab
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.harness import runner
from benchmarks.harness.contest import Contender, Contest
from benchmarks.harness.schedules import warmup_cosine
from benchmarks.tasks import gpt2

OPTIMIZERS = {
    "Adam": optax.adam,
    "NAdam": optax.nadam,
    "Muon": partial(optax.contrib.muon, consistent_rms=0.2, muon_weight_dimension_numbers=hidden_kernels),
    "Rotated Adam": ab.rotated_adam,
}


def contest(name: str, rise: float, first_rate: float, move: str, seeds: tuple[int, ...]) -> Contest:
    """The warm-up takes the share `rise` of a run. The tuner takes every optimizer from `first_rate` by this `move`."""
    return Contest(
        name,
        lambda _: gpt2.task(),
        {label: Contender(optimizer, {"rate": first_rate}, [move]) for label, optimizer in OPTIMIZERS.items()},
        steps=30,
        shape=partial(warmup_cosine, rise=rise),
        lengths=(0.7, 1.4, 2),
        rival_climbs=True,
        seeds=seeds,
        timed=False,
        runs=f"{name}-python{platform.python_version()}",  # The text is this Python's standard library.
    )


CONTESTS = (
    # Runs are so dear that the seed which tunes also judges.
    contest("distilgpt2", rise=0.05, first_rate=2.5e-4, move="rate", seeds=(0,)),
    # The losses lie closer together here, so the rates are tuned more finely, and fresh seeds judge.
    contest("distilgpt2-long-warmup", rise=1 / 3, first_rate=5e-4, move="fine rate", seeds=(1, 2)),
)

if __name__ == "__main__":
    runner.main(__doc__, CONTESTS)
