"""Steps and time for each optimizer to reach tuned AdamW's final validation loss.

Every run completes its schedule. Each optimizer gets seven tuning runs on seed 0: five rates, and two more values of
b2 (for Muon, of its momentum). AdamW is tuned at full length, where it sets the target, and the others at half length,
near where they are expected to meet it. On the CNN, whose runs are noisy, each one's three best settings run on two
more seeds. Three fresh seeds then run at lengths a factor √2 apart until two lengths bracket the target, and the length
that meets it is interpolated between those. A few optimizers repeat that last part on the CNN with twelve more seeds.
"""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import cli, report
from benchmarks.harness.ladder import Ladder, crossing, final_losses
from benchmarks.harness.ladder import climb as climb_lengths
from benchmarks.harness.study import SEEDS, Study
from benchmarks.harness.training import Setting
from benchmarks.race_field import field
from benchmarks.tasks import autoencoder, characters, cnn

TASKS = {
    "transformer": (characters.task, 1200, 1),
    "cnn": (cnn.task, 1200, 3),
    "autoencoder": (autoencoder.task, 800, 1),
}
"""Each task, its full length, and the number of finalists in its tuning."""
REPEATED = {
    "cnn": [(name, name) for name in ("AdamW", "NAdamW", "AdaBlock-8", "AdaBlock-16", "AdaBlock-32")]
    + [("AdaBlock-16", "AdaBlock-8"), ("AdaBlock-16", "AdaBlock-32")]
}
"""The optimizers that run on more seeds, each with the one whose tuned setting it takes."""
MORE_SEEDS = range(6, 18)
TUNING_RUNS = 7
HALF, SHORTEST, LONGEST = -2, -8, 2  # Rung k is 2^(k/2) times the full length.


class Entry(NamedTuple):
    """One optimizer's results."""

    setting: Setting
    tuning_runs: int
    ladder: Ladder


def length(steps: int, rung: int) -> int:
    """The steps at a rung of the ladder."""
    return round(steps * 2 ** (rung / 2))


def climb(study: Study, name: str, setting: Setting, steps: int, target: float, seeds: Sequence[int]) -> Ladder:
    """From half length, goes shorter while the mean loss meets the target, or longer until it does."""
    lengths = [length(steps, rung) for rung in range(SHORTEST, LONGEST + 1)]
    return climb_lengths(study, name, setting._replace(steps=length(steps, HALF)), lengths, target, seeds)


def compete(study: Study, steps: int, finalists: int = 1) -> tuple[float, dict[str, Entry]]:
    """The target, and each optimizer's results."""
    target, entries = math.nan, {}
    for name in study.trainers:  # AdamW is first.
        setting, runs = study.tune(name, steps if name == "AdamW" else length(steps, HALF), TUNING_RUNS, 2, finalists)
        if name == "AdamW":
            target = statistics.mean(final_losses(study, name, setting, steps, SEEDS))
        entries[name] = Entry(setting, runs, climb(study, name, setting, steps, target, SEEDS))
    return target, entries


def runner_cells(name: str, setting: Setting) -> dict[str, str]:
    """The cells of a table that say who ran."""
    return {"optimizer": name, "rate": f"{setting.rate:g}", "b2": f"{setting.knob:g}"}


def steps_needed(ladder: Ladder, steps: int, target: float) -> dict[str, str]:
    """The cells of a table that do not depend on the machine."""
    needed = crossing(ladder, target)
    return {
        f"loss at {length(steps, HALF)} steps": report.spread(ladder[length(steps, HALF)], 3),
        "steps to target": f"{needed[0]:.0f} ± {needed[0] * needed[1]:.0f}" if needed else "not bracketed",
        "fewer steps": f"{steps / needed[0]:.2f}×" if needed else "",
    }


def repeat(study: Study, steps: int, runners: Sequence[tuple[str, Setting]], seeds: Sequence[int]) -> report.Table:
    """The race at settings already tuned, on other seeds, which also set the target anew."""
    target = statistics.mean(final_losses(study, "AdamW", dict(runners)["AdamW"], steps, seeds))
    return [
        runner_cells(name, setting) | steps_needed(climb(study, name, setting, steps, target, seeds), steps, target)
        for name, setting in runners
    ]


def summarize(path: Path, study: Study, steps: int, target: float, entries: dict[str, Entry]) -> None:
    """Times the steps, and writes the task's table and figure."""
    seconds = study.step_seconds({name: entry.setting for name, entry in entries.items()})
    sizes = {name: study.state_bytes(name, entry.setting) for name, entry in entries.items()}

    def row(name: str, entry: Entry) -> dict[str, Any]:
        needed = crossing(entry.ladder, target)
        return {
            **runner_cells(name, entry.setting),
            "tuning runs": entry.tuning_runs,
            **steps_needed(entry.ladder, steps, target),
            "ms a step": f"{1e3 * seconds[name]:.1f}",
            "seconds to target": f"{needed[0] * seconds[name]:.1f}" if needed else "",
            "state, MB": f"{sizes[name] / 1e6:.2f}",
        }

    def panel(unit: str, cost: dict[str, float]) -> dict[str, Any]:
        lines = {
            name: report.line([n * cost[name] for n in entry.ladder], np.mean(list(entry.ladder.values()), axis=1))
            for name, entry in entries.items()
        }
        axes = {"xlabel": unit, "ylabel": "final validation loss", "title": path.stem.removeprefix("race-")}
        return {"lines": lines, "axes": axes, "level": target}

    figure = [panel("steps in the run", dict.fromkeys(entries, 1.0)), panel("seconds in the run", seconds)]
    report.save(path, {path.stem: [row(*item) for item in entries.items()]}, {path.stem: figure})


def main() -> None:
    """Runs what is not yet recorded, and then times the steps."""
    parser = cli.contest_parser(__doc__, TASKS)
    args = parser.parse_args()
    for name in args.only:
        build, steps, finalists = TASKS[name]
        steps = args.steps or steps
        with cli.plain_data_errors():
            study = Study(args.results / "runs" / f"race-{name}.jsonl", build(args.data), field(4e-3))
        target, entries = compete(study, steps, finalists)
        if name in REPEATED:
            runners = [(runner, entries[tuned].setting) for runner, tuned in REPEATED[name]]
            rows = repeat(study, steps, runners, MORE_SEEDS)
            report.save(args.results / f"race-{name}-seeds.json", {f"race-{name}-seeds": rows})
        if not args.no_timing:
            summarize(args.results / f"race-{name}.json", study, steps, target, entries)


if __name__ == "__main__":
    main()
