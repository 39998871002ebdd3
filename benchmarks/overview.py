"""The tables and the plot that open the README and choosing.md. They are worked out from the other result files."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from benchmarks.harness import report


class Advice(NamedTuple):
    """What to use for one kind of job.

    Attributes:
        table: The name of the table that measured it.
        page: Where that table stands, in docs/benchmarks.
        chosen: The table's name for the optimizer that `call` makes.
        rival: The table's name for the one to compare it with.
        headline: Whether the README shows it too.
    """

    job: str
    call: str
    table: str
    page: str
    chosen: str
    rival: str
    headline: bool = False


WIDE, WIDE_CALL = "AdaBlock-32, Nesterov", "block_size=32, nesterov=True"
BEST = "AdaBlock-32 + Muon, both options"
BEST_CALL = "ab.adablock_muon(b1=0.4, block_size=32, exact_rms=True, slow_decay=0.985)"
ADVICE = (
    Advice(
        "A physics-informed network: Burgers' equation",
        f"ab.adablock({WIDE_CALL})",
        "burgers",
        "niches.md#physics-informed-networks",
        WIDE,
        "Adam",
        True,
    ),
    Advice(
        "A physics-informed network: Poisson's equation",
        "ab.adablock()",
        "poisson",
        "niches.md#physics-informed-networks",
        "AdaBlock-16",
        "Adam",
        True,
    ),
    Advice("LoRA fine-tuning", f"ab.adablock({WIDE_CALL})", "lora", "niches.md#lora", WIDE, "Adam", True),
    Advice(
        "A Transformer, with one line changed from AdamW",
        f"ab.adablockw({WIDE_CALL})",
        "race-transformer",
        "race.md#transformer",
        WIDE,
        "AdamW",
        True,
    ),
    Advice("A language model, in the fewest steps", BEST_CALL, "language-256", "language.md", BEST, "Muon", True),
    Advice(
        "A language model, in the least time or memory",
        "optax.contrib.muon",
        "language-128",
        "language.md",
        "Muon",
        BEST,
    ),
    Advice("A small CNN", "optax.contrib.muon", "race-cnn", "race.md#cnn", "Muon", WIDE),
    Advice(
        "A physics-informed network on random points, to the lowest error",
        "optax.contrib.muon",
        "poisson-sampled",
        "niches.md#physics-informed-networks",
        "Muon",
        WIDE,
    ),
    Advice("Gaussian splats", "optax.adam", "splats", "niches.md#splats", "Adam", "AdaBlock by rows, Nesterov"),
)
PLOTTED = {
    "AdamW": "AdamW",
    "AdaBlock-16": "adablockw",
    WIDE: "adablockw, blocks of 32, Nesterov",
    "AdaBlock-32 + Muon": "adablock_muon",
    "Muon": "Muon",
}
"""From the race's names to the plot's."""


def _number(row: Mapping[str, Any], *headings: str) -> float:
    """The first number in whichever of these columns the row has."""
    (cell,) = (row[heading] for heading in headings if heading in row)
    return float(cell.split()[0].removesuffix("×"))


def _row(advice: Advice, table: report.Table) -> dict[str, str]:
    rows = {row["optimizer"]: row for row in table}

    def ratio(*headings: str) -> float:
        return _number(rows[advice.chosen], *headings) / _number(rows[advice.rival], *headings)

    steps = 1 / ratio("fewer steps", "Muon's steps ÷ its own")
    return {
        "For": advice.job,
        "Use": f"`{advice.call}`",
        "Against tuned": advice.rival,
        "Steps to the same loss": f"{steps:.2f}×",
        "Time to it": f"{steps * ratio('ms a step'):.2f}×",
        "State": f"{ratio('state, MB', 'state, kB'):.2g}×",
    }


def tables(measured: Mapping[str, report.Table]) -> dict[str, report.Table]:
    """The two tables. A job that has not been measured has no row."""
    rows = {advice: _row(advice, measured[advice.table]) for advice in ADVICE if advice.table in measured}
    return {
        "overview": [row | {"For": f"[{advice.job}](benchmarks/{advice.page})"} for advice, row in rows.items()],
        "headline": [row for advice, row in rows.items() if advice.headline],
    }


def figures(measured: Mapping[str, report.Figure]) -> dict[str, report.Figure]:
    """Five lines of the race's Transformer, against the steps in a run."""
    if "race-transformer" not in measured:
        return {}
    panel = measured["race-transformer"][0]
    lines = {label: panel["lines"][name] for name, label in PLOTTED.items()}
    return {"headline": [{"lines": lines, "axes": panel["axes"] | {"title": "A small Transformer"}}]}
