"""The jobs: for each, a program, the optimizers to try in it, and how to judge what it leaves behind."""

import ast
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from benchmarks.tasks import physics

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"

ADAM = "optax.adam({})"
DEFAULT = "ab.adablock({})"
TRACED = "ab.adablock({}, partition=ab.fan_in(axes=axes))"
EACH_LEAF_WHOLE = "ab.adablock({}, partition=ab.Full())"
ONE_BLOCK = f"optax.flatten({EACH_LEAF_WHOLE})"


class Setting(NamedTuple):
    """What is tuned."""

    rate: float
    b1: float
    b2: float


class Job(NamedTuple):
    """One program to run with several optimizers.

    Attributes:
        source: The heading of the recipe on the page, or the file of a script.
        calls: The optimizers beside Adam, with `{}` for the rate and the decays. The recipe shows the last.
        measure: What `score` gives, in words.
        score: From the finished program's variables to a number. Less is better, unless `sign` is -1.
        rate: Where tuning starts.
        tuning_seeds: How many seeds judge each setting.
    """

    source: str | Path
    calls: tuple[str, ...]
    measure: str
    score: Callable[[SimpleNamespace], float]
    rate: float
    tuning_seeds: int = 2
    sign: int = 1


def program_of(source: str | Path) -> str:
    """A script's text, or the page's imports followed by the code under one of its headings."""
    if isinstance(source, Path):
        return source.read_text("utf-8")
    introduction, *sections = re.split(r"^## ", PAGE.read_text("utf-8"), flags=re.M)
    (section,) = (text for text in sections if text.startswith(f"{source}\n"))
    return "".join(re.findall(r"```python\n(.*?)```", introduction + section, flags=re.S))


def with_optimizer(program: str, call: str, setting: Setting, seed: int) -> str:
    """The program with its schedule, its optimizer and its seed replaced, and without its comments."""
    arguments = f"schedule, b1={setting.b1}, b2={setting.b2}"
    replacements = {
        r"^schedule = .*": f"schedule = optax.warmup_cosine_decay_schedule(0, {setting.rate}, steps // 20, steps)",
        r"^tx = .*": f"tx = {call.format(arguments)}",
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


def _error_from_burgers_solution(done: SimpleNamespace) -> float:
    points = np.random.default_rng(0).uniform(-1, 1, (4096, 2))  # The solution takes x, and 2t - 1.
    exact = physics.EQUATIONS["burgers"].solution(points)
    times_and_places = jnp.stack([(points[:, 1] + 1) / 2, points[:, 0]], axis=1)
    found = jax.vmap(lambda point: done.u(point, done.params)[0])(times_and_places)
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


def _distance_from_least_squares(done: SimpleNamespace) -> float:
    def curve(t: np.ndarray, fast: float, fast_rate: float, slow: float, slow_rate: float, offset: float) -> np.ndarray:
        return fast * np.exp(-fast_rate * t) + slow * np.exp(-slow_rate * t) + offset

    t = np.float64(done.t)
    best, _ = optimize.curve_fit(curve, t, np.float64(done.y), p0=(2, 3, 1, 0.7, 0.5), xtol=1e-14, ftol=1e-14)
    return float(np.sqrt(np.mean((curve(t, **jax.tree.map(float, done.params)) - curve(t, *best)) ** 2)))


def _negative_elbo(particles: int) -> Callable[[SimpleNamespace], float]:
    def score(done: SimpleNamespace) -> float:
        with done.numpyro.validation_enabled(False):  # A run that has diverged scores NaN, and does not raise.
            return float(done.Trace_ELBO(particles).loss(jax.random.key(99), done.params, done.model, done.guide))

    return score


def _excess_nats(done: SimpleNamespace) -> float:
    """The flow's divergence from the data, each of whose eight coordinates adds noise with a deviation of 0.5."""
    entropy = 4 * np.log(2 * np.pi * np.e) + 8 * np.log(0.5)
    return float(-done.flow.log_prob(done.draw(jax.random.key(99), 100_000)).mean() - entropy)


def _held_out_error(done: SimpleNamespace) -> float:
    images = done.images[1500:]
    return float(jnp.mean((done.model(images) - images) ** 2))


def _error_on_new_points(done: SimpleNamespace) -> float:
    return float(jax.vmap(done.loss, (None, 0))(done.params, jax.random.split(jax.random.key(99), 64)).mean())


JOBS: Mapping[str, Job] = {
    "jinns": Job("jinns", (DEFAULT,), "relative L2 error", _error_from_burgers_solution, 0.02, tuning_seeds=3),
    "curve": Job("A curve fit", (ONE_BLOCK,), "RMS distance from the best curve", _distance_from_least_squares, 0.1),
    "numpyro": Job("NumPyro", (EACH_LEAF_WHOLE, ONE_BLOCK), "negative ELBO", _negative_elbo(10_000), 0.1, 4),
    "gp": Job("A Gaussian process", (ONE_BLOCK,), "negative log posterior", _negative_elbo(1), 0.2),
    "flowjax": Job("flowjax", (DEFAULT, TRACED), "KL divergence, nats", _excess_nats, 0.02, tuning_seeds=1),
    "keras": Job("Keras", (TRACED,), "held-out squared error", _held_out_error, 0.02),
    "pruning": Job("Pruning and freezing", (DEFAULT,), "squared error", _error_on_new_points, 0.02),
    "ppo": Job(
        Path(__file__).with_name("ppo.py"),
        (DEFAULT,),
        "mean return during training",
        lambda done: float(done.returns.mean()),
        0.01,
        tuning_seeds=1,
        sign=-1,
    ),
}
