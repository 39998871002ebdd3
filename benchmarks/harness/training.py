"""The training loop."""

import dataclasses
import functools
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from benchmarks.harness.data import Split

Shape = Callable[[jax.Array, jax.Array], jax.Array]
"""A schedule's shape: from the step and the run's length to a share of the peak rate."""


@dataclasses.dataclass(frozen=True)
class Task:
    """A model and its data.

    Attributes:
        model: `model(batch, train)` returns a dict of means over the batch, with "loss" among them.
        score: More test metrics, from the trained variables.
        chunk: How many examples are evaluated at once.
    """

    model: nn.Module
    train: Split
    validation: Split
    test: Split
    batch_size: int
    score: Callable[[Any], dict[str, float]] = lambda variables: {}
    chunk: int = 250

    @property
    def epoch(self) -> int:
        """The steps in one pass over the training data."""
        return len(next(iter(self.train.values()))) // self.batch_size

    def batches(self, seed: int, start: int = 0) -> Iterator[Split]:
        """The batches from step `start` on, reshuffled every epoch."""
        while True:
            rng = np.random.default_rng([seed, start // self.epoch])
            order = rng.permutation(len(next(iter(self.train.values()))))
            for index in range(start % self.epoch, self.epoch):
                rows = order[index * self.batch_size : (index + 1) * self.batch_size]
                yield {name: array[rows] for name, array in self.train.items()}
                start += 1


class Knobs(NamedTuple):
    """The hyperparameters beside the rate, for a study that tunes several. An optimizer reads those that it has.

    Attributes:
        second_rate: The peak rate of parameters that get one of their own, such as a language model's head.
        third_rate: The same for another group, such as its embedding.
        slow_decay: That of a second momentum.
    """

    b1: float = 0.9
    b2: float = 0.99
    decay: float = 0.0
    second_rate: float = 0.0
    third_rate: float = 0.0
    slow_decay: float = 0.985


class Tuned(NamedTuple):
    """What an optimizer is built from. The values are traced, so that all its runs share one compilation."""

    schedule: optax.Schedule
    peak: jax.Array
    knob: Any

    def peaking_at(self, peak: float) -> optax.Schedule:
        """The schedule, with another peak."""
        return lambda step: self.schedule(step) * peak / self.peak


@dataclasses.dataclass(frozen=True)
class Contender:
    """An optimizer, and where its tuning starts.

    Attributes:
        rate: The first peak learning rate to try.
        knobs: The values to try for one more hyperparameter, the first while the rate is searched. Or one `Knobs`,
            from which `descent.tune` starts.
        extras: From `(model, variables, batch, key)` to more keyword arguments for `update`.
    """

    build: Callable[[Tuned], optax.GradientTransformation]
    rate: float
    knobs: tuple[float, ...] | tuple[Knobs] = (0.0,)
    extras: Callable[..., dict[str, Any]] = lambda *args: {}


class Setting(NamedTuple):
    """One run of a contender."""

    rate: float
    knob: float | Knobs
    steps: int
    seed: int


def warmup_cosine(step: jax.Array, steps: jax.Array) -> jax.Array:
    """A linear rise over the first 5% of the run, and then a cosine to 0."""
    done = (step + 1) / (steps + 1)
    return jnp.where(done < 0.05, done / 0.05, (1 + jnp.cos(jnp.pi * (done - 0.05) / 0.95)) / 2)


def warmup_flat_linear(step: jax.Array, steps: jax.Array) -> jax.Array:
    """A linear rise over the first 5% of the run, and a linear fall to 0 over the last 70%."""
    done = (step + 1) / (steps + 1)
    return jnp.minimum(jnp.minimum(done / 0.05, 1), (1 - done) / 0.7)


class Trainer:
    """Trains one task with one optimizer. A carry is `(variables, optimizer state)`."""

    def __init__(self, task: Task, contender: Contender, shape: Shape = warmup_cosine) -> None:
        self.task, self.contender, self.shape = task, contender, shape
        self.start = jax.jit(self._start)
        self._step = jax.jit(self.step, donate_argnums=0)
        self._measure = jax.jit(functools.partial(task.model.apply, train=False, rngs=jax.random.key(0)))

    def _optimizer(self, setting: Setting) -> optax.GradientTransformationExtraArgs:
        tuned = Tuned(lambda step: setting.rate * self.shape(step, setting.steps), setting.rate, setting.knob)
        return optax.with_extra_args_support(self.contender.build(tuned))

    def _start(self, setting: Setting) -> Any:
        example = {name: array[:2] for name, array in self.task.train.items()}
        variables = self.task.model.init(jax.random.key(setting.seed), example, train=False)
        return variables, self._optimizer(setting).init(variables["params"])

    def step(self, carry: Any, batch: Split, index: jax.Array, setting: Setting) -> tuple[Any, jax.Array]:
        """The next carry, and the batch's loss."""
        (variables, state), model = carry, self.task.model
        key, params = jax.random.fold_in(jax.random.key(setting.seed), index), variables["params"]

        def loss(params: Any) -> tuple[jax.Array, Any]:
            metrics, changed = model.apply(
                {**variables, "params": params}, batch, True, rngs=key, mutable="batch_stats"
            )
            return metrics["loss"], changed

        (value, changed), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        extras = self.contender.extras(model, variables, batch, key)
        updates, state = self._optimizer(setting).update(gradients, state, params, **extras)
        return ({**changed, "params": optax.apply_updates(params, updates)}, state), value

    def evaluate(self, variables: Any, split: Split) -> dict[str, float]:
        """The model's metrics over a whole split."""
        size, chunk = len(next(iter(split.values()))), self.task.chunk
        starts = range(0, size, chunk)
        parts = [self._measure(variables, {name: x[at : at + chunk] for name, x in split.items()}) for at in starts]
        weights = [min(chunk, size - at) for at in starts]
        return {name: float(np.average([part[name] for part in parts], weights=weights)) for name in parts[0]}

    def run(
        self, setting: Setting, checkpoint: Path | None, save_every: float = 120, label: str = ""
    ) -> tuple[Any, list]:
        """Trains to the end, or until the loss is not finite.

        Every `save_every` seconds it writes `checkpoint`, from which an interrupted run goes on.

        Returns:
            The variables, and the training loss at each step.
        """
        carry, losses, saved = self.start(setting), [], time.monotonic()
        if checkpoint and checkpoint.exists():
            leaves, losses = pickle.loads(checkpoint.read_bytes())
            carry = jax.tree.unflatten(jax.tree.structure(carry), map(jnp.asarray, leaves))
        steps = tqdm(range(len(losses), setting.steps), label, leave=False)
        for index, batch in zip(steps, self.task.batches(setting.seed, len(losses)), strict=False):
            carry, loss = self._step(carry, batch, index, setting)
            losses.append(float(loss))
            if not np.isfinite(losses[-1]):
                break
            if checkpoint and time.monotonic() - saved >= save_every:
                partial = checkpoint.with_suffix(".partial")
                partial.write_bytes(pickle.dumps((jax.device_get(jax.tree.leaves(carry)), losses)))
                partial.replace(checkpoint)
                saved = time.monotonic()
        if checkpoint:
            checkpoint.unlink(missing_ok=True)
        return carry[0], losses
