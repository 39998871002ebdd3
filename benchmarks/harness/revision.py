"""Imports the library as it was at an earlier commit, beside today's, so that one run can time both."""

import atexit
import importlib
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]
RENAMED = {"adablock_optax": "adablock_earlier", "adablock_solve": "adablock_earlier_solve"}
"""The package and its FFI target, which would clash with today's."""


def library_at(commit: str) -> ModuleType:
    """The package at this commit, with its CPU solver built."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    archive = subprocess.run(
        ["git", "archive", f"{commit}:adablock_optax"], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "adablock_earlier", filter="data")
    for path in filter(Path.is_file, folder.rglob("*")):
        text = path.read_text("utf-8")
        for old, new in RENAMED.items():
            text = text.replace(old, new)
        path.write_text(text, "utf-8")
    subprocess.run([sys.executable, "-m", "adablock_earlier.build", "--platform", "cpu"], cwd=folder, check=True)
    sys.path.append(str(folder))
    return importlib.import_module("adablock_earlier")
