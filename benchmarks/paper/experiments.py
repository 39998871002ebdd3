"""The paper's training experiments, each with its `paper` and `small` preset."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import adablock_optax as ab
from benchmarks.baselines.ggt import scale_by_ggt
from benchmarks.baselines.kfac import fisher_factors, scale_by_kfac
from benchmarks.baselines.shampoo import scale_by_shampoo
from benchmarks.baselines.tonga import scale_by_tonga
from benchmarks.harness.training import Contender, Shape, Task, Tuned, warmup_cosine
from benchmarks.tasks import densenet, gan, lenet, resnet, translation, vae


class Experiment(NamedTuple):
    """One table of the paper.

    Attributes:
        metric: The test metric to report.
        published: The paper's value of it, for each optimizer that has one.
        tuning_runs: Each optimizer's budget.
    """

    task: Task
    epochs: int
    shape: Shape
    contenders: dict[str, Contender]
    metric: str
    published: dict[str, float]
    tuning_runs: int = 4


def _scaled(tuned: Tuned, *stages: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(*stages, optax.scale_by_learning_rate(tuned.schedule))


def _tenths(*marks: float) -> Shape:
    """Divides the rate by 10 at these shares of the run."""
    return lambda step, steps: 0.1 ** sum(step >= mark * steps for mark in marks)


def _constant(step: jax.Array, steps: jax.Array) -> jax.Array:
    return jnp.ones(())


def _inverse_root(step: jax.Array, steps: jax.Array) -> jax.Array:
    """Vaswani et al.'s schedule, with their 4,000 steps of warm-up."""
    return jnp.minimum((step + 1) / 4000, (4000 / (step + 1)) ** 0.5)


def lenet_mnist(folder: Path | None, small: bool) -> Experiment:
    """Table 1. Each optimizer's second hyperparameter is its eps or damping."""
    every, window = (10, 50) if small else (1, 200)

    def adam(alias: Callable[..., Any], **options: Any) -> Contender:
        return Contender(lambda t: alias(t.schedule, eps=t.knob, **options), 1e-2 if small else 1e-3, (1e-4, 1e-8))

    contenders = {
        "Adam": adam(optax.adam),
        "AdaBlock-10": adam(ab.adablock, partition=ab.paper_partition(10)),
        "AdaBlock-25": adam(ab.adablock, partition=ab.paper_partition(25)),
        "RAdaBlock": adam(ab.radablock, partition=ab.paper_partition(10)),
        "KFAC": Contender(
            lambda t: _scaled(t, scale_by_kfac(t.knob, every=every), optax.ema(0.9)), 0.3, (1e-3, 1e-2), fisher_factors
        ),
        "Shampoo": Contender(
            lambda t: _scaled(t, scale_by_shampoo(b2=0.999, eps=t.knob, every=every)), 1e-2, (1e-4, 1e-8)
        ),
        "GGT": Contender(lambda t: _scaled(t, scale_by_ggt(window, eps=t.knob)), 1.0, (1.0, 0.1)),
        "TONGA": Contender(lambda t: _scaled(t, scale_by_tonga(damping=t.knob), optax.ema(0.9)), 1.0, (1.0, 0.1)),
        "ADA-FD": Contender(
            lambda t: _scaled(t, ab.scale_by_ada_fd(20, t.knob, compensate=True), optax.ema(0.9)), 0.5, (0.1, 1e-3)
        ),
    }
    published = dict(zip(contenders, (99.38, 99.44, 99.51, 99.42, 99.44, 99.18, 99.35, 99.27), strict=False))
    epochs, shape = (1, warmup_cosine) if small else (100, _constant)
    return Experiment(lenet.task(folder, small), epochs, shape, contenders, "accuracy", published, 5)


