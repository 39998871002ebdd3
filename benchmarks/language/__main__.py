"""How many more steps does tuned Muon need to match each optimizer, on a modern Transformer?

Muon is tuned first, and that also sets the rates of the AdamW that every optimizer uses for the embedding and the head.
The others start from its setting. All then run on fresh seeds, and Muon also at other lengths, until two lengths
bracket each one's loss. A wider model or a larger batch starts from the first preset's settings.
"""

import math
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import cli, descent, ladder, report
from benchmarks.harness.study import TUNING_SEEDS, Study
from benchmarks.harness.training import Setting, Task, warmup_flat_linear
from benchmarks.language.field import BEST, CONTROL, FIELD, OURS, START, START_RATE
from benchmarks.language.leads import LEADS
from benchmarks.tasks import modern

FRESH_SEEDS = (6, 7, 8, 9, 10)
MUON_LENGTHS = (0.25, 0.35, 0.5, 0.7, 1.25, 1.6, 2)
"""As multiples of the others' length."""
MUON_TUNES = ("second_rate", "third_rate", "rate", "b1", "decay", "fine rate")
OTHERS_TUNE = ("fine rate", "b1", "decay", "b2")
OPTIONS_TUNE = ("fine rate", "b1", "slow_decay", "decay")

Tuning = dict[str, tuple[Setting, int]]
"""Each optimizer's best setting, and the number of runs that it took."""


class Preset(NamedTuple):
    """A model and its budget. With `follows`, tuning starts from that preset's settings, and moves `retunes`."""

    task: Callable[[Path | None], Task]
    steps: int
    optimizers: Sequence[str] = tuple(FIELD)
    seeds: Sequence[int] = FRESH_SEEDS
    follows: str | None = None
    retunes: Sequence[str] = ("fine rate",)


PRESETS = {
    "128": Preset(lambda folder: modern.on_source_code(128), 400),
    "256": Preset(lambda folder: modern.on_source_code(256), 400, ("Muon", BEST), FRESH_SEEDS[:3], "128"),
    "128-large-batch": Preset(
        lambda folder: modern.on_source_code(128, batch_size=128),
        400,
        ("Muon", BEST),
        FRESH_SEEDS[:3],
        "128",
        ("fine rate", "b1"),
    ),
    "gpt2-small": Preset(modern.gpt2_small, 3000),
}


def open_study(title: str, folder: Path | None, results: Path) -> Study:
    """The source code differs between versions of Python, so each version has its own record of runs."""
    with cli.plain_data_errors():
        task = PRESETS[title].task(folder)
    path = results / "runs" / f"language-{title}-python{platform.python_version()}.jsonl"
    return Study(path, task, FIELD | LEADS, warmup_flat_linear)


def tune_all(study: Study, steps: int) -> Tuning:
    """Tunes Muon, and then the others from where it ended. Both options are added to an optimizer already tuned."""
    tuned = {"Muon": descent.tune(study, "Muon", Setting(START_RATE, START, steps, TUNING_SEEDS[0]), MUON_TUNES)}
    muon = tuned["Muon"][0]
    for name in list(FIELD)[1:]:
        if name in (BEST, CONTROL):
            tuned[name] = descent.tune(study, name, tuned[OURS if name == BEST else "Muon"][0], OPTIONS_TUNE)
        else:
            start = muon._replace(rate=muon.rate / 2) if name == "AdamW" else muon
            tuned[name] = descent.tune(study, name, start, OTHERS_TUNE)
    return tuned


def against_muon(study: Study, tuned: Tuning, seeds: Sequence[int]) -> dict[str, tuple[list[float], Any]]:
    """Each optimizer's losses. With them, the steps that Muon needs to match them and their relative standard error."""
    muon = tuned["Muon"][0]
    lengths = [round(share * muon.steps) for share in MUON_LENGTHS]
    results = {"Muon": (ladder.final_losses(study, "Muon", muon, muon.steps, seeds), (muon.steps, 0.0))}
    for name, (setting, _) in list(tuned.items())[1:]:
        losses = ladder.final_losses(study, name, setting, setting.steps, seeds)
        needed = ladder.crossing(ladder.climb(study, "Muon", muon, lengths, np.mean(losses), seeds), losses)
        results[name] = losses, needed and (needed[0], needed[1] / math.sqrt(len(seeds)))
    return results


