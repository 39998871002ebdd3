"""Runs a contest: tunes each contender, runs it on fresh seeds, finds equal losses, and times the steps."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.harness import cli, ladder, probe, results, tuning
from benchmarks.harness.contest import Contest
from benchmarks.harness.runs import Runs
from benchmarks.harness.training import Knobs, Setting, Trainer
from benchmarks.render import tables
from benchmarks.timing import clock

TIMING_ROUNDS = 9
TIMED_STEPS = 10
"""A multiple of the period at which any baseline refreshes its factors."""


class Runner:
    """One contest, whose results are kept in `folder`. `entries` grows by a dict of results for each contender."""

    def __init__(self, contest: Contest, task: Any, folder: Path) -> None:
        self.contest, self.path, self.rival = contest, folder / f"{contest.name}.json", next(iter(contest.contenders))
        self.steps = contest.steps(task) if callable(contest.steps) else contest.steps
        self.rival_steps = contest.rival_steps or self.steps
        self.runs = Runs(folder / "runs" / f"{contest.runs or contest.name}.jsonl", contest.trainers(task))
        self.last = results.read(self.path).get("entries", {})
        self.followed = results.read(folder / f"{contest.follows}.json").get("entries", {})
        if contest.follows and not self.followed:
            raise SystemExit(f"{contest.name} starts from the results of {contest.follows}, so run that first.")
        self.entries: dict[str, dict[str, Any]] = {}

    def starts(self, name: str) -> list[Knobs]:
        """Where tuning starts.

        After an earlier result, that is where it started then, so that it finds all its runs recorded. But if the
        optimizer's updates have changed since, the runs are void, and it saves time by starting where it ended.
        """
        contender, last = self.contest.contenders[name], self.last.get(name)
        leader = self.entries[contender.follows] if contender.follows else self.followed.get(name, {"knobs": {}})
        knobs = {**contender.knobs, **leader["knobs"]}
        tuned = {move.removeprefix("fine ") for move in contender.tunes}
        changes = self.contest.starts
        if last and last["knobs"].keys() == knobs.keys():
            unchanged = probe.agree(last["probe"], self.runs.probe(name, last["knobs"]))
            changes = last["starts"] if unchanged else [last["knobs"]]
        return [knobs | {key: change[key] for key in tuned & change.keys()} for change in changes]

    def enter(self, name: str) -> None:
        """Tunes a contender, and runs it on the contest's seeds."""
        contest, contender = self.contest, self.contest.contenders[name]
        steps, starts = self.rival_steps if name == self.rival else self.steps, self.starts(name)

        def loss(knobs: Knobs) -> float:
            return float(np.mean(self.runs.losses(name, knobs, steps, contest.tuning_seeds)))

        knobs, tried = tuning.tune(loss, starts, contender.tunes, {**tuning.LADDERS, **contest.ladders})
        records = [self.runs.record(name, Setting(knobs, steps, x), bool(contest.test_metric)) for x in contest.seeds]
        self.entries[name] = {
            "call": contender.call(),
            "follows": contender.follows,
            "starts": starts,
            "knobs": knobs,
            "tuning runs": tried * len(contest.tuning_seeds),
            "probe": self.runs.probe(name, knobs),
            "state bytes": self.runs.trainers[name].state_bytes(knobs),
            "losses": {steps: self.runs.losses(name, knobs, steps, contest.seeds)},
        }
        if contest.test_metric:
            self.entries[name]["test"] = [record["test"][contest.test_metric] for record in records]
            self.entries[name]["curves"] = [record["curve"] for record in records]

    def match(self, name: str) -> None:
        """Runs the contender, or else the rival, at other lengths until two bracket the goal or the other's loss."""
        climber, other = (self.rival, name) if self.contest.rival_climbs else (name, self.rival)
        goal = self.contest.goal
        target = np.mean(self.entries[other]["losses"][self.rival_steps]) if goal is None else goal
        lengths = [max(1, round(share * self.rival_steps)) for share in self.contest.lengths]
        losses_at = functools.partial(
            self.runs.losses, climber, self.entries[climber]["knobs"], seeds=self.contest.seeds
        )
        if name != self.rival or self.rival_steps != self.steps or goal is not None:
            self.entries[climber]["losses"] |= ladder.climb(losses_at, self.steps, lengths, target)

    def time(self) -> None:
        """Times a whole training step of each contender, in turns."""

        def stretch(trainer: Trainer, knobs: Knobs) -> Callable[[], Any]:
            steps = trainer.steps(Setting(knobs, max(self.steps, 10_000)))
            return lambda: sum(loss for _, loss in itertools.islice(steps, TIMED_STEPS))

        calls = {name: stretch(self.runs.trainers[name], entry["knobs"]) for name, entry in self.entries.items()}
        for name, seconds in clock.race(calls, TIMING_ROUNDS).items():
            self.entries[name]["step seconds"] = seconds / TIMED_STEPS

    def keep(self, name: str) -> None:
        """Takes a contender's entry from the last result, without its time, since times compare only within a run."""
        self.entries[name] = {key: value for key, value in self.last[name].items() if key != "step seconds"}
        self.entries[name]["losses"] = tables.losses_of(self.last[name])

    def run(self, timed: bool = True, only: Sequence[str] | None = None) -> None:
        """Runs what is not yet recorded, and writes the result file. Contenders outside `only` keep their entries."""
        for name in self.contest.contenders:
            if only is None or name in only or (name == self.rival and name not in self.last):
                self.enter(name)
                self.match(name)
            elif name in self.last:
                self.keep(name)
        if timed and self.contest.timed:
            self.time()
        fields = "name", "shared", "measure", "stored_as", "test_metric", "published", "plot", "goal"
        about = {field: getattr(self.contest, field) for field in fields}
        lengths = {"steps": self.steps, "rival_steps": self.rival_steps}
        results.save(self.path, contest=about | lengths, entries=self.entries)


def try_steps(trainers: Mapping[str, Trainer], contest: Contest, steps: int) -> None:
    """Prints each contender's first training losses."""
    for name, trainer in trainers.items():
        _, losses = trainer.train(Setting(contest.contenders[name].knobs, steps))
        print(f"{contest.name}: {name}: training loss {', '.join(f'{loss:.3f}' for loss in losses)}")


def main(description: str | None, contests: Sequence[Contest], on_request: Sequence[Contest] = ()) -> None:
    """The command of a file of contests. Those `on_request` run only if they are named."""
    by_name = {contest.name: contest for contest in (*contests, *on_request)}
    parser = cli.parser(description)
    parser.add_argument("--only", nargs="+", choices=by_name, default=[contest.name for contest in contests])
    parser.add_argument("--contenders", nargs="*", metavar="NAME", help="run only these, and keep the others' results")
    parser.add_argument("--no-timing", action="store_true", help="leave out the time of a step, as on a busy machine")
    parser.add_argument("--try-steps", type=int, metavar="N", help="only take N steps of each, and record nothing")
    args = parser.parse_args()
    if unknown := set(args.contenders or ()).difference(*(by_name[name].contenders for name in args.only)):
        parser.error(f"none of these contests has a contender '{min(unknown)}'")
    for contest in map(by_name.get, args.only):
        task = contest.task(args.data)
        if args.try_steps:
            try_steps(contest.trainers(task), contest, args.try_steps)
        else:
            Runner(contest, task, args.results).run(not args.no_timing, args.contenders)
        jax.clear_caches()
