"""Runs a recipe's program as it stands on the page, but for its schedule, its optimizer and its seed."""

import ast
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import adablock_optax as ab
from benchmarks.harness import probe
from benchmarks.harness.training import Knobs, Setting

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def on_the_page(heading: str) -> str:
    """The page's imports, followed by the code under one of its headings."""
    introduction, *sections = re.split(r"^## ", PAGE.read_text("utf-8"), flags=re.M)
    (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
    return "".join(re.findall(r"```python\n(.*?)```", introduction + section, flags=re.S))


def with_optimizer(program: str, call: str, knobs: Knobs, seed: int) -> str:
    """The program with three of its lines replaced, and without its comments. `call` has `{}` for the knobs."""
    replacements = {
        r"^schedule = .*": f"schedule = optax.warmup_cosine_decay_schedule(0, {knobs['rate']}, steps // 20, steps)",
        r"^tx = .*": "tx = " + call.format(f"schedule, b1={knobs['b1']}, b2={knobs['b2']}"),
        r"^seed, steps = \d+": f"seed, steps = {seed}",
    }
    for pattern, line in replacements.items():
        program, count = re.subn(pattern, line, program, flags=re.M)
        if count != 1:
            raise ValueError(f"A recipe must have one line that matches {pattern!r}, but this one has {count}.")
    return ast.unparse(ast.parse(program))


def run(program: str) -> SimpleNamespace:
    """The variables that the program ends with."""
    variables = {"__name__": "__main__"}
    exec(program, variables)
    return SimpleNamespace(**variables)


class Program(NamedTuple):
    """A recipe's task. `loss` judges the variables that the `text` ends with."""

    text: str
    loss: Callable[[SimpleNamespace], float]


class ProgramTrainer:
    """Stands in for a `Trainer`, where the program has a loop of its own."""

    def __init__(self, program: Program, call: str) -> None:
        self.program, self.call = program, call
        self.probe = jax.jit(self._probe)

    def _probe(self, knobs: Knobs) -> jax.Array:
        """The program's own model is out of reach, so this takes one small layer, and no traced axes."""
        tx = eval(self.call.format("rate, b1, b2"), {"ab": ab, "optax": optax, "axes": None, **knobs})
        return probe.summary(tx, {"kernel": jnp.zeros((20, 2)), "bias": jnp.zeros(2)})

    def state_bytes(self, knobs: Knobs) -> None:
        """It is not known."""

    def outcome(self, setting: Setting, tested: bool) -> dict[str, Any]:
        """The loss of one whole run of the program."""
        return {
            "loss": self.program.loss(run(with_optimizer(self.program.text, self.call, setting.knobs, setting.seed)))
        }