def main_table(study: Study, tuned: Tuning, results: Mapping[str, Any]) -> report.Table:
    """Times the steps, and says what each optimizer gains on Muon."""
    seconds = study.step_seconds({name: setting for name, (setting, _) in tuned.items()}, rounds=9, steps=10)
    rows = []
    for name, (setting, _) in tuned.items():
        losses, needed = results[name]
        gain = needed[0] / setting.steps if needed else math.nan
        rows.append(
            {
                "optimizer": name,
                "loss": report.spread(losses, 3),
                "Muon's steps ÷ its own": f"{gain:.2f} ± {gain * needed[1]:.2f}" if needed else "not bracketed",
                "seeds ahead of Muon": f"{np.sum(np.less(losses, results['Muon'][0]))} of {len(losses)}",
                "ms a step": f"{1e3 * seconds[name]:.0f}",
                "Muon's seconds ÷ its own": f"{gain * seconds['Muon'] / seconds[name]:.2f}" if needed else "",
                "state, MB": f"{study.state_bytes(name, setting) / 1e6:.1f}",
            }
        )
    rows[0] |= {"Muon's steps ÷ its own": "1", "seeds ahead of Muon": "", "Muon's seconds ÷ its own": "1"}
    return rows


def settings_table(tuned: Tuning) -> report.Table:
    """What the tuning chose."""
    return [
        {
            "optimizer": name,
            "rate": f"{rate:g}",
            "b1": f"{knobs.b1:g}",
            "b2": "" if name in ("Muon", CONTROL) else f"{knobs.b2:g}",
            "slow decay": f"{knobs.slow_decay:g}" if name in (BEST, CONTROL) else "",
            "weight decay": f"{knobs.decay:g}",
            "head's rate": f"{knobs.second_rate:g}",
            "embedding's rate": f"{knobs.third_rate:g}",
            "tuning runs": runs,
        }
        for name, ((rate, knobs, *_), runs) in tuned.items()
    ]


def leads_table(study: Study, tuned: Tuning) -> report.Table:
    """Each lead's loss on the tuning seed, below what it has to beat."""
    muon, ours = tuned["Muon"][0], tuned[OURS][0]
    losses = {
        "Muon": study.loss("Muon", muon),
        "Muon with 1.25 times the steps": study.loss("Muon", muon._replace(steps=round(1.25 * muon.steps))),
        OURS: study.loss(OURS, ours),
    } | {name: study.loss(name, ours) for name in LEADS}
    return [{"hidden matrices": name, "loss": f"{loss:.3f}"} for name, loss in losses.items()]


def main() -> None:
    """Runs what is not yet recorded, and then times the steps."""
    parser = cli.contest_parser(__doc__, PRESETS)
    parser.set_defaults(only=["128", "256", "128-large-batch"])
    args = parser.parse_args()
    for title in args.only:
        preset, stem = PRESETS[title], f"language-{title}"
        study = open_study(title, args.data, args.results)
        first_study = open_study(preset.follows, args.data, args.results) if preset.follows else study
        tuned = tune_all(first_study, args.steps or preset.steps)
        if preset.follows:
            tuned = {name: descent.tune(study, name, tuned[name][0], preset.retunes) for name in preset.optimizers}
        tables = {f"{stem}-settings": settings_table(tuned)}
        if not preset.follows:
            tables[f"{stem}-leads"] = leads_table(study, tuned)
        results = against_muon(study, tuned, preset.seeds)
        if not args.no_timing:
            report.save(args.results / f"{stem}.json", {stem: main_table(study, tuned, results)} | tables)


if __name__ == "__main__":
    main()