def densenet_cifar(folder: Path | None, small: bool) -> Experiment:
    """Table 2. Where there is clipping, the second hyperparameter is the final rate."""

    def with_l2(build: Callable[[Tuned], Any], rate: float, *knobs: float) -> Contender:
        return Contender(lambda t: optax.chain(optax.add_decayed_weights(1e-4), build(t)), rate, knobs or (0.0,))

    def clipped(alias: Callable[..., Any], partition: Any) -> Contender:
        options = {"eps": 1e-3, "gamma": 1e-2 if small else 1e-3, "partition": partition}

        def build(t: Tuned) -> optax.GradientTransformation:
            return alias(t.schedule, final_learning_rate=t.knob, base_learning_rate=t.peak, **options)

        return with_l2(build, 2e-2 if small else 1e-3, *((1.0, 3.0) if small else (0.1, 1.0)))

    contenders = {
        "Momentum SGD": with_l2(lambda t: optax.sgd(t.schedule, 0.9), 0.1),
        "Adam": with_l2(lambda t: optax.adam(t.schedule, eps=1e-3), 2e-2 if small else 1e-3),
        "AdaBound": clipped(ab.adablock_clip, ab.Diagonal()),
        "AdaBlock-Clip": clipped(ab.adablock_clip, ab.paper_partition(10)),
        "RAdaBlock-Clip": clipped(ab.radablock_clip, ab.paper_partition(10)),
    }
    published = dict(zip(contenders, (77.81, 73.53, 77.62, 78.25, 78.15), strict=True))
    task = densenet.task(folder, small)
    return Experiment(task, 3 if small else 300, _tenths(0.5, 0.75), contenders, "accuracy", published)


def transformer_multi30k(folder: Path | None, small: bool) -> Experiment:
    """Table 3."""

    def adam(alias: Callable[..., Any], **options: Any) -> Contender:
        return Contender(lambda t: alias(t.schedule, b2=0.98, **options), 1e-2 if small else 7e-4)

    contenders = {
        "Adam": adam(optax.adam),
        "RAdaBlock-4": adam(ab.radablock, num_layers=4, partition=ab.paper_partition(16)),
        "AdaBlock": adam(ab.adablock, partition=ab.paper_partition(16)),
    }
    published = dict(zip(contenders, (36.09, 36.37, 36.71), strict=True))
    epochs, shape = (1, warmup_cosine) if small else (100, _inverse_root)
    return Experiment(translation.task(folder, small), epochs, shape, contenders, "BLEU", published)


def resnet_cifar(folder: Path | None, small: bool) -> Experiment:
    """Table 4."""
    rate = 1e-2 if small else 2e-3
    contenders = {
        "SGDW": Contender(lambda t: _scaled(t, optax.trace(0.9), optax.add_decayed_weights(1e-4)), 0.2),
        "AdamW": Contender(lambda t: optax.adamw(t.schedule, weight_decay=0.01), rate),
        "RAdaBlockW": Contender(
            lambda t: ab.radablockw(t.schedule, weight_decay=0.01, partition=ab.paper_partition(10)), rate
        ),
    }
    published = dict(zip(contenders, (70.13, 70.02, 70.30), strict=True))
    task = resnet.task(folder, small)
    return Experiment(task, 3 if small else 90, _tenths(1 / 3, 2 / 3), contenders, "accuracy", published)


def vae_mnist(folder: Path | None, small: bool) -> Experiment:
    """The paper names this experiment, but gives neither its settings nor its results."""
    contenders = {
        "Adam": Contender(lambda t: optax.adam(t.schedule), 5e-3),
        "AdaBlock-10": Contender(lambda t: ab.adablock(t.schedule, partition=ab.paper_partition(10)), 5e-3),
        "AdaBlock, fan-in 16": Contender(lambda t: ab.adablock(t.schedule, block_size=16), 5e-3),
    }
    return Experiment(vae.task(folder, small), 3 if small else 100, warmup_cosine, contenders, "loss", {})


def gan_mnist(folder: Path | None, small: bool) -> Experiment:
    """The paper names GANs among its domains, but gives no settings. These are ours, with the usual b1 of 0.5."""
    contenders = {
        "Adam": Contender(lambda t: optax.adam(t.schedule, 0.5), 2e-3),
        "AdaBlock-10": Contender(lambda t: ab.adablock(t.schedule, 0.5, partition=ab.paper_partition(10)), 2e-3),
        "AdaBlock, fan-in 16": Contender(lambda t: ab.adablock(t.schedule, 0.5, block_size=16), 2e-3),
    }
    return Experiment(gan.task(folder, small), 4 if small else 100, warmup_cosine, contenders, "loss", {})


EXPERIMENTS = {
    "lenet": lenet_mnist,
    "densenet": densenet_cifar,
    "translation": transformer_multi30k,
    "resnet": resnet_cifar,
    "vae": vae_mnist,
    "gan": gan_mnist,
}
