"""Checks and times the optimizers on this machine's GPU or TPU, with no download. It has never run on either.

It saves each row as it comes, and stops when its minutes are spent. Run it again, and it does the rows that are left.
The exit status is 1 if any row failed.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax

import adablock_optax as ab
from adablock_optax._src.solvers.native import toolchain
from benchmarks.accelerator import processes, rows
from benchmarks.accelerator.processes import FAILED, LATE, Figures
from benchmarks.harness import cli, results

Key = tuple[str, str]


class Record:
    """The rows that have been measured, one a line. Those from other code, or another jax, do not count."""

    def __init__(self, path: Path) -> None:
        sources = [toolchain.source_digest(Path(file).parent) for file in (ab.__file__, __file__)]
        self.path, self.version = path, " ".join([*sources, jax.__version__])
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = map(json.loads, path.read_text("utf-8").splitlines()) if path.exists() else []
        self.figures = {tuple(key): figures for version, key, figures in lines if version == self.version}

    def __getitem__(self, key: Key) -> Figures:
        return self.figures.get(key, {"problem": LATE})

    def add(self, key: Key, figures: Figures) -> None:
        """Saves a row, and prints it."""
        self.figures[key] = results.rounded(figures, 5)
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps([self.version, key, self.figures[key]], ensure_ascii=False), file=file)
        print(*key, self.figures[key], sep=" | ", flush=True)

    def tables(self, parts: list[rows.Part]) -> dict[str, list[Figures]]:
        """Every row of these parts, with each time also as a multiple of AdamW's."""
        tables: dict[str, list[Figures]] = {}
        for table, name in (key for part in parts for key in part.rows):
            figures, adamw = self[table, name], self[table, "AdamW"]
            ratio = {"÷ AdamW": figures["ms"] / adamw["ms"]} if "ms" in figures and "ms" in adamw else {}
            tables.setdefault(table, []).append({"row": name} | figures | ratio)
        return tables


def measure(parts: list[rows.Part], record: Record, workers: int, deadline: float) -> None:
    """Runs the rows. Spare time goes to the later parts, and then to any rows that were late."""
    for _ in range(2):
        for index, (share, jobs) in enumerate(parts):
            part_deadline = processes.partway(deadline, share / sum(part.share for part in parts[index:]))
            for key, figures in processes.run(jobs, workers, part_deadline):
                record.add(key, figures)
        parts = only(parts, lambda key: record[key].get("problem") == LATE)


def only(parts: list[rows.Part], wanted: Callable[[Key], bool]) -> list[rows.Part]:
    """The parts with only the wanted rows, and without any that is then empty."""
    kept = (rows.Part(share, {key: job for key, job in jobs.items() if wanted(key)}) for share, jobs in parts)
    return [part for part in kept if part.rows]


def build_solver(platform: str, seconds: float) -> None:
    """Builds the native solver, unless it is up to date. If that fails, so do its rows, and the others go on."""
    command = [sys.executable, "-m", "adablock_optax.build", "--platform", platform]
    with subprocess.Popen(command, start_new_session=True) as build:
        try:
            build.wait(seconds)
        except subprocess.TimeoutExpired:
            print(f"The native solver did not build and pass its check in {seconds:.0f} seconds.", flush=True)
        finally:
            if build.poll() is None:
                os.killpg(build.pid, signal.SIGKILL)  # With its compilers, or a kernel that hangs.


def options() -> argparse.Namespace:
    """The command's."""
    parser = cli.parser(__doc__, reads_data=False)
    parser.add_argument("--language", action="store_true", help="run the contest on a language model instead")
    parser.add_argument("--small", action="store_true", help="tiny models, which a CPU always gets")
    parser.add_argument("--minutes", type=float, default=7.5, help="when to stop (default: %(default)s)")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1), help="how many compile at once")
    parser.add_argument("--only", default="", metavar="REGEX", help='rows whose "table | row" has a match')
    args = parser.parse_args()
    if not (args.workers > 0 and args.minutes > 0):
        parser.error("--workers and --minutes must be positive")
    try:
        args.only = re.compile(args.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    return args


def main() -> None:
    """Finds the card, builds its solver, measures, and prints the tables."""
    args = options()
    deadline = time.monotonic() + 60 * args.minutes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the card.
    device = dict(processes.run({"device": rows.survey}, 1, time.monotonic() + 120))["device"]
    if "problem" in device:
        sys.exit(f"JAX could not start: {device['problem']}")
    machine = rows.Machine(**device, small=args.small or device["platform"] == "cpu")
    print(f"On {machine.card}" + ", with tiny models, whose times mean nothing" * machine.small, flush=True)

    def is_wanted(key: Key) -> bool:
        return bool(args.only.search(" | ".join(key)))

    every_part = rows.language_contest(machine) if args.language else rows.check(machine)
    parts = only(every_part, is_wanted)
    if not parts:
        sys.exit(f"No row matches '{args.only.pattern}'.")
    if machine.platform == "cuda" or (machine.platform == "cpu" and not toolchain.library_path("cpu").exists()):
        build_solver(machine.platform, max(180, 30 * args.minutes))

    name = re.sub(r"\W+", "-", f"accelerator {machine.card.lower()}" + " small" * machine.small)
    record = Record(args.results / "runs" / f"{name}.jsonl")
    workers = 1 if machine.platform == "tpu" else args.workers
    measure(only(parts, lambda key: "problem" in record[key]), record, workers, deadline)

    tables = record.tables(only(every_part, lambda key: key in record.figures or is_wanted(key)))
    path = args.results / f"{name}{'-language' * args.language}.json"
    results.save(path, tables=tables)  # Only now, with every worker gone, does this process open the device.
    if LATE in str(tables):
        print("Some rows ran out of time. Run the same command again, or with more --minutes.")
    sys.exit(FAILED in str(tables))


if __name__ == "__main__":
    main()
