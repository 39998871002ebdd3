"""Each optimizer's final result on a job, and the steps and seconds that it needs to match tuned Adam's.

Every optimizer is tuned one hyperparameter at a time. Fresh seeds then run at full length, and at other lengths until
two bracket Adam's result.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.harness import cli, descent, ladder, report
from benchmarks.harness.ladder import Ladder
from benchmarks.harness.study import SEEDS, TUNING_SEEDS, Study
from benchmarks.harness.training import Contender, Setting, Task
from benchmarks.niches import field
from benchmarks.tasks import lora, physics, splats

LENGTHS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)
"""As multiples of the full length."""
PHYSICS_SEEDS = (*SEEDS, 6, 7, 8, 9, 10)
"""A physics network's error differs about twofold between seeds, so these jobs need more of them, in tuning too."""
TIMING_ROUNDS = 15
"""On a shared machine, a few rounds leave steps of equal cost a third apart."""


class Job(NamedTuple):
    """A task and its contest.

    Attributes:
        tunes: From an optimizer's name to the hyperparameters that are tuned, in order.
        metric: The heading of the final result's column.
        show: From the seeds' losses to that column's cell.
        in_float64: The same task in float64, where the settings tuned in float32 are run too.
        tuning_seeds: Those whose mean loss the tuning lowers.
        seeds: The fresh seeds, from which the results come.
    """

    task: Callable[[Path | None], Task]
    contenders: Mapping[str, Contender]
    steps: int
    tunes: Callable[[str], Sequence[str]]
    metric: str
    show: Callable[[Sequence[float]], str]
    in_float64: Callable[[], Task] | None = None
    tuning_seeds: Sequence[int] = TUNING_SEEDS[:1]
    seeds: Sequence[int] = SEEDS


class Entry(NamedTuple):
    """One optimizer's results."""

    setting: Setting
    tuning_runs: int
    ladder: Ladder


def _errors(logarithms: Sequence[float]) -> str:
    """The geometric mean, and the range."""
    low, middle, high = (10 ** summary(logarithms) for summary in (np.min, np.mean, np.max))
    return f"{middle:.1e} ({low:.1e} to {high:.1e})"


def _physics_tunes(name: str) -> Sequence[str]:
    special = {"L-BFGS": (), "Muon": ("rate", "second_rate", "b1", "b2", "rate")}
    return special.get(name, ("rate", "b1", "b2", "rate"))


def _equation(name: str) -> Job:
    return Job(
        task=lambda _: physics.task(name, "float32"),
        contenders=field.physics(full_batch=True),
        steps=1500,
        tunes=_physics_tunes,
        metric="relative error",
        show=_errors,
        in_float64=functools.partial(physics.task, name, "float64"),
        tuning_seeds=TUNING_SEEDS,
        seeds=PHYSICS_SEEDS,
    )


def _splats(task: Callable[[], Task], steps: int) -> Job:
    def tunes(name: str) -> Sequence[str]:
        return "second_rate", "third_rate", "rate", "b1", *(() if name == "Muon" else ("b2",))

    def decibels(losses: Sequence[float]) -> str:
        return report.spread([-loss for loss in losses], 2)

    return Job(lambda _: task(), field.splats(), steps, tunes, "PSNR, dB", decibels)


JOBS = {
    "poisson": _equation("poisson"),
    "burgers": _equation("burgers"),
    "poisson-sampled": _equation("poisson")._replace(
        task=lambda _: physics.task("poisson", "float32", batch_size=32, points=2**16),
        contenders=field.physics(full_batch=False),
        in_float64=None,
    ),
    "splats": _splats(splats.task, 300),
    "splats-sampled": _splats(lambda: splats.task(shrink=4, batch_size=1024), 600),
    "lora": Job(
        lora.task,
        field.lora(),
        100,
        lambda name: ("rate", "b1", "fine rate"),
        "cosine distance",
        functools.partial(report.spread, decimals=3),
    ),
}


