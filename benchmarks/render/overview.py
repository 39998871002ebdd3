"""The tables and the plot that open the README and choosing.md. They are worked out from the contests' results."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.render import figures as all_figures
from benchmarks.render.tables import Result, Table, final_losses, over_seeds, step_seconds, steps_ratio


class Advice(NamedTuple):
    """For a kind of `job`, the contender `chosen` from a `contest`, its `rival` there, and the manual's `page`."""

    job: str
    contest: str
    chosen: str
    rival: str
    page: str


WIDE, ROTATED, TILTED = "AdaBlock-32, Nesterov", "Rotated Adam, all knobs", "Rotated Adam, tilted"
EVERY_TEN = "Rotated Adam, every 10"
PHYSICS = "niches.md#physics-informed-networks"
HEADLINES = (
    Advice("A physics-informed network", "poisson-sampled", "Rotated AdaBlock-32, untuned", "Adam", PHYSICS),
    Advice("LoRA fine-tuning", "lora", WIDE, "Adam", "niches.md#lora"),
    Advice("A Transformer, in place of AdamW", "race-transformer", EVERY_TEN, "AdamW", "race.md#transformer"),
    Advice("A language model, in the fewest steps", "language-128", TILTED, "Muon", "language.md"),
)
OTHERS = (
    Advice("A language model, in the least time or memory", "language-128", "Muon", TILTED, "language.md"),
    Advice("A small CNN", "race-cnn", "Muon", WIDE, "race.md#cnn"),
    Advice("Gaussian splats", "splats", "Adam", "AdaBlock by rows, Nesterov", "niches.md#splats"),
)
PLOTTED = {
    "AdamW": "AdamW",
    "AdaBlock-16": "adablockw",
    WIDE: "adablockw, blocks of 32, Nesterov",
    ROTATED: "rotated_adam",
    EVERY_TEN: "rotated_adam, every=10",
    "Muon, all knobs": "Muon",
}
"""From the race's names to the plot's."""


def whole_call(result: Result, name: str) -> str:
    """The call that makes a contender at its tuned knobs, given a `schedule` that peaks at its rate."""
    entry, arguments = result["entries"][name], ["schedule"]
    for knob, value in entry["knobs"].items():
        if knob != "rate" and knob not in result["contest"]["shared"]:
            scaled = f"lambda step: {value / entry['knobs']['rate']:g} * schedule(step)"
            arguments.append(f"{knob}={scaled if knob.endswith('_rate') else value}")
    return entry["call"].format(", ".join(arguments))


def _row(advice: Advice, result: Result) -> dict[str, str]:
    chosen, rival = (result["entries"][name] for name in (advice.chosen, advice.rival))
    steps = steps_ratio(result, advice.chosen)[0] / steps_ratio(result, advice.rival)[0]
    seconds, rivals_seconds = (step_seconds(result, name) for name in (advice.chosen, advice.rival))
    return {
        "For": advice.job,
        "Use": f"`{whole_call(result, advice.chosen)}`",
        "Peak rate": f"{chosen['knobs']['rate']:g}",
        "Against tuned": advice.rival,
        "Steps to the same loss": f"{steps:.2f}×",
        "Time to it": f"{steps * seconds / rivals_seconds:.2f}×" if seconds else "",
        "State": f"{chosen['state bytes'] / rival['state bytes']:.2g}×",
    }


def our_best(result: Result) -> str:
    """Of a contest's entries from this package, the one that ends lowest."""
    ours = [name for name, entry in result["entries"].items() if entry["call"].startswith("ab.")]
    return min(ours, key=lambda name: np.mean(final_losses(result, name)))


def _bare_call(run: Result, result: Result) -> dict[str, str]:
    """An alias with its defaults, beside the tuned entries of the same contest."""
    about = result["contest"]
    columns = {"with defaults": run["losses"], "our best": final_losses(result, our_best(result))}
    adam = "Adam" if "Adam" in result["entries"] else "AdamW"
    if adam in result["entries"]:  # The larger language models have neither.
        columns["tuned Adam"] = final_losses(result, adam)
    row = {"contest": about["name"], "call": f"`{run['alias']}`", "rate": run["rate"], "measure": about["measure"]}
    return row | {heading: over_seeds(own, about["stored_as"], with_range=False) for heading, own in columns.items()}


def tables(measured: Mapping[str, Result]) -> dict[str, Table]:
    """The three tables. A job that has not been measured has no row."""
    rows = {own: _row(own, measured[own.contest]) for own in HEADLINES + OTHERS if own.contest in measured}
    in_brief = "For", "Against tuned", "Steps to the same loss", "Time to it", "State"
    bare_calls = measured["defaults"]["tables"]["bare calls"] if "defaults" in measured else []
    return {
        "defaults": [_bare_call(run, measured[run["contest"]]) for run in bare_calls],
        "overview": [row | {"For": f"[{advice.job}](benchmarks/{advice.page})"} for advice, row in rows.items()],
        "headline": [{key: row[key] for key in in_brief} for advice, row in rows.items() if advice in HEADLINES],
    }


def figures(measured: Mapping[str, Result]) -> dict[str, all_figures.Figure]:
    """Six lines of the race's Transformer, against the steps in a run."""
    if "race-transformer" not in measured:
        return {}
    panel, _ = all_figures.of(measured["race-transformer"])["race-transformer"]
    lines = {label: panel["lines"][name] for name, label in PLOTTED.items()}
    return {"headline": [{"lines": lines, "axes": panel["axes"] | {"title": "A small Transformer"}}]}
