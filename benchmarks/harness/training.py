"""The training loop."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from tqdm import tqdm

from benchmarks.harness import probe
from benchmarks.harness.data import Split

CURVE_POINTS = 20

Knobs = Mapping[str, float]
"""An optimizer's hyperparameters, by name. They are traced, so that all its runs share one compilation."""


class Setting(NamedTuple):
    """One run of an optimizer."""

    knobs: Knobs
    steps: int
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Task:
    """A model and its data.

    Attributes:
        model: `model(batch, train)` returns a dict of means over the batch, with "loss" among them.
        score: More test metrics, from the trained variables.
        chunk: How many examples are evaluated at once.
        probed: Parameters on which to probe an optimizer, in place of the model's.
    """

    model: nn.Module
    train: Split
    validation: Split
    test: Split
    batch_size: int
    score: Callable[[Any], dict[str, float]] = lambda variables: {}
    chunk: int = 250
    probed: Any = None

    @property
    def epoch(self) -> int:
        """The steps in one pass over the training data."""
        return len(next(iter(self.train.values()))) // self.batch_size

    def batches(self, seed: int) -> Iterator[Split]:
        """Batches without end, reshuffled every epoch."""
        for epoch in itertools.count():
            order = np.random.default_rng([seed, epoch]).permutation(len(next(iter(self.train.values()))))
            for index in range(self.epoch):
                rows = order[index * self.batch_size : (index + 1) * self.batch_size]
                yield {name: array[rows] for name, array in self.train.items()}


def no_extras(model: nn.Module, variables: Any, batch: Split, key: jax.Array) -> dict[str, Any]:
    """What most optimizers need beside the gradients and the parameters."""
    return {}


class Trainer:
    """Trains one task with the optimizer that `build` makes from a setting. A carry is `(variables, its state)`."""

    def __init__(
        self, task: Task, build: Callable[[Setting], optax.GradientTransformation], extras: Callable = no_extras
    ) -> None:
        self.task, self.extras = task, extras
        self.optimizer = lambda setting: optax.with_extra_args_support(build(setting))
        self.start, self._summary = jax.jit(self._start), jax.jit(self._summarize)
        self.step = jax.jit(self._step, donate_argnums=0)
        self._measure = jax.jit(functools.partial(task.model.apply, train=False, rngs=jax.random.key(0)))

    def _start(self, setting: Setting) -> Any:
        example = {name: array[:2] for name, array in self.task.train.items()}
        variables = self.task.model.init(jax.random.key(setting.seed), example, train=False)
        return variables, self.optimizer(setting).init(variables["params"])

    def _step(self, carry: Any, batch: Split, index: jax.Array, setting: Setting) -> tuple[Any, jax.Array]:
        (variables, state), model = carry, self.task.model
        key, params = jax.random.fold_in(jax.random.key(setting.seed), index), variables["params"]

        def loss(params: Any) -> tuple[jax.Array, Any]:
            metrics, changed = model.apply(
                {**variables, "params": params}, batch, True, rngs=key, mutable="batch_stats"
            )
            return metrics["loss"], changed

        (value, changed), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        extras = self.extras(model, variables, batch, key)
        updates, state = self.optimizer(setting).update(gradients, state, params, **extras)
        return ({**changed, "params": optax.apply_updates(params, updates)}, state), value

    def _summarize(self, setting: Setting, variables: Any, batch: Split) -> jax.Array:
        extras = self.extras(self.task.model, variables, batch, jax.random.key(0))
        return probe.summary(self.optimizer(setting), variables["params"], **extras)

    def probe(self, knobs: Knobs) -> jax.Array:
        """The summary of the optimizer's updates to this model."""
        setting = Setting(knobs, probe.STEPS)
        variables = {"params": self.task.probed} if self.task.probed else self.start(setting)[0]
        return self._summary(setting, variables, next(self.task.batches(0)))

    def state_bytes(self, knobs: Knobs) -> int:
        """The size of the optimizer's state."""
        _, state = jax.eval_shape(self.start, Setting(knobs, 1))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

    def steps(self, setting: Setting) -> Iterator[tuple[Any, float]]:
        """The carry and the batch's loss after each step. The next step deletes that carry."""
        carry = self.start(setting)
        for index, batch in zip(range(setting.steps), self.task.batches(setting.seed), strict=False):
            carry, loss = self.step(carry, batch, index, setting)
            yield carry, float(loss)

    def train(self, setting: Setting) -> tuple[Any, list]:
        """The variables at the end, or once the loss is not finite, and the training loss at each step."""
        losses = []
        for carry, loss in tqdm(self.steps(setting), total=setting.steps, leave=False, disable=None):
            variables, _ = carry
            losses.append(loss)
            if not np.isfinite(loss):
                break
        return variables, losses

    def evaluate(self, variables: Any, split: Split) -> dict[str, float]:
        """The model's metrics over a whole split."""
        size, chunk = len(next(iter(split.values()))), self.task.chunk
        starts = range(0, size, chunk)
        parts = [self._measure(variables, {name: x[at : at + chunk] for name, x in split.items()}) for at in starts]
        weights = [min(chunk, size - at) for at in starts]
        return {name: float(np.average([part[name] for part in parts], weights=weights)) for name in parts[0]}

    def outcome(self, setting: Setting, tested: bool) -> dict[str, Any]:
        """A run's final validation loss. If it is `tested`, also its test metrics and its curve of training loss."""
        variables, losses = self.train(setting)
        found = {"loss": self.evaluate(variables, self.task.validation)["loss"]}
        if tested:
            found["test"] = self.evaluate(variables, self.task.test) | self.task.score(variables)
            found["curve"] = [part.mean() for part in np.array_split(losses, min(CURVE_POINTS, len(losses)))]
        return found
