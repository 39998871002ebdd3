"""How warnings reach the user, and how errors show the value that they refuse."""

import inspect
import sysconfig
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path

import jax

from adablock_optax._src.basics import trees

_OUR_CODE = Path(__file__).parents[1]
_LONGEST_VALUE = 80


def _is_a_library(file: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed or file.is_relative_to(sysconfig.get_path("stdlib")) or file.name.startswith("<frozen")


def warn(message: str) -> None:
    """Warns at the user's own line, however many calls within Optax, JAX or a framework lie between it and us.

    If the user's program is itself installed, the warning points at the nearest line outside this package.
    """
    files, frame = [], inspect.currentframe()
    while frame is not None:
        files.append(Path(frame.f_code.co_filename))
        frame = frame.f_back
    outside = [depth for depth, file in enumerate(files) if not file.is_relative_to(_OUR_CODE)]
    users = [depth for depth in outside if not _is_a_library(files[depth])]
    warnings.warn(message, stacklevel=1 + min(users or outside, default=0))


def warn_once() -> Callable[..., None]:
    """A function that gives each warning once, for code that runs again whenever it is traced.

    It takes the message, or None for no warning. Messages that are given the same `kind` count as one.
    """
    given: set[Hashable] = set()

    def warn_if_new(message: str | None, kind: Hashable = None) -> None:
        if message and (kind or message) not in given:
            warn(message)
            given.add(kind or message)

    return warn_if_new


def shown(value: object) -> str:
    """A wrong argument, for an error. An array, or anything that holds one or is long, is named by its type."""
    if trees.shape_of(value):
        return f"an array of shape {trees.shape_of(value)}"
    if any(map(trees.shape_of, jax.tree.leaves(value))) or len(repr(value)) > _LONGEST_VALUE:
        return f"a value of type {type(value).__name__}"
    return repr(value)
