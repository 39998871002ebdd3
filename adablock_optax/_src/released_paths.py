"""Keeps the module paths of the first release importable.

Its modules lay directly in `adablock_optax`. Programs import from there, and a pickled state names its class by the
module that held it, such as `adablock_optax.stages.moments`.
"""

import importlib
import sys

PACKAGE = "adablock_optax"
FOLDERS = {
    "aliases": ("adablock", "orthogonal", "other_moments", "parts", "randomized"),
    "partitions": ("choosers", "describe", "layouts", "resolve", "rules"),
    "sketch": ("ada_fd", "basis", "directions", "prox"),
    "solvers": (
        "chunks",
        "diagonal",
        "dispatch",
        "eigh",
        "measures",
        "native",
        "native.toolchain",
        "problem",
        "spectral",
    ),
    "stages": ("clip", "mask", "moments", "pending", "precondition"),
}
"""Folders that keep their names inside `_src`, and the modules that they had."""
MODULES = {
    "arithmetic": "basics.arithmetic",
    "checks": "basics.checks",
    "inspection": "inspection",
    "packing": "storage.packing",
    "sharding": "execution.sharding",
    "states": "basics.states",
    "switching": "switching",
    "trees": "basics.trees",
}
"""From a module's released name to its place inside `_src`."""


def register() -> None:
    """Makes each released path a second name for today's module."""
    places = MODULES | {folder: folder for folder in FOLDERS}
    places |= {f"{folder}.{name}": f"{folder}.{name}" for folder, names in FOLDERS.items() for name in names}
    for released, place in places.items():
        module = importlib.import_module(f"{PACKAGE}._src.{place}")
        sys.modules[f"{PACKAGE}.{released}"] = module
        if "." not in released:
            setattr(sys.modules[PACKAGE], released, module)
