"""Runs the programs of docs/recipes.md, and PPO, with Adam and with this library's optimizers."""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from benchmarks.harness import runner
from benchmarks.harness.contest import Contender, Contest
from benchmarks.recipes.programs import Program, ProgramTrainer, on_the_page, with_optimizer
from benchmarks.tasks import physics

CALLS = {
    "Adam": "optax.adam({})",
    "AdaBlock": "ab.adablock({})",
    "AdaBlock, traced axes": "ab.adablock({}, axes=axes)",
    "AdaBlock, each leaf whole": "ab.adablock({}, partition=ab.Full())",
    "AdaBlock, one block": "optax.flatten(ab.adablock({}, partition=ab.Full()))",
}
_, DEFAULT, TRACED, EACH_LEAF_WHOLE, ONE_BLOCK = CALLS
DECAYS = {"b1": 0.9, "b2": 0.999}, {"b1": 0.8, "b2": 0.8}, {"b1": 0.98, "b2": 0.99}
"""The defaults, a short memory and a long momentum. From the defaults alone, tuning can stop far short of the best."""
LADDERS = {
    "rate": [float(f"{digit}e{power}") for power in range(-5, 2) for digit in (1, 2, 5)],
    "b1": [0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99],
    "b2": [0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999],
}


def rotated_adam(call: str) -> dict[str, Contender]:
    """Only its rate is tuned."""
    return {"Rotated Adam": Contender(call, {"rate": 0.02, "b1": 0.9, "b2": 0.95}, ["rate"])}


PLAIN = rotated_adam("ab.rotated_adam({})")
COMPLEX = rotated_adam("optax.contrib.split_real_and_imaginary(ab.rotated_adam({}, axes=axes))")
FOR_PHYSICS = {
    "Rotated AdaBlock-32, untuned": Contender(
        "ab.rotated_adablock({}, block_size=32, every=2)", {"rate": 0.02, "b1": 0.95, "b2": 0.95}
    )
}
"""The setting that won on two of the physics networks of `benchmarks.niches`."""


def recipe(
    name: str,
    program: Program,
    ours: list[str],
    rate: float,
    tuning_seeds: int = 2,
    rotated: Mapping[str, Contender] | None = None,
    **more: Any,
) -> Contest:
    """Adam against `ours`, the last of which also runs with only its rate tuned, and against any `rotated` ones."""
    start = {"rate": rate, **DECAYS[0]}
    field = {own: Contender(CALLS[own], start, ("rate", "b2", "b1", "rate") * 2) for own in ("Adam", *ours)}
    field |= {f"{own}, default decays": Contender(CALLS[own], start, ["rate"]) for own in ours[-1:]}
    field |= rotated or {}
    without_settings = with_optimizer(program.text, "None", dict.fromkeys(start, 0), seed=0)
    return Contest(
        f"recipe-{name}",
        lambda folder: program,
        field,
        steps=0,  # The program sets its own length.
        seeds=(1, 2, 3, 4, 5),
        tuning_seeds=range(10, 10 + tuning_seeds),
        starts=DECAYS,
        ladders=LADDERS,
        timed=False,
        runs=f"recipe-{name}-{hashlib.sha256(without_settings.encode()).hexdigest()[:8]}",
        trainer=lambda program, contender: ProgramTrainer(program, contender.optimizer),
        **more,
    )


def _error_in_denoising(done: SimpleNamespace) -> float:
    clean = np.tile(done.images[1500:], (10, 1))
    return float(done.loss(done.model, np.random.default_rng(99).normal(clean, 0.1), clean))


def _error_on_new_waves(done: SimpleNamespace) -> float:
    return float(done.loss(done.params, *done.draw(np.random.default_rng(99), 1024))) ** 0.5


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


NNX = Program(on_the_page("flax.nnx"), _error_in_denoising)
FOURIER = Program(on_the_page("A Fourier neural operator"), _error_on_new_waves)
JINNS = Program(on_the_page("jinns"), _error_from_burgers_solution)
CURVE = Program(on_the_page("A curve fit"), _distance_from_least_squares)
NUMPYRO = Program(on_the_page("NumPyro"), _negative_elbo(10_000))
GP = Program(on_the_page("A Gaussian process"), _negative_elbo(1))
FLOW = Program(on_the_page("flowjax"), _excess_nats)
KERAS = Program(on_the_page("Keras"), _held_out_error)
PRUNING = Program(on_the_page("Pruning and freezing"), _error_on_new_points)
PPO = Program(Path(__file__).with_name("ppo.py").read_text("utf-8"), lambda done: -float(done.returns.mean()))
CONTESTS = (
    recipe("nnx", NNX, [], 0.02, tuning_seeds=1, rotated=PLAIN, measure="held-out squared error"),
    recipe("fourier", FOURIER, [], 0.02, tuning_seeds=1, rotated=COMPLEX, measure="relative L2 error"),
    recipe("jinns", JINNS, [DEFAULT], 0.02, tuning_seeds=3, rotated=FOR_PHYSICS, measure="relative L2 error"),
    recipe("curve", CURVE, [ONE_BLOCK], 0.1, measure="RMS distance from the best curve"),
    recipe("numpyro", NUMPYRO, [EACH_LEAF_WHOLE, ONE_BLOCK], 0.1, tuning_seeds=4, measure="negative ELBO"),
    recipe("gp", GP, [ONE_BLOCK], 0.2, measure="negative log posterior"),
    recipe("flowjax", FLOW, [DEFAULT, TRACED], 0.02, tuning_seeds=1, measure="KL divergence, nats"),
    recipe("keras", KERAS, [TRACED], 0.02, measure="held-out squared error"),
    recipe("pruning", PRUNING, [DEFAULT], 0.02, measure="squared error"),
    recipe("ppo", PPO, [DEFAULT], 0.01, tuning_seeds=1, measure="mean return during training", stored_as="negative"),
)

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The axes of some leaves are guessed")  # One contender is the guess.
    runner.main(__doc__, CONTESTS)
