"""Gives the manual's site the aliases as `help` shows them. Their source leaves out the shared arguments."""

import inspect
from typing import Any

import griffe

import adablock_optax


class CompletedDocstrings(griffe.Extension):
    """The first entry of docs/api.md loads it, and the whole package is read with that entry."""

    def on_function(self, *, func: griffe.Function, **kwargs: Any) -> None:
        """Replaces the text of each function that `alias` completes, and spells out its `**shared`."""
        if not any(decorator.callable_path.endswith(".alias") for decorator in func.decorators):
            return
        completed = getattr(adablock_optax, func.name)
        options = func.package["_src.aliases.arguments.AdamOptions"].all_members

        def parameter(name: str, default: object) -> griffe.Parameter:
            if name in func.parameters:
                return func.parameters[name]
            kind = griffe.ParameterKind.keyword_only
            return griffe.Parameter(name, annotation=options[name].annotation, kind=kind, default=repr(default))

        every = inspect.signature(completed).parameters.values()
        func.parameters = griffe.Parameters(*(parameter(own.name, own.default) for own in every))
        func.docstring.value = completed.__doc__
