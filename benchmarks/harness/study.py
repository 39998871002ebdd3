"""Runs of several optimizers on one task: recorded, tuned and timed."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import adablock_optax as ab
from adablock_optax._src.solvers.native.toolchain import source_digest
from benchmarks.harness import report, timing
from benchmarks.harness.training import Contender, Knobs, Setting, Shape, Task, Trainer, warmup_cosine

SEEDS = (1, 2, 3)
TUNING_SEEDS = (0, 4, 5)  # Apart from the others, so that results are free of the tuning's luck.
CURVE_POINTS = 20
LIBRARY = Path(ab.__file__).parent


def is_ours(node: Any) -> bool:
    """Whether a node of an optimizer's state is one of the library's."""
    return type(node).__module__.startswith(ab.__name__)


def search(loss: Callable[[float], float], start: float, runs: int, factor: float) -> dict[float, float]:
    """Tries `runs` rates, and more only if the best is still at an edge. Returns each one's loss.

    The grid grows by `factor` on the side of the best rate. Once that is inside, the better gap beside it is halved.
    """
    losses = {start: loss(start)}
    for _ in range(runs + 10):
        rates = sorted(losses)
        best = rates.index(min(rates, key=losses.__getitem__))
        if best == 0:
            rate = rates[0] / factor
        elif best == len(rates) - 1:
            rate = rates[-1] * factor
        elif len(rates) < runs:
            rate = math.sqrt(rates[best] * min(rates[best - 1], rates[best + 1], key=losses.__getitem__))
        else:
            return losses
        rate = float(f"{rate:.3g}")
        losses[rate] = loss(rate)
    raise RuntimeError(f"No best rate lies inside the grid: {losses}")


def _setting_of(record: Mapping[str, Any]) -> Setting:
    setting = Setting(*(record[key] for key in Setting._fields))
    return setting._replace(knob=Knobs(**setting.knob)) if isinstance(setting.knob, dict) else setting


class Study:
    """Each finished run is a line of the file at `path`, and is not run again.

    A run of one of our optimizers records a digest of the library's source, and counts only while that is the same.
    """

    def __init__(
        self, path: Path, task: Task, contenders: Mapping[str, Contender], shape: Shape = warmup_cosine
    ) -> None:
        self.path, self.task = path, task
        self.trainers = {name: Trainer(task, contender, shape) for name, contender in contenders.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        self.libraries = {name: self._library(name) for name in contenders}
        records = map(json.loads, path.read_text("utf-8").splitlines()) if path.exists() else []
        self.records = {
            (record["optimizer"], *_setting_of(record)): record
            for record in records
            if record.get("library") == self.libraries.get(record["optimizer"])
        }

    def _library(self, name: str) -> str | None:
        """The library's digest, or None for a baseline that does not use it."""
        trainer = self.trainers[name]
        _, state = jax.eval_shape(trainer.start, Setting(trainer.contender.rate, trainer.contender.knobs[0], 1, 0))
        return source_digest(LIBRARY) if any(map(is_ours, jax.tree.leaves(state, is_leaf=is_ours))) else None

    def run(self, name: str, setting: Setting) -> dict[str, Any]:
        """The record of one run. Tuning runs never see the test data."""
        if (name, *setting) not in self.records:
            trainer, library = self.trainers[name], self.libraries[name]
            tag = hashlib.sha256(repr((name, setting, library)).encode()).hexdigest()[:12]
            variables, losses = trainer.run(setting, self.path.with_suffix(f".{tag}.checkpoint"), label=name)
            metrics = {"validation": trainer.evaluate(variables, self.task.validation)}
            record = {"optimizer": name, **setting._asdict()} | ({"library": library} if library else {})
            if isinstance(setting.knob, Knobs):
                record["knob"] = setting.knob._asdict()
            if setting.seed in SEEDS:
                metrics["test"] = trainer.evaluate(variables, self.task.test) | self.task.score(variables)
                parts = np.array_split(losses, min(CURVE_POINTS, len(losses)))
                record["training"] = report.numbers([part.mean() for part in parts])
            record |= jax.tree.map(lambda value: report.numbers(value, 5), metrics)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
            self.records[(name, *setting)] = record
            tqdm.write(f"{self.path.stem}: {name}, {setting}: validation loss {record['validation']['loss']}")
        return self.records[(name, *setting)]

    def loss(self, name: str, setting: Setting) -> float:
        """The run's final validation loss, or infinity if it diverged."""
        loss = self.run(name, setting)["validation"]["loss"]
        return math.inf if loss is None else loss

    def tune(
        self, name: str, steps: int, runs: int, factor: float, finalists: int = 1, knobs: Sequence[float] = ()
    ) -> tuple[Setting, int]:
        """The best setting, and the number of runs it took.

        It tries `runs` settings on one seed, and more only if the best rate is still at an edge. If there are to be
        several `finalists`, so many of the best are then judged by their mean over all the tuning seeds.
        Any `knobs` take the place of the contender's.
        """
        contender = self.trainers[name].contender
        knobs = knobs or contender.knobs
        first = Setting(contender.rate, knobs[0], steps, TUNING_SEEDS[0])
        others = len(knobs) - 1
        losses = search(lambda rate: self.loss(name, first._replace(rate=rate)), first.rate, runs - others, factor)
        settings = [first._replace(rate=rate) for rate in losses]
        settings += [first._replace(rate=min(losses, key=losses.__getitem__), knob=k) for k in knobs[1:]]
        settings.sort(key=lambda setting: self.loss(name, setting))
        seeds = TUNING_SEEDS if finalists > 1 else TUNING_SEEDS[:1]
        best = min(settings[:finalists], key=lambda s: sum(self.loss(name, s._replace(seed=seed)) for seed in seeds))
        return best, len(settings) + finalists * (len(seeds) - 1)

    def state_bytes(self, name: str, setting: Setting) -> int:
        """The size of the optimizer's state."""
        _, state = jax.eval_shape(self.trainers[name].start, setting)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

    def step_seconds(self, settings: Mapping[str, Setting], rounds: int = 5, steps: int = 20) -> dict[str, float]:
        """The mean time of a training step. `steps` is a multiple of every baseline's refresh period."""

        def stretch(trainer: Trainer, setting: Setting) -> Callable[[], None]:
            batches = self.task.batches(0)
            step = jax.jit(trainer.step, donate_argnums=0)
            carry = [trainer.start(setting)]

            def call() -> None:
                for index in range(steps):
                    carry[0], loss = step(carry[0], next(batches), index, setting)
                    loss.block_until_ready()

            return call

        calls = {name: stretch(self.trainers[name], setting) for name, setting in settings.items()}
        return {name: seconds / steps for name, seconds in timing.race(calls, rounds).items()}
