"""Plots, from the numbers in a result file."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.figure
import numpy as np

from benchmarks.render.tables import Result, final_losses, losses_of, step_seconds

Figure = Sequence[Mapping[str, Any]]
"""Panels. Each has "lines", from a label to its x and y, and Matplotlib's `Axes.set` arguments under "axes".

A panel may also have a "contour": the x, y and z of a surface to draw beneath. A "level", to be
marked by a horizontal line. And "labels", each a text with its x and y.
"""
COLOURS = [*matplotlib.colormaps["tab10"].colors, "black", "gold"]


def _against_length(result: Result) -> Figure:
    """Each point is the mean of whole runs. One panel counts their steps, and another their seconds."""
    ladders = {name: losses_of(entry) for name, entry in result["entries"].items()}
    target = np.mean(next(iter(ladders.values()))[result["contest"]["rival_steps"]])

    def panel(unit: str, costs: Mapping[str, float]) -> dict[str, Any]:
        lines = {x: [np.multiply(list(own), costs[x]), np.mean(list(own.values()), 1)] for x, own in ladders.items()}
        return {"lines": lines, "level": target, "axes": {"xlabel": unit, "ylabel": "final validation loss"}}

    seconds = {name: step_seconds(result, name) or math.nan for name in ladders}
    return [panel("steps in the run", dict.fromkeys(ladders, 1)), panel("seconds in the run", seconds)]


def _against_step(result: Result) -> Figure:
    curves = {name: np.array(entry["curves"], float).mean(0) for name, entry in result["entries"].items()}
    lines = {name: [(np.arange(len(y)) + 0.5) / len(y) * result["contest"]["steps"], y] for name, y in curves.items()}
    return [{"lines": lines, "axes": {"xlabel": "step", "ylabel": "training loss", "yscale": "log"}}]


def _against_state(result: Result) -> Figure:
    """Contenders whose names differ only in a block size, as in "AdaBlock-16, 8 bits", share a line."""
    (rival, first), *_ = result["entries"].items()
    lines, labels, ticks = {}, [], [0.5, 1, 2, 4, 8, 16]
    for name, entry in result["entries"].items():
        point = entry["state bytes"] / first["state bytes"], np.mean(final_losses(result, name))
        lines.setdefault(re.sub(r"-\d+", "", name), []).append(point)
        labels += [(size, *point) for size in re.findall(r"-(\d+)", name)]
    axes = {"xlabel": f"state ÷ {rival}'s", "ylabel": "final validation loss", "xscale": "log", "xticks": ticks}
    lines = {label: np.transpose(points) for label, points in lines.items()}
    return [{"lines": lines, "labels": labels, "axes": axes | {"xticklabels": ticks}}]


def of(result: Result) -> dict[str, Figure]:
    """A result file's figures, by name."""
    if not (plot := result.get("contest", {}).get("plot")):
        return dict(result.get("figures", {}))
    kinds = {"length": _against_length, "step": _against_step, "state": _against_state}
    return {result["contest"]["name"]: kinds[plot](result)}


def draw(panels: Figure, path: Path) -> None:
    """Saves the panels as one picture, with one legend."""
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    labels = list(dict.fromkeys(label for panel in panels for label in panel["lines"]))
    figure, handles = matplotlib.figure.Figure((4.2 * columns + 2.4, 3.6 * rows), layout="constrained"), {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        if "contour" in panel:
            axes.contour(*panel["contour"], levels=12, colors="0.8", linewidths=0.6)
        if "level" in panel:
            handles["target"] = axes.axhline(panel["level"], color="0.5", linestyle=":")
        for label, points in panel["lines"].items():
            x, y = np.array(points, float)
            marker = "o" if len(x) == 1 else "." if len(x) < 10 else ""
            is_reused, colour = divmod(labels.index(label), len(COLOURS))
            style = {"color": COLOURS[colour], "marker": marker, "linestyle": "--" if is_reused else "-"}
            (handles[label],) = axes.plot(x, y, linewidth=1.3, **style)
        for text, *point in panel.get("labels", ()):
            axes.annotate(text, point, xytext=(3, 3), textcoords="offset points", fontsize="x-small")
        axes.set(**panel["axes"])
    figure.legend(handles.values(), handles.keys(), loc="outside right upper", fontsize="small", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
