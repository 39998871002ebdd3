"""Tables, from the numbers in a result file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from benchmarks.harness import ladder

Table = Sequence[Mapping[str, Any]]
Result = Mapping[str, Any]

NOISE = 0.15
"""Times that differ by less than this share cannot be told apart on a shared machine."""


def number(value: float, digits: int = 3) -> str:
    """To so many digits, but with every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def cell(heading: str, value: Any) -> str:
    """Text stays as it is, None is blank, and a list is joined. A number under a heading with ÷ is a ratio."""
    if isinstance(value, list):
        return " / ".join(cell(heading, part) for part in value)
    if value is None or isinstance(value, str):
        return (value or "").replace("|", "\\|")
    return number(value) + "×" * ("÷" in heading)


def markdown(rows: Table) -> str:
    """The rows as text, without any column that is wholly blank."""
    headings = dict.fromkeys(heading for row in rows for heading, value in row.items() if value is not None)
    cells = [[cell(heading, row.get(heading)) for heading in headings] for row in rows]
    return tabulate(cells, list(headings), tablefmt="github", disable_numparse=True)


def with_error(value: float, error: float) -> str:
    """Both to the error's second digit."""
    decimals = max(0, 1 - math.floor(math.log10(error or 1e-4)))
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def over_seeds(values: Sequence[float], stored_as: str = "itself", with_range: bool = True) -> str:
    """The mean and its standard error. For logarithms, the geometric mean and the range."""
    values = np.array(values, float) * (-1 if stored_as == "negative" else 1)
    if not np.isfinite(values).all():
        return "diverged"
    if stored_as == "log10":
        return f"{10 ** values.mean():.1e}" + f" ({10 ** values.min():.1e} to {10 ** values.max():.1e})" * with_range
    if len(values) == 1:
        return number(values[0], 4)
    return with_error(values.mean(), values.std(ddof=1) / len(values) ** 0.5)


def losses_of(entry: Result) -> ladder.Ladder:
    """Each seed's loss at each length, from the shortest on. A run that diverged has an infinite loss."""
    found = {int(steps): [math.inf if x is None else x for x in losses] for steps, losses in entry["losses"].items()}
    return dict(sorted(found.items()))


def final_losses(result: Result, name: str) -> list[float]:
    """Each seed's loss after a run of the contest's own length."""
    return losses_of(result["entries"][name])[result["contest"]["steps"]]


def steps_ratio(result: Result, name: str) -> tuple[float, float] | None:
    """A contender's steps over the rival's, at an equal loss, and that ratio's relative standard error."""
    (rival, first), *_ = result["entries"].items()
    own, rivals, steps = losses_of(result["entries"][name]), losses_of(first), result["contest"]["rival_steps"]
    if name == rival:
        return 1.0, 0.0
    if len(own) > 1:
        found = ladder.crossing(own, rivals[steps])
        return found and (found[0] / steps, found[1])
    found = ladder.crossing(rivals, own[steps])
    return found and (steps / found[0], found[1])


def step_seconds(result: Result, name: str) -> float | None:
    """The time of a contender's step, without any saving that only noise explains. None if it was not timed.

    No step counts as cheaper than Adam's, nor as cheaper than the rival's by less than `NOISE`.
    """
    times = {own: entry.get("step seconds") for own, entry in result["entries"].items()}
    if times[name] is None:
        return None
    rivals, adams = next(iter(times.values())), times.get("Adam") or times.get("AdamW") or 0.0
    seconds = max(times[name], adams)
    return rivals if (1 - NOISE) * rivals < seconds < rivals else seconds


def _against_the_rival(result: Result, name: str) -> dict[str, Any]:
    """A contender's costs over the rival's, so that less is better."""
    rival = next(iter(result["entries"]))
    steps, time, seconds = f"steps ÷ {rival}'s", f"time ÷ {rival}'s", step_seconds(result, name)
    if name == rival:
        return {"seeds ahead": "", steps: "1", time: "1" if seconds else None}
    own, rivals = final_losses(result, name), final_losses(result, rival)
    cells = {"seeds ahead": f"{np.sum(np.less(own, rivals))}/{len(own)}", steps: "not bracketed"}
    if found := steps_ratio(result, name):
        ratio, error = found[0], found[0] * found[1]
        decimals = 3 if error < 0.005 else 2
        cells[steps] = f"{ratio:.{decimals}f}" + f" ± {error:.{decimals}f}" * (len(own) > 1)
        if seconds:
            cells[time] = f"{ratio * seconds / step_seconds(result, rival):.2f}"
    return cells


def _to_the_goal(result: Result, name: str) -> dict[str, Any]:
    """The steps and the seconds of a run that ends at the contest's goal."""
    about, own = result["contest"], losses_of(result["entries"][name])
    level = f"{10 ** about['goal'] if about['stored_as'] == 'log10' else about['goal']:g}"
    found = ladder.crossing(own, [about["goal"]] * len(own[about["steps"]]))
    if not found:
        is_met = np.mean(own[min(own)]) <= about["goal"]
        return {f"steps to {level}": f"under {min(own):,}" if is_met else f"over {max(own):,}"}
    (steps, error), each = found, step_seconds(result, name)
    return {f"steps to {level}": f"{steps:,.0f} ± {steps * error:,.0f}", f"seconds to {level}": each and steps * each}


def _gain_kept(result: Result, name: str) -> str:
    """For a contender that takes another's knobs untuned: the share of that one's gain on the rival that it keeps."""
    names = next(iter(result["entries"])), result["entries"][name]["follows"], name
    rivals, leaders, own = (np.array(final_losses(result, side)) for side in names)
    gain, lost = np.mean(rivals - leaders), own - leaders
    return f"{1 - lost.mean() / gain:.0%} ± {lost.std(ddof=1) / len(lost) ** 0.5 / abs(gain):.0%}"


def _setting(entry: Result) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in entry["knobs"].items())


def _outcome(result: Result, name: str, matched: bool) -> dict[str, Any]:
    about, entry = result["contest"], result["entries"][name]
    measure = about["measure"] + (f" at {about['steps']} steps" if about["steps"] != about["rival_steps"] else "")
    row = {measure: over_seeds(final_losses(result, name), about["stored_as"])}
    if "test" in entry:
        row[f"test {about['test_metric']}"] = over_seeds(entry["test"])
        row["in the paper"] = f"{about['published'][name]:.2f}" if name in about["published"] else None
    if entry["follows"] and not entry["tuning runs"]:
        row["gain kept"] = _gain_kept(result, name)
    if matched:
        row |= _against_the_rival(result, name) if about.get("goal") is None else _to_the_goal(result, name)
    elif seconds := step_seconds(result, name):
        row["ms a step"] = 1e3 * seconds
    return row | {"state, kB": entry["state bytes"] and round(entry["state bytes"] / 1e3)}


def of(result: Result) -> dict[str, Table]:
    """A result file's tables, by name. A contest's settings are in a second table, which the manual leaves out."""
    if "contest" not in result:
        return dict(result["tables"])
    title, entries = result["contest"]["name"], result["entries"]
    matched = any(len(entry["losses"]) > 1 for entry in entries.values())
    outcomes = [{"optimizer": name} | _outcome(result, name, matched) for name in entries]
    settings = [{"optimizer": name, "setting": _setting(entry)} for name, entry in entries.items()]
    return {title: outcomes, f"{title}-settings": settings}
