"""Result files. They hold numbers, from which `benchmarks.render` makes tables and plots."""

import json
import os
import re
from pathlib import Path
from typing import Any

import cpuinfo
import jax
import numpy as np

from benchmarks.render import tables

FOLDER = Path(__file__).parent.parent / "results"


def rounded(data: Any, digits: int = 7) -> Any:
    """Nested data with its arrays as lists, and its floats rounded. None stands for a value that is not finite."""
    if isinstance(data, dict):
        return {key: rounded(value, digits) for key, value in data.items()}
    if isinstance(data, np.ndarray | np.generic | jax.Array):
        return rounded(data.tolist(), digits)
    if isinstance(data, list | tuple):
        return [rounded(value, digits) for value in data]
    if isinstance(data, float):
        return float(f"{data:.{digits}g}") if np.isfinite(data) else None
    return data


def read(path: Path) -> dict[str, Any]:
    """What a result file holds, or nothing if there is none."""
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def write(path: Path, **content: Any) -> None:
    """Writes a result file, which also describes the machine.

    It holds a `contest` with its `entries`, or else `tables` of rows and perhaps `figures`, each by its name.
    """
    processor = cpuinfo.get_cpu_info().get("brand_raw")
    machine = {"device": jax.devices()[0].device_kind, "processor": processor, "cores": os.cpu_count()}
    text = json.dumps({"machine": machine, "jax": jax.__version__, **rounded(content)}, indent=1, ensure_ascii=False)
    text = re.sub(r"\[[-+\d\s.,enul]+\]", lambda match: "".join(match[0].split()), text)  # A list of numbers a line.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", "utf-8")


def save(path: Path, **content: Any) -> None:
    """Writes a result file, and prints its tables."""
    write(path, **content)
    for name, rows in tables.of(read(path)).items():
        print(f"\n{name}\n{tables.markdown(rows)}")
    print(f"\nWrote {path}")
