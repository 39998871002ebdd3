"""A pytest plugin, for `.ci/run`, that leaves out slow tests which have passed on the very same files.

Each marker below has a record, `.ci/<marker>.digest`. Its first line is a hash of the files on which the marker's tests
depend, and each further line names a test that passed on them. So a test that was skipped, or failed, is tried again.
"""

import hashlib
import subprocess
from pathlib import Path

import pytest

EVERY_TEST_NEEDS = ["pyproject.toml", "setup.cfg", "conftest.py", "tests/conftest.py", "tests/helpers.py"]
FILES = {
    "toolchain": [
        *("adablock_optax/_src/solvers/native", "adablock_optax/_src/solvers/dispatch.py"),
        *("adablock_optax/build.py", "adablock_optax/demo.py", "setup.py", "tools", "benchmarks/kernels*"),
        *("tests/native", "tests/reference.py"),
    ],
    "examples": [
        *("adablock_optax", "notebooks", "docs/recipes.md", "benchmarks/*.py", "benchmarks/results/recipe-*"),
        "tests/reference.py",
    ],
}
"""As git's pathspecs. Every test file that uses a marker counts too."""


def digest(root: Path, marker: str) -> str:
    """A hash of the tracked files on which a marker's tests depend, as they are in the working tree."""
    tests = [str(path) for path in root.glob("tests/test_*.py") if f"mark.{marker}" in path.read_text("utf-8")]
    command = ["git", "ls-files", "--", *FILES[marker], *EVERY_TEST_NEEDS, *tests]
    names = subprocess.check_output(command, cwd=root, text=True).splitlines()
    return hashlib.sha256(repr([(name, (root / name).read_bytes()) for name in names]).encode()).hexdigest()


class Record:
    """The tests with one marker that have passed on today's files."""

    def __init__(self, root: Path, marker: str) -> None:
        self.marker, self.path, self.digest = marker, root / ".ci" / f"{marker}.digest", digest(root, marker)
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        self.passed = set(lines[1:] if lines[:1] == [self.digest] else [])

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Leaves them out."""
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self.passed])
        items[:] = [item for item in items if item.nodeid not in self.passed]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Adds a test that passes, unless its teardown then fails."""
        if report.when == "call" and report.passed and self.marker in report.keywords:
            self.passed.add(report.nodeid)
        elif report.failed:
            self.passed.discard(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Writes the record. Under xdist, only the controller has seen every test."""
        if not hasattr(session.config, "workerinput"):
            self.path.write_text("".join(f"{line}\n" for line in [self.digest, *sorted(self.passed)]), "utf-8")


def pytest_configure(config: pytest.Config) -> None:
    """Keeps a record for each marker."""
    for marker in FILES:
        config.pluginmanager.register(Record(config.rootpath, marker))
