"""What the rotated optimizers lose with only their rate tuned, against the best fully tuned optimizer of ours."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import adablock_optax as ab
from benchmarks import language, niches, race
from benchmarks.harness import cli, results, tuning
from benchmarks.harness.contest import Contender, Contest
from benchmarks.harness.runs import Runs
from benchmarks.harness.training import Knobs
from benchmarks.render import overview

CONTESTS = {contest.name: contest for contest in (*niches.CONTESTS, *race.CONTESTS, *language.CONTESTS)}
EQUATIONS = "burgers", "poisson", "poisson-sampled", "helmholtz"


def row(contest: Contest, alias: str, data: Path | None, folder: Path) -> dict[str, Any]:
    """Tunes the alias's rate by doubling and halving it, and runs it on the contest's seeds."""
    result = results.read(folder / f"{contest.name}.json")
    steps, best = result["contest"]["steps"], result["entries"][overview.our_best(result)]
    start = {knob: best["knobs"][knob] for knob in ("rate", *contest.shared)}
    alone = dataclasses.replace(contest, contenders={alias: Contender(getattr(ab, alias), start)})
    runs = Runs(folder / "runs" / f"{contest.runs or contest.name}.jsonl", alone.trainers(contest.task(data)))

    def losses_at(knobs: Knobs, seeds: Sequence[int] = contest.tuning_seeds) -> list[float]:
        return runs.losses(alias, knobs, steps, seeds)

    knobs, _ = tuning.tune(lambda knobs: float(np.mean(losses_at(knobs))), [start], ["rate"])
    return {"contest": contest.name, "alias": alias, "rate": knobs["rate"], "losses": losses_at(knobs, contest.seeds)}


if __name__ == "__main__":
    parser = cli.parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=CONTESTS, default=list(CONTESTS), help="the others keep their rows"
    )
    args = parser.parse_args()
    path = args.results / "defaults.json"
    rows = {(own["contest"], own["alias"]): own for own in results.read(path).get("tables", {}).get("bare calls", ())}
    for name in args.only:
        for alias in ("rotated_adam", "rotated_adablock") if name in EQUATIONS else ("rotated_adam",):
            rows[name, alias] = row(CONTESTS[name], alias, args.data, args.results)
            in_order = sorted(rows.values(), key=lambda own: list(CONTESTS).index(own["contest"]))
            results.save(path, tables={"bare calls": in_order})
