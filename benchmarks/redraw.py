"""Redraws every plot in docs/figures, and every table in the manual and the README, from the result files."""

import argparse
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks import overview
from benchmarks.harness import report

COLOURS = [*matplotlib.colormaps["tab10"].colors, "black", "gold"]


def draw(panels: report.Figure, path: Path) -> None:
    """Saves the panels as one picture, with one legend."""
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    labels = list(dict.fromkeys(label for panel in panels for label in panel["lines"]))
    figure, handles = Figure(figsize=(4.2 * columns + 2.4, 3.6 * rows), layout="constrained"), {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        if "contour" in panel:
            axes.contour(*panel["contour"], levels=12, colors="0.8", linewidths=0.6)
        if "level" in panel:
            handles["target"] = axes.axhline(panel["level"], color="0.5", linestyle=":")
        for label, points in panel["lines"].items():
            x, y = np.array(points, float)
            marker = "o" if len(x) == 1 else "." if len(x) < 10 else ""
            style = {"color": COLOURS[labels.index(label) % len(COLOURS)], "marker": marker}
            (handles[label],) = axes.plot(x, y, linewidth=1.3, **style)
        for text, *point in panel.get("labels", ()):
            axes.annotate(text, point, xytext=(3, 3), textcoords="offset points", fontsize="x-small")
        axes.set(**panel["axes"])
    figure.legend(handles.values(), handles.keys(), loc="outside right upper", fontsize="small", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def results_in(folder: Path) -> list[dict[str, Any]]:
    """The contents of every result file."""
    return [json.loads(path.read_text("utf-8")) for path in sorted(folder.glob("*.json"))]


def tables_in(folder: Path) -> dict[str, report.Table]:
    """Every table by its name, with the overviews that are made from them."""
    tables = {name: rows for results in results_in(folder) for name, rows in results["tables"].items()}
    return tables | overview.tables(tables)


def filled(page: Path, tables: Mapping[str, report.Table]) -> str:
    """The page's text, with what stands between each `<!-- table: NAME -->` and `<!-- end -->` written afresh."""

    def replacement(match: re.Match[str]) -> str:
        if match[1] not in tables:
            raise SystemExit(f"{page} shows the table '{match[1]}', which no result file has.")
        return f"<!-- table: {match[1]} -->\n\n{report.table(tables[match[1]])}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (.+?) -->.*?<!-- end -->", replacement, page.read_text("utf-8"), flags=re.S)


def main() -> None:
    """Reads every result file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=report.RESULTS)
    parser.add_argument("--docs", type=Path, default=report.RESULTS.parent.parent / "docs", help="beside the README")
    args = parser.parse_args()
    figures = {name: panels for results in results_in(args.results) for name, panels in results["figures"].items()}
    for name, panels in (figures | overview.figures(figures)).items():
        draw(panels, args.docs / "figures" / f"{name.replace(' ', '-')}.png")
    tables = tables_in(args.results)
    for page in [*args.docs.rglob("*.md"), *args.docs.parent.glob("README.md")]:
        page.write_text(filled(page, tables), "utf-8")


if __name__ == "__main__":
    main()
