"""The options that the benchmarks share."""

import argparse
from pathlib import Path

from benchmarks.harness import results


def parser(description: str | None, reads_data: bool = True) -> argparse.ArgumentParser:
    """A parser with `--results`, and with `--data` for a benchmark that reads a data set."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--results", type=Path, default=results.FOLDER, help="where to write, and to resume from")
    if reads_data:
        options.add_argument("--data", type=Path, help="a folder that holds the data sets (default: download them)")
    return options
