"""How a contest is declared: a task, its contenders and a budget."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import optax

import adablock_optax as ab
from benchmarks.harness.schedules import Schedule, Shape, warmup_cosine
from benchmarks.harness.training import Knobs, Setting, Trainer, no_extras


def _public_name(function: Callable[..., Any]) -> str:
    for prefix, module in (("ab", ab), ("optax", optax), ("optax.contrib", optax.contrib)):
        for name, value in vars(module).items():
            if value is function:
                return f"{prefix}.{name}"
    return function.__name__


def _source(value: Any) -> str:
    if isinstance(value, functools.partial):
        return f"partial({_source(value.func)}, {_arguments(value)})"
    return getattr(value, "__name__", repr(value))


def _arguments(whole: functools.partial, *positional: str) -> str:
    keywords = [f"{key}={_source(value)}" for key, value in whole.keywords.items()]
    return ", ".join([*map(_source, whole.args), *positional, *keywords])


class Contender(NamedTuple):
    """An optimizer, and how it is tuned.

    Attributes:
        optimizer: Takes a schedule that peaks at the knob "rate", and the other knobs by keyword. A knob whose name
            ends in "_rate" is passed as a schedule too. Give fixed options with `functools.partial`.
        knobs: Where tuning starts.
        tunes: The knobs to tune, in order. A name may come twice, and "fine rate" moves the rate by smaller steps.
        follows: An earlier contender, whose tuned knobs take the place of `knobs`.
        extras: From `(model, variables, batch, key)` to more keyword arguments for `update`.
    """

    optimizer: Any
    knobs: Knobs
    tunes: Sequence[str] = ()
    follows: str | None = None
    extras: Callable[..., dict[str, Any]] = no_extras

    def call(self) -> str:
        """The source of the call that makes the optimizer, with `{}` for the knobs."""
        if isinstance(self.optimizer, str):
            return self.optimizer
        whole = functools.partial(self.optimizer)
        return f"{_public_name(whole.func)}({_arguments(whole, '{}')})"


@dataclasses.dataclass(frozen=True)
class Contest:
    """Several optimizers on one task. The first is the rival, against which the others are measured.

    Attributes:
        name: Names the result file, the tables and the plot.
        task: From the folder of data sets, or None to download them, to the task.
        steps: The length of a run, or a function from the task to that.
        rival_steps: The length at which the rival is tuned and sets the loss to match, if that is not `steps`.
        lengths: Those that may be run to find equal losses, as multiples of the rival's length.
        rival_climbs: Whether the rival runs at those lengths to match each contender, and not the other way round.
        goal: A loss that every contender runs at those lengths to reach, in place of the rival's.
        seeds: Those from which the results come.
        tuning_seeds: Those whose mean loss the tuning lowers. They are not among `seeds`, so its luck does not count.
        starts: Changes to each contender's knobs. Tuning goes on from the one that does best.
        ladders: The values that a knob may take, in place of the tuner's own.
        follows: An earlier contest, whose tuned knobs take the place of each contender's own.
        shared: Knobs that go to `wrap`, and not to the contender's optimizer.
        wrap: From a contender's optimizer, its schedule and the shared knobs to the optimizer of the whole model.
        measure: What the task's loss is called in a table.
        stored_as: Whether the loss is that measure itself, its logarithm to base 10, or its negative.
        test_metric: What to report from the test data, if anything.
        published: The value of that metric in a paper, for each contender that has one.
        plot: What the loss is plotted against: the run's length, the step, or the size of the state.
        runs: The name of the file of runs, if that is not the contest's.
        trainer: Takes the place of the training loop. It is called with the task and a contender.
    """

    name: str
    task: Callable[[Path | None], Any]
    contenders: Mapping[str, Contender]
    steps: int | Callable[[Any], int]
    shape: Shape = warmup_cosine
    rival_steps: int | None = None
    lengths: Sequence[float] = ()
    rival_climbs: bool = False
    goal: float | None = None
    seeds: Sequence[int] = (1, 2, 3)
    tuning_seeds: Sequence[int] = (0,)
    starts: Sequence[Knobs] = ({},)
    ladders: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    follows: str | None = None
    shared: Sequence[str] = ()
    wrap: Callable[..., optax.GradientTransformation] = lambda tx, schedule: tx
    timed: bool = True
    measure: str = "loss"
    stored_as: Literal["itself", "log10", "negative"] = "itself"
    test_metric: str | None = None
    published: Mapping[str, float] = dataclasses.field(default_factory=dict)
    plot: Literal["length", "step", "state"] | None = None
    runs: str | None = None
    trainer: Callable[[Any, Contender], Any] | None = None

    def optimizer(self, contender: Contender, setting: Setting) -> optax.GradientTransformation:
        """The contender's optimizer for the whole model. The setting may be traced."""
        knobs = {
            name: Schedule(value, self.shape, setting.steps) if name.split("_")[-1] == "rate" else value
            for name, value in setting.knobs.items()
        }
        schedule, shared = knobs.pop("rate"), {name: knobs.pop(name) for name in self.shared}
        return self.wrap(contender.optimizer(schedule, **knobs), schedule, **shared)

    def trainers(self, task: Any) -> dict[str, Trainer]:
        """One for each contender."""
        if self.trainer:
            return {name: self.trainer(task, own) for name, own in self.contenders.items()}
        return {
            name: Trainer(task, functools.partial(self.optimizer, own), own.extras)
            for name, own in self.contenders.items()
        }
