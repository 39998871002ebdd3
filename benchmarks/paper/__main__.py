"""The paper's training experiments. Each is small enough for a CPU, or at full size with `--only NAME-paper`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import optax

import adablock_optax as ab
from benchmarks.baselines.ggt import scale_by_ggt
from benchmarks.baselines.kfac import fisher_factors, scale_by_kfac
from benchmarks.baselines.shampoo import scale_by_shampoo
from benchmarks.baselines.tonga import scale_by_tonga
from benchmarks.harness import runner
from benchmarks.harness.contest import Contender, Contest
from benchmarks.harness.schedules import Schedule, Shape, warmup_cosine
from benchmarks.tasks import densenet, gan, lenet, resnet, translation, vae

BY_TEN = ab.paper_partition(10)


def tuned(optimizer: Callable[..., Any], rate: float, **knobs: float) -> Contender:
    """A contender whose rate and other knobs are all tuned."""
    return Contender(optimizer, {"rate": rate, **knobs}, ("rate", *knobs))


def _chain(scale: Callable[..., Any], schedule: Schedule, then: Callable[[], Any], **knobs: Any) -> Any:
    return optax.chain(scale(**knobs), then(), optax.scale_by_learning_rate(schedule))


def chained(scale: Callable[..., Any], then: Callable[[], Any] = optax.identity) -> Callable[..., Any]:
    """The optimizer of `scale`, which takes the knobs, followed by the stage that `then` makes, and by the rate."""
    return partial(_chain, scale, then=then)


def tenths(*marks: float) -> Shape:
    """Divides the rate by 10 at these shares of the run."""
    return lambda step, steps: 0.1 ** sum(step >= mark * steps for mark in marks)


def experiment(
    module: ModuleType, small: bool, epochs: int, field: dict[str, Contender], published: tuple = (), **more: Any
) -> Contest:
    """A contest on the task of `module`. `published` has the paper's results, in the order of the field."""
    name = f"{module.__name__.split('.')[-1]}-{'small' if small else 'paper'}"
    more = {"test_metric": "accuracy", "published": dict(zip(field, published, strict=False)), "plot": "step"} | more
    return Contest(name, partial(module.task, small=small), field, lambda task: epochs * task.epoch, **more)


def lenet_mnist(small: bool) -> Contest:
    """Table 1."""
    (every, window, rate), momentum = (10, 50, 1e-2) if small else (1, 200, 1e-3), partial(optax.ema, 0.9)
    kfac = tuned(chained(partial(scale_by_kfac, every=every), momentum), 0.3, damping=1e-3)
    field = {
        "Adam": tuned(optax.adam, rate, eps=1e-4),
        "AdaBlock-10": tuned(partial(ab.adablock, partition=BY_TEN), rate, eps=1e-4),
        "AdaBlock-25": tuned(partial(ab.adablock, partition=ab.paper_partition(25)), rate, eps=1e-4),
        "RAdaBlock": tuned(partial(ab.radablock, partition=BY_TEN), rate, eps=1e-4),
        "KFAC": kfac._replace(extras=fisher_factors),
        "Shampoo": tuned(chained(partial(scale_by_shampoo, b2=0.999, every=every)), 1e-2, eps=1e-4),
        "GGT": tuned(chained(partial(scale_by_ggt, window)), 1.0, eps=1.0),
        "TONGA": tuned(chained(scale_by_tonga, momentum), 1.0, damping=1.0),
        "ADA-FD": tuned(chained(partial(ab.scale_by_ada_fd, 20, compensate=True), momentum), 0.5, delta=0.1),
    }
    epochs, shape = (1, warmup_cosine) if small else (100, tenths())
    return experiment(
        lenet, small, epochs, field, (99.38, 99.44, 99.51, 99.42, 99.44, 99.18, 99.35, 99.27), shape=shape
    )


