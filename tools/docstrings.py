"""Gives the manual's site the aliases' docstrings as `help` shows them. Their source leaves out shared arguments."""

from typing import Any

import griffe

import adablock_optax


class CompletedDocstrings(griffe.Extension):
    """The first entry of docs/api.md loads it, and the whole package is read with that entry."""

    def on_function_instance(self, *, func: griffe.Function, **kwargs: Any) -> None:
        """Replaces the text of each function that `documented` completes."""
        if any(decorator.callable_path.endswith(".documented") for decorator in func.decorators):
            func.docstring.value = getattr(adablock_optax, func.name).__doc__
