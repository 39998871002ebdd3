"""Runs the programs of docs/recipes.md, and PPO, with Adam and with AdaBlock. Each optimizer is tuned alike."""

import hashlib
import json
import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from benchmarks.harness import cli, report
from benchmarks.recipes import jobs
from benchmarks.recipes.jobs import ADAM, JOBS, Job, Setting

SEEDS = 1, 2, 3, 4, 5
FIRST_TUNING_SEED = 10  # Apart from the others, so that results are free of the tuning's luck.
STARTING_DECAYS = (0.9, 0.999), (0.8, 0.8), (0.98, 0.99)
"""The defaults, a short memory and a long momentum. From the defaults alone, tuning can stop far short of the best."""
GRID = {
    "rate": [float(f"{digit}e{power}") for power in range(-5, 2) for digit in (1, 2, 5)],
    "b1": [0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99],
    "b2": [0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999],
}


class Runs:
    """A job's scores. Each is a line of the file at `path`, and a program that has one is not run again."""

    def __init__(self, path: Path, job: Job) -> None:
        self.path, self.job, self.program = path, job, jobs.program_of(job.source)
        path.parent.mkdir(parents=True, exist_ok=True)
        records = map(json.loads, path.read_text("utf-8").splitlines()) if path.exists() else []
        self.known = {record["program"]: record["score"] for record in records}

    def score(self, call: str, setting: Setting, seed: int) -> float | None:
        """None if the run diverged."""
        program = jobs.with_optimizer(self.program, call, setting, seed)
        digest = hashlib.sha256(program.encode()).hexdigest()[:12]
        if digest not in self.known:
            self.known[digest] = report.numbers(self.job.score(jobs.run(program)), 7)
            record = {"program": digest, "call": call, **setting._asdict(), "seed": seed, "score": self.known[digest]}
            with self.path.open("a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)
            print(self.path.stem, record, flush=True)
        return self.known[digest]

    def tuning_loss(self, call: str) -> Callable[[Setting], float]:
        """What tuning lowers: the total over the tuning seeds."""

        def loss(setting: Setting) -> float:
            scores = [self.score(call, setting, FIRST_TUNING_SEED + seed) for seed in range(self.job.tuning_seeds)]
            return math.inf if None in scores else self.job.sign * sum(scores)

        return loss


def tune(loss: Callable[[Setting], float], start: Setting, knobs: Sequence[str]) -> Setting:
    """Moves one knob at a time, by one or two places in its grid, until no such move lowers the loss."""
    best, previous = start, None
    while best != previous:
        previous = best
        for knob in knobs:
            place = GRID[knob].index(getattr(best, knob))
            nearby = GRID[knob][max(place - 2, 0) : place + 3]
            best = min([best, *(best._replace(**{knob: value}) for value in nearby)], key=loss)
    return best


def mean_and_error(scores: Sequence[float]) -> str:
    """The mean and its standard error, to the error's second digit."""
    error = statistics.stdev(scores) / math.sqrt(len(scores))
    decimals = max(0, 1 - math.floor(math.log10(error or 1e-4)))
    return f"{statistics.mean(scores):.{decimals}f} ± {error:.{decimals}f}"


def rows_of(runs: Runs) -> report.Table:
    """Each optimizer with its rate and decays tuned. The recipe's is also shown with the default decays."""
    job, rows = runs.job, []

    def add_row(call: str, setting: Setting, tuned: str) -> None:
        scores = [runs.score(call, setting, seed) for seed in SEEDS]
        result = "diverged" if None in scores else mean_and_error(scores)
        rows.append({"optimizer": f"`{call.format('…')}`", "tuned": tuned, **setting._asdict(), job.measure: result})

    for call in (ADAM, *job.calls):
        loss = runs.tuning_loss(call)
        starts = [tune(loss, Setting(job.rate, *decays), ["rate"]) for decays in STARTING_DECAYS]
        if call == job.calls[-1]:
            add_row(call, starts[0], "the rate")
        add_row(call, tune(loss, min(starts, key=loss), ["b2", "b1", "rate"]), "all three")
        jax.clear_caches()
    return rows


def main() -> None:
    """Writes a result file for each job."""
    args = cli.parser(__doc__, JOBS).parse_args()
    warnings.filterwarnings("ignore", "The blocks of some leaves are guessed")  # One contender is the guess.
    for name in args.only:
        runs = Runs(args.results / "runs" / f"recipe-{name}.jsonl", JOBS[name])
        report.save(args.results / f"recipe-{name}.json", {f"recipe-{name}": rows_of(runs)})


if __name__ == "__main__":
    main()
