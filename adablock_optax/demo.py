"""`python -m adablock_optax.demo`: solves Poisson's equation with a small network, by Adam and by two of ours."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adablock_optax as ab

try:
    import flax.linen as nn
    from matplotlib.figure import Figure
    from tabulate import tabulate
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise SystemExit(f'The demo needs {error.name}. In a clone, run: pip install ".[demo]"') from None

BLOCK_SIZE = 32
OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "Adam": functools.partial(optax.adam, b1=0.95, b2=0.99),
    "AdaBlock": functools.partial(ab.adablock, b1=0.95, b2=0.99, block_size=BLOCK_SIZE, nesterov=True),
    "Rotated Adam": ab.rotated_adam,
}
RATES = (0.01, 0.02, 0.04, 0.08, 0.16)
BATCH, HELD_OUT, STRETCH = 256, 2048, 25

Carry = tuple[optax.Params, optax.OptState]


class Solution(nn.Module):
    """A function on the square from -1 to 1 that is zero on its edge."""

    @nn.compact
    def __call__(self, points: jax.Array) -> jax.Array:
        """From points `[n, 2]` to values `[n]`."""
        x = points
        for _ in range(3):
            x = nn.tanh(nn.Dense(32)(x))
        return nn.Dense(1)(x)[:, 0] * jnp.prod(1 - points**2, axis=1)


def predict(params: optax.Params, points: jax.Array) -> jax.Array:
    """The network's values at the points."""
    return jnp.asarray(Solution().apply(params, points))


def exact(points: jax.Array) -> jax.Array:
    """The solution of -Δu = 5π² sin(πx) sin(2πy)."""
    return jnp.sin(jnp.pi * points[:, 0]) * jnp.sin(2 * jnp.pi * points[:, 1])


def random_points(key: jax.Array, count: int) -> jax.Array:
    """Points `[count, 2]` in the square. Each step draws its own, since a strong optimizer overfits a fixed grid."""
    return jax.random.uniform(key, (count, 2), minval=-1)


def residual(params: optax.Params, points: jax.Array) -> jax.Array:
    """The mean square of the equation's left side less its right. This is what training lowers."""

    def slope(u: Callable[[jax.Array], jax.Array], axis: int) -> Callable[[jax.Array], jax.Array]:
        return lambda points: jax.jvp(u, (points,), (jnp.zeros_like(points).at[:, axis].set(1),))[1]

    u = functools.partial(predict, params)
    laplacian = slope(slope(u, 0), 0)(points) + slope(slope(u, 1), 1)(points)
    return jnp.mean((-laplacian - 5 * jnp.pi**2 * exact(points)) ** 2)


class Run(NamedTuple):
    """One training run. After each stretch of steps, it records the loss on held-out points and the seconds so far."""

    rate: float
    losses: list[float]
    seconds: list[float]
    error: float


class Trainer:
    """Trains with one optimizer, at any peak rate and length, from one compilation."""

    def __init__(self, optimizer: Callable[..., optax.GradientTransformation], progress: tqdm) -> None:
        self.optimizer, self.progress = optimizer, progress
        self.held_out = random_points(jax.random.key(0), HELD_OUT)
        params = jax.jit(Solution().init)(jax.random.key(1), self.held_out)
        self.start = params, jax.jit(optimizer(optax.constant_schedule(0.0)).init)(params)
        self.stretch = jax.jit(self._stretch)
        jax.block_until_ready(self.stretch(self.start, 0, RATES[0], STRETCH))  # Compiles, off the clock.

    def _stretch(self, carry: Carry, first: int, rate: float, steps: int) -> tuple[Carry, jax.Array]:
        def schedule(count: jax.Array) -> jax.Array:
            done = (count + 1) / (steps + 1)  # It rises for 5% of the run, and then falls along a cosine.
            return rate * jnp.minimum(done / 0.05, 1) * (1 + jnp.cos(jnp.pi * done)) / 2

        def step(index: int, carry: Carry) -> Carry:
            params, state = carry
            points = random_points(jax.random.fold_in(jax.random.key(2), first + index), BATCH)
            updates, state = self.optimizer(schedule).update(jax.grad(residual)(params, points), state)
            return optax.apply_updates(params, updates), state

        carry = jax.lax.fori_loop(0, STRETCH, step, carry)
        return carry, residual(carry[0], self.held_out)

    def run(self, rate: float, steps: int) -> Run:
        """One whole run. Its error is the network's distance from the exact solution, relative to that."""
        carry, losses, seconds, began = self.start, [], [], time.perf_counter()
        for first in range(0, steps, STRETCH):
            carry, loss = self.stretch(carry, first, rate, steps)
            losses.append(float(np.nan_to_num(loss, nan=np.inf)))
            seconds.append(time.perf_counter() - began)
            self.progress.update(STRETCH)
        truth = exact(self.held_out)
        error = jnp.linalg.norm(predict(carry[0], self.held_out) - truth) / jnp.linalg.norm(truth)
        return Run(rate, losses, seconds, float(error))


def time_to(run: Run, target: float) -> tuple[str, str]:
    """The steps and the seconds after which the run's loss first met the target."""
    for index, loss in enumerate(run.losses):
        if loss <= target:
            return str(STRETCH * (index + 1)), f"{run.seconds[index]:.2f}"
    return "never", "never"


def plot(best: dict[str, Run], target: float, path: Path) -> None:
    """Saves each optimizer's held-out loss against the step."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in best.items():
        axes.plot(STRETCH * np.arange(1, len(run.losses) + 1), run.losses, label=f"{name}, rate {run.rate:g}")
    axes.axhline(target, color="0.5", linestyle=":", label="Adam's best")
    axes.set(
        xlabel="step", ylabel="held-out loss", yscale="log", title="A physics-informed network on Poisson's equation"
    )
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    """Solves Poisson's equation with a small network, by Adam and by two of ours, each at its best of five rates."""
    parser = argparse.ArgumentParser(prog="python -m adablock_optax.demo", description=main.__doc__)
    parser.add_argument("--steps", type=int, default=1000, help=f"of each run, in multiples of {STRETCH}")
    parser.add_argument("--plot", type=Path, default=Path("adablock_demo.png"), help="where to save the curves")
    args = parser.parse_args()
    if args.steps <= 0 or args.steps % STRETCH:
        parser.error(f"--steps must be a positive multiple of {STRETCH}, got {args.steps}")
    if not args.plot.parent.is_dir() or args.plot.suffix[1:] not in Figure().canvas.get_supported_filetypes():
        parser.error(f"--plot must be an image file, such as a .png, in a folder that exists, got {args.plot}")

    print(f"Solver: {ab.solver_in_use(block_size=BLOCK_SIZE)}, on {jax.devices()[0].device_kind}")
    best = {}
    with tqdm(total=len(OPTIMIZERS) * len(RATES) * args.steps, unit="step") as progress:
        for name, optimizer in OPTIMIZERS.items():
            trainer = Trainer(optimizer, progress)
            best[name] = min((trainer.run(rate, args.steps) for rate in RATES), key=lambda run: min(run.losses))
    target = min(best["Adam"].losses)
    rows = [
        (name, f"{run.rate:g}", f"{min(run.losses):.2e}", f"{run.error:.1e}", *time_to(run, target))
        for name, run in best.items()
    ]
    headings = ("optimizer", "best rate", "best loss", "error", "steps to Adam's best", "seconds to it")
    print(tabulate(rows, headings, disable_numparse=True))
    plot(best, target, args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
