"""Result files. Each holds tables and figures as data, from which `benchmarks.redraw` draws the manual's."""

import functools
import json
import os
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cpuinfo
import jax
import numpy as np
from tabulate import tabulate

RESULTS = Path(__file__).parent.parent / "results"

Table = Sequence[Mapping[str, Any]]
Figure = Sequence[Mapping[str, Any]]
"""Panels. Each has "lines", from a label to `line(x, y)`, and Matplotlib's `Axes.set` arguments under "axes".

A panel may also have a "contour": the x, y and z of a surface to draw beneath. A "level", to be
marked by a horizontal line. And "labels", each a text with its x and y.
"""


@functools.cache
def machine() -> dict[str, Any]:
    """What the figures were measured on."""
    return {
        "device": jax.devices()[0].device_kind,
        "processor": cpuinfo.get_cpu_info().get("brand_raw"),
        "cores": os.cpu_count(),
        "jax": jax.__version__,
    }


def numbers(values: Any, digits: int = 4) -> Any:
    """An array or a number as JSON data, rounded. None stands for a value that is not finite."""
    if np.ndim(values):
        return [numbers(value, digits) for value in np.asarray(values, float)]
    return float(f"{values:.{digits}g}") if np.isfinite(values) else None


def line(x: Any, y: Any) -> list[Any]:
    """One line of a panel."""
    return [numbers(x), numbers(y)]


def spread(values: Iterable[float | None], decimals: int) -> str:
    """The mean and the standard deviation."""
    values = list(values)
    if None in values:
        return "diverged"
    return f"{statistics.mean(values):.{decimals}f} ± {statistics.stdev(values):.{decimals}f}"


def table(rows: Table) -> str:
    """Rows as a Markdown table."""
    rows = [{key: str(cell).replace("|", "\\|") for key, cell in row.items()} for row in rows]
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def write(path: Path, tables: Mapping[str, Table], figures: Mapping[str, Figure] | None = None) -> None:
    """Writes a result file, which also describes the machine."""
    text = json.dumps({"machine": machine(), "tables": tables, "figures": figures or {}}, indent=1, ensure_ascii=False)
    text = re.sub(r"\[[-+\d\s.,enul]+\]", lambda match: "".join(match[0].split()), text)  # A list of numbers a line.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", "utf-8")


def save(path: Path, tables: Mapping[str, Table], figures: Mapping[str, Figure] | None = None) -> None:
    """Writes a result file, and prints its tables."""
    write(path, tables, figures)
    for name, rows in tables.items():
        print(f"\n{name}\n{table(rows)}")
    print(f"\nWrote {path}")