def compete(study: Study, job: Job) -> dict[str, Entry]:
    """Tunes each optimizer, and finds the lengths that bracket Adam's result. Adam is first."""
    entries, target = {}, math.nan
    lengths = [max(1, round(share * job.steps)) for share in LENGTHS]
    for name, contender in job.contenders.items():
        start = Setting(contender.rate, contender.knobs[0], job.steps, TUNING_SEEDS[0])
        setting, runs = descent.tune(study, name, start, job.tunes(name), job.tuning_seeds)
        if name == "Adam":
            target = np.mean(ladder.final_losses(study, name, setting, job.steps, job.seeds))
        entries[name] = Entry(setting, runs, ladder.climb(study, name, setting, lengths, target, job.seeds))
    return entries


def float64_cells(path: Path, job: Job, entries: Mapping[str, Entry], timed: bool) -> dict[str, dict[str, str]]:
    """Each optimizer's result in float64, at the setting that was tuned in float32."""
    settings = {name: entry.setting for name, entry in entries.items()}
    with jax.enable_x64():
        study = Study(path, job.in_float64(), job.contenders)
        losses = {name: ladder.final_losses(study, name, own, job.steps, job.seeds) for name, own in settings.items()}
        seconds = study.step_seconds(settings, TIMING_ROUNDS) if timed else dict.fromkeys(settings, math.nan)
    return {
        name: {"in float64": job.show(losses[name]), "ms a step in float64": f"{1e3 * seconds[name]:.1f}"}
        for name in settings
    }


def results_table(study: Study, job: Job, entries: Mapping[str, Entry]) -> list[dict[str, Any]]:
    """Times the steps, and says what each optimizer gains on Adam."""
    seconds = study.step_seconds({name: entry.setting for name, entry in entries.items()}, TIMING_ROUNDS)
    rows = []
    for name, entry in entries.items():
        needed = ladder.crossing(entry.ladder, entries["Adam"].ladder[job.steps])
        standard_error = needed[0] * needed[1] / math.sqrt(len(job.seeds)) if needed else math.nan
        steps = f"{needed[0]:.0f} ± {standard_error:.0f}" if needed else "not bracketed"
        rows.append(
            {
                "optimizer": name,
                job.metric: job.show(entry.ladder[job.steps]),
                "steps to Adam's": str(job.steps) if name == "Adam" else steps,
                "fewer steps": f"{job.steps / needed[0]:.2f}×" if needed else "",
                "ms a step": f"{1e3 * seconds[name]:.1f}",
                "seconds to Adam's": f"{needed[0] * seconds[name]:.2f}" if needed else "",
                "state, kB": f"{study.state_bytes(name, entry.setting) / 1e3:.0f}",
            }
        )
    return rows


def settings_table(job: Job, entries: Mapping[str, Entry]) -> report.Table:
    """What the tuning chose."""

    def chosen(name: str, setting: Setting) -> str:
        values = {"rate": setting.rate} | setting.knob._asdict()
        return ", ".join(
            f"{key.replace('_', ' ')} {value:g}" for key, value in values.items() if key in job.tunes(name)
        )

    return [
        {"optimizer": name, "setting": chosen(name, entry.setting), "tuning runs": entry.tuning_runs}
        for name, entry in entries.items()
        if job.tunes(name)
    ]


def main() -> None:
    """Runs what is not yet recorded, and then times the steps."""
    parser = cli.contest_parser(__doc__, JOBS)
    args = parser.parse_args()
    for title in args.only:
        job = JOBS[title]._replace(steps=args.steps or JOBS[title].steps)
        with cli.plain_data_errors():
            study = Study(args.results / "runs" / f"{title}.jsonl", job.task(args.data), job.contenders)
        entries, more = compete(study, job), {}
        if job.in_float64:
            more = float64_cells(args.results / "runs" / f"{title}-float64.jsonl", job, entries, not args.no_timing)
        if not args.no_timing:
            rows = [row | more.get(row["optimizer"], {}) for row in results_table(study, job, entries)]
            tables = {title: rows, f"{title}-settings": settings_table(job, entries)}
            report.save(args.results / f"{title}.json", tables)


if __name__ == "__main__":
    main()