def densenet_cifar(small: bool) -> Contest:
    """Table 2. Every optimizer has an L2 penalty."""
    rate, final, gamma = (2e-2, 1.0, 1e-2) if small else (1e-3, 0.1, 1e-3)

    def clipped(alias: Callable[..., Any], partition: Any, schedule: Schedule, final_rate: Schedule) -> Any:
        rates = {"final_learning_rate": final_rate.peak, "base_learning_rate": schedule.peak}
        return alias(schedule, eps=1e-3, gamma=gamma, partition=partition, **rates)

    def with_l2(tx: optax.GradientTransformation, schedule: Schedule) -> optax.GradientTransformation:
        return optax.chain(optax.add_decayed_weights(1e-4), tx)

    field = {
        "Momentum SGD": tuned(partial(optax.sgd, momentum=0.9), 0.1),
        "Adam": tuned(partial(optax.adam, eps=1e-3), rate),
        "AdaBound": tuned(partial(clipped, ab.adablock_clip, ab.Diagonal()), rate, final_rate=final),
        "AdaBlock-Clip": tuned(partial(clipped, ab.adablock_clip, BY_TEN), rate, final_rate=final),
        "RAdaBlock-Clip": tuned(partial(clipped, ab.radablock_clip, BY_TEN), rate, final_rate=final),
    }
    published = 77.81, 73.53, 77.62, 78.25, 78.15
    return experiment(densenet, small, 3 if small else 300, field, published, shape=tenths(0.5, 0.75), wrap=with_l2)


def transformer_multi30k(small: bool) -> Contest:
    """Table 3. At full size, the schedule is Vaswani et al.'s, with their 4,000 steps of warm-up."""
    rate, blocks = 1e-2 if small else 7e-4, ab.paper_partition(16)
    field = {
        "Adam": tuned(partial(optax.adam, b2=0.98), rate),
        "RAdaBlock-4": tuned(partial(ab.radablock, b2=0.98, num_layers=4, partition=blocks), rate),
        "AdaBlock": tuned(partial(ab.adablock, b2=0.98, partition=blocks), rate),
    }
    shape = warmup_cosine if small else lambda step, _: jnp.minimum((step + 1) / 4000, (4000 / (step + 1)) ** 0.5)
    published = 36.09, 36.37, 36.71
    return experiment(translation, small, 1 if small else 100, field, published, shape=shape, test_metric="BLEU")


def resnet_cifar(small: bool) -> Contest:
    """Table 4."""
    rate = 1e-2 if small else 2e-3
    field = {
        "SGDW": tuned(chained(partial(optax.trace, 0.9), partial(optax.add_decayed_weights, 1e-4)), 0.2),
        "AdamW": tuned(partial(optax.adamw, weight_decay=0.01), rate),
        "RAdaBlockW": tuned(partial(ab.radablockw, weight_decay=0.01, partition=BY_TEN), rate),
    }
    return experiment(resnet, small, 3 if small else 90, field, (70.13, 70.02, 70.30), shape=tenths(1 / 3, 2 / 3))


def generative(module: ModuleType, epochs: int, rate: float, b1: float, small: bool) -> Contest:
    """The paper names VAEs and GANs, but gives neither settings nor results. These settings are ours."""
    field = {
        "Adam": tuned(partial(optax.adam, b1=b1), rate),
        "AdaBlock-10": tuned(partial(ab.adablock, b1=b1, partition=BY_TEN), rate),
        "AdaBlock, fan-in 16": tuned(partial(ab.adablock, b1=b1, block_size=16), rate),
    }
    return experiment(module, small, epochs if small else 100, field, test_metric="loss")


EXPERIMENTS = (
    *(lenet_mnist, densenet_cifar, transformer_multi30k, resnet_cifar),
    *(partial(generative, vae, 3, 5e-3, 0.9), partial(generative, gan, 4, 2e-3, 0.5)),
)
SMALL, FULL_SIZE = ([build(small) for build in EXPERIMENTS] for small in (True, False))
UNTUNED = {name: FULL_SIZE[0].contenders[name]._replace(tunes=()) for name in ("Adam", "AdaBlock-10")}
IN_FULL = dataclasses.replace(FULL_SIZE[0], name="lenet-in-full", contenders=UNTUNED, seeds=[1], timed=False, plot=None)

if __name__ == "__main__":
    runner.main(__doc__, SMALL, on_request=[*FULL_SIZE, IN_FULL])
