"""What a smaller state costs in loss, on the race's tasks at half their length.

The first table is the share of float32's gain over AdamW that V in 8 and 16 bits keeps, with blocks of 16, at two
values of b2. The second, and the plot, give the loss against the state's size for each block size and `nu_bits`. Rates
are tuned with V in floats, and V in codes takes the same ones.
"""

import functools
import statistics
from typing import Any

import jax
import numpy as np

import adablock_optax as ab
from benchmarks import race, race_field
from benchmarks.harness import cli, report
from benchmarks.harness.study import SEEDS, Study
from benchmarks.harness.training import Contender, Setting, Task, Trainer

RATE = 4e-3
BITS = (32, 16, 8)
B2 = (0.99, 0.999)
SIZES = (3, 8, 16, 32, 64)
PLOTTED = ("transformer", "autoencoder")
"""The CNN's runs differ by seed more than by block size."""
RATES_TRIED = 5
BY_GAP, GAP_BUDGET, GAP_STEPS = "Blocks of 16 where the gap is largest", 1.5, 200


def name_of(size: int, bits: int) -> str:
    """A contender's name, which for floats is the race's."""
    return f"AdaBlock-{size}" + f", {bits} bits" * (bits < 32)


def adablock(**options: Any) -> Contender:
    """`adablockw` as the race runs it."""
    return race_field.like_adamw(ab.adablockw, 2 * RATE, **options)


def by_largest_gap(task: Task) -> ab.Chooser:
    """Blocks for the leaves with the largest gap a weight after a short run, until the state's budget is spent."""
    trainer, setting = Trainer(task, adablock()), Setting(2 * RATE, B2[0], GAP_STEPS, 0)
    carry, step = trainer.start(setting), jax.jit(trainer.step)
    for index, batch in zip(range(GAP_STEPS), task.batches(0), strict=False):
        carry, _ = step(carry, batch, index, setting)
    gaps, model = ab.diagnostics(carry[1]), ab.describe(carry[0]["params"])
    room, chosen = (GAP_BUDGET - 1) * model.adam_bytes, {}
    for row in sorted(model.rows, key=lambda row: -float(gaps[f"{row.path}/gap_per_weight"])):
        if 0 < (cost := row.state_bytes - row.adam_bytes) <= room:
            room -= cost
            chosen[f"^{row.path}$"] = row.rule
    return ab.by_path(chosen, default=ab.Diagonal())


def contenders(task: Task, plotted: bool) -> dict[str, Contender]:
    """The baselines, and AdaBlock at every size and width that the task needs."""
    field = {name: race_field.field(RATE)[name] for name in ("AdamW", "Muon")}
    sizes = SIZES if plotted else (16,)
    field |= {name_of(size, bits): adablock(block_size=size, nu_bits=bits) for size in sizes for bits in BITS}
    return field | ({BY_GAP: adablock(partition=by_largest_gap(task))} if plotted else {})


def share_kept(adams: np.ndarray, floats: np.ndarray, coded: np.ndarray) -> str:
    """From each seed's losses. The standard error is of the paired differences between codes and floats."""
    gain, lost = np.mean(adams - floats), coded - floats
    return f"{1 - lost.mean() / gain:.0%} ± {lost.std(ddof=1) / len(lost) ** 0.5 / abs(gain):.0%}"


def gain_kept(study: Study, steps: int, b2: float, finalists: int) -> dict[str, Any]:
    """One row of the first table."""
    adams, ours = (
        study.tune(name, steps, RATES_TRIED, 2, finalists, knobs=[b2])[0] for name in ("AdamW", name_of(16, 32))
    )
    losses = functools.partial(race.final_losses, study, steps=steps, seeds=SEEDS)
    baseline = np.array(losses("AdamW", adams))
    found = {bits: np.array(losses(name_of(16, bits), ours)) for bits in BITS}
    return {
        "b2": b2,
        "AdamW": f"{baseline.mean():#.4g}",
        **{f"{bits} bits": f"{found[bits].mean():#.4g}" for bits in BITS},
        **{f"kept at {bits}": share_kept(baseline, found[32], found[bits]) for bits in BITS[1:]},
    }


def trade_off(study: Study, steps: int, title: str) -> tuple[report.Table, dict[str, Any]]:
    """The second table, and a panel of the plot."""
    settings = {name: study.tune(name, steps, race.TUNING_RUNS, 2)[0] for name in ("AdamW", "Muon")}
    settings[BY_GAP] = study.tune(BY_GAP, steps, RATES_TRIED, 2, knobs=B2[:1])[0]
    groups = {name: [name] for name in settings}
    for size in SIZES:
        tuned = study.tune(name_of(size, 32), steps, RATES_TRIED, 2, knobs=B2[:1])[0]
        for bits in BITS:
            settings[name_of(size, bits)] = tuned
            groups.setdefault(f"AdaBlock, V in {bits} bits", []).append(name_of(size, bits))

    losses = {name: race.final_losses(study, name, setting, steps, SEEDS) for name, setting in settings.items()}
    sizes = {name: study.state_bytes(name, setting) for name, setting in settings.items()}
    points = {name: (sizes[name] / sizes["AdamW"], statistics.mean(losses[name])) for name in settings}
    rows = [
        {"optimizer": name, "state ÷ AdamW's": f"{points[name][0]:.2f}", "loss": report.spread(losses[name], 3)}
        for name in settings
    ]
    panel = {
        "lines": {
            label: report.line(*np.transpose([points[name] for name in names])) for label, names in groups.items()
        },
        "labels": [[str(size), *report.numbers(points[name_of(size, bits)])] for size in SIZES for bits in (8, 32)],
        "axes": {"xlabel": "state ÷ AdamW's", "ylabel": "final validation loss", "xscale": "log", "title": title},
    }
    panel["axes"] |= {"xticks": [0.5, 1, 2, 4, 8, 16], "xticklabels": ["0.5", "1", "2", "4", "8", "16"]}
    return rows, panel


def main() -> None:
    """Runs what is not yet recorded."""
    parser = cli.parser(__doc__, race.TASKS)
    args = parser.parse_args()
    kept, tables, panels = [], {}, []
    for name in args.only:
        build, full_length, finalists = race.TASKS[name]
        with cli.plain_data_errors():
            task = build(args.data)
        study = Study(args.results / "runs" / f"race-{name}.jsonl", task, contenders(task, name in PLOTTED))
        steps = race.length(full_length, race.HALF)
        kept += [{"task": name} | gain_kept(study, steps, b2, finalists) for b2 in B2]
        if name in PLOTTED:
            tables[name], panel = trade_off(study, steps, name)
            panels.append(panel)
    side_by_side = [
        {"optimizer": rows[0]["optimizer"]}
        | {f"{name}: {key}": row[key] for name, row in zip(tables, rows, strict=True) for key in list(row)[1:]}
        for rows in zip(*tables.values(), strict=True)
    ]
    figures = {"memory": panels} if panels else {}
    report.save(args.results / "memory.json", {"gain kept": kept, "loss and state": side_by_side}, figures)


if __name__ == "__main__":
    main()
