"""The command line that the benchmarks on real data share."""

import argparse
import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.harness import report
from benchmarks.harness.data import DataError


def parser(description: str | None, names: Iterable[str] = ()) -> argparse.ArgumentParser:
    """A parser with `--data` and `--results`, and `--only` to choose among `names`."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data", type=Path, help="a folder that holds the data sets (default: download them)")
    result.add_argument("--results", type=Path, default=report.RESULTS, help="where to write, and to resume from")
    if names := list(names):
        result.add_argument("--only", nargs="+", choices=names, default=names)
    return result


def contest_parser(description: str | None, names: Iterable[str] = ()) -> argparse.ArgumentParser:
    """`parser`, with the options of a benchmark that trains at several lengths and then times the steps."""
    options = parser(description, names)
    options.add_argument("--steps", type=int, help="the full length of a run, in place of each task's own")
    options.add_argument("--no-timing", action="store_true", help="only train, as on a busy machine")
    return options


@contextlib.contextmanager
def plain_data_errors() -> Iterator[None]:
    """Ends the program with a `DataError`'s message and no traceback."""
    try:
        yield
    except DataError as error:
        sys.exit(str(error))
