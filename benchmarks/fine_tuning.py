"""A pretrained language model, fine-tuned whole for a few steps. Every optimizer has only its rate tuned."""

import platform
from functools import partial

import optax

import adablock_optax as ab
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.harness import runner
from benchmarks.harness.contest import Contender, Contest
from benchmarks.tasks import gpt2

OPTIMIZERS = {
    "Adam": optax.adam,
    "NAdam": optax.nadam,
    "Muon": partial(optax.contrib.muon, consistent_rms=0.2, muon_weight_dimension_numbers=hidden_kernels),
    "Rotated Adam": ab.rotated_adam,
}
CONTESTS = (
    Contest(
        "distilgpt2",
        lambda _: gpt2.task(),
        {name: Contender(optimizer, {"rate": 2.5e-4}, ["rate"]) for name, optimizer in OPTIMIZERS.items()},
        steps=30,
        lengths=(0.7, 1.4, 2),
        rival_climbs=True,
        seeds=(0,),  # Runs are so dear that one seed both tunes and judges.
        timed=False,
        runs=f"distilgpt2-python{platform.python_version()}",  # The text is this Python's standard library.
    ),
)

if __name__ == "__main__":
    runner.main(__doc__, CONTESTS)
