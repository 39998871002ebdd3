"""`python docs/build_api.py` writes api.md from the package's docstrings."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import adablock_optax as ab

SECTIONS = {
    "Optimizers": ("aliases", "sketch"),
    "Stages": ("stages",),
    "Partitions": ("partitions",),
    "Axes": ("axes",),
    "Tools": ("inspection", "switching", "solvers"),
}
CALLED = {"Axes": ("to_json", "from_json")}


def signature(name: str, thing: Any) -> str:
    """How to call it, without annotations."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
    return textwrap.fill(f"ab.{name}{inspect.Signature(parameters)}", 110, subsequent_indent="    ")


def markdown(docstring: str) -> str:
    """A Google-style docstring as Markdown."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```python\n{body}\n```\n"
        if title in ("Args", "Attributes"):
            return re.sub(r"^(\w+):", r"- `\1`:", body, flags=re.M) + "\n"
        return f"{title}: {body}\n"

    return re.sub(
        r"^(Args|Attributes|Returns|Example|References?):\n((?:    .*\n?)+)", section, docstring, flags=re.M
    ).strip()


def methods(name: str, thing: Any) -> list[str]:
    """The methods that a subclass of ours must write, and those that users call on a value."""
    parts = []
    for method in [*sorted(getattr(thing, "__abstractmethods__", ())), *CALLED.get(name, ())]:
        function = getattr(thing, method)
        parts += [f"```python\n{signature(f'{name}.{method}', function)}\n```", markdown(inspect.getdoc(function))]
    return parts


def page() -> str:
    """The whole reference."""
    parts = ["# API reference", "Built from the docstrings by `python docs/build_api.py`. The examples run as tests."]
    things = {name: getattr(ab, name) for name in sorted(ab.__all__, key=lambda name: (name[0].isupper(), name))}
    for title, packages in SECTIONS.items():
        parts.append(f"## {title}")
        for name, thing in things.items():
            if thing.__module__.split(".")[1] in packages:
                call = [] if inspect.isabstract(thing) else [f"```python\n{signature(name, thing)}\n```"]
                parts += [f"### {name}", *call, markdown(inspect.cleandoc(thing.__doc__)), *methods(name, thing)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
