"""Where a guess from a leaf's name and shape is likely to be wrong. Flax's own layers raise no doubt."""

import re
from collections.abc import Mapping

from adablock_optax._src.basics.trees import Path, parameter_of

Shape = tuple[int, ...]

PROJECTIONS = ("query", "key", "value")
_TABLE = re.compile(r"emb|wte|wpe", re.IGNORECASE)
_ELEMENTWISE = re.compile(r"norm|scale|bias|gamma|beta|offset|(^|[_/])ln(_|\d|$)", re.IGNORECASE)
_USUAL_WINDOWS = (1, 2, 3, 5, 7)


def last_names(path: Path) -> tuple[str, str]:
    """The names of the leaf's module and of the leaf."""
    module, leaf = ("", "", *parameter_of(path))[-2:]
    return module, leaf


def _is_convolution(module: str, window: Shape) -> bool:
    """Whether the module's name says so, or the axes beside the two channel axes form a square or a short window."""
    square = len(window) > 1 and len(set(window)) == 1
    return "conv" in module.lower() or square or all(length in _USUAL_WINDOWS for length in window)


def about_axes(path: Path, shape: Shape) -> str | None:
    """Why the axes that are guessed for a leaf of rank 2 or more may be wrong, or None."""
    module, leaf = last_names(path)
    if leaf.isdigit():
        return "has a position and no name"
    if "." in leaf:
        return "has a dotted key, which hides its name"
    if leaf != "kernel":
        if _TABLE.search(leaf) or _TABLE.search(module):
            return "looks like an embedding"
        if _ELEMENTWISE.search(leaf) or _ELEMENTWISE.search(module):
            return "looks like a norm or a bias"
        if "weight" in leaf and leaf != "weight":
            return "may be laid out as [outputs, inputs]"
    return None if len(shape) < 3 or _has_a_known_layout(module, leaf, shape) else f"has {len(shape)} axes"


def _has_a_known_layout(module: str, leaf: str, shape: Shape) -> bool:
    if leaf == "weight":
        return _is_convolution(module, shape[2:])
    if leaf != "kernel":
        return "conv" in module.lower()
    if module in PROJECTIONS:  # Fewer layers than inputs, as in [layers, inputs, heads, features].
        return len(shape) == 3 or shape[0] <= shape[-3]
    # Layers, experts and windows are all shorter than the inputs that follow them.
    return module == "out" or _is_convolution(module, shape[:-2]) or max(shape[:-2]) < shape[-2]


def is_stack_of_matrices(path: Path, shapes: Mapping[Path, Shape]) -> bool:
    """Whether a leaf looks like several layers' matrices, and not like one convolution's or attention's kernel."""
    (module, leaf), shape = last_names(path), shapes[path]
    if len(shape) < 3 or leaf in ("bias", "scale") or "conv" in module.lower() or _TABLE.search(leaf):
        return False
    if module in (*PROJECTIONS, "out"):
        return len(shape) > 3 or (module != "out" and shape[0] < shape[1])
    bias = shapes.get((*parameter_of(path)[:-1], "bias"))
    if bias is not None:  # One layer's bias has only one long axis.
        return sum(length > 1 for length in bias) > 1
    return len(shape) == 3 or not _is_convolution(module, shape[2:] if leaf == "weight" else shape[:-2])
