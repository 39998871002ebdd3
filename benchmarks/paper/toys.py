"""The paper's toy problems: paths on two-dimensional losses, and a tiny ReLU network (Figures 1, 3 and 9)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.harness import cli, results

Loss = Callable[[jax.Array], jax.Array]
RATES = np.geomspace(1e-3, 10, 13, dtype=np.float32)
TEACHER, UNRAVEL = ravel_pytree(
    [jnp.array([[1.0, -0.5], [0.5, 1.0]]), jnp.array([[1.5, -1.0], [1.0, 1.5]]), jnp.array([1.5, -1.0])]
)

# The paper's text does not give its losses. Each of these has its minimum at 0, in a valley that is not along an axis.
SURFACES: dict[str, tuple[Loss, tuple[float, float]]] = {
    "|x + y| + |x - y| / 10": (lambda p: jnp.abs(p[0] + p[1]) + jnp.abs(p[0] - p[1]) / 10, (2.5, 0.0)),
    "(x + y)² + (x - y)² / 100": (lambda p: (p[0] + p[1]) ** 2 + (p[0] - p[1]) ** 2 / 100, (2.5, 0.0)),
    "Rosenbrock": (lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2, (-1.5, 2.0)),
}


def network_loss(weights: jax.Array, inputs: jax.Array) -> jax.Array:
    """The divergence of a 2-2-2-1 ReLU network's sigmoid output from the teacher's."""

    def logits(weights: jax.Array) -> jax.Array:
        first, second, last = UNRAVEL(weights)
        return jax.nn.relu(jax.nn.relu(inputs @ first) @ second) @ last

    cross_entropy, target = optax.sigmoid_binary_cross_entropy, jax.nn.sigmoid(logits(TEACHER))
    return (cross_entropy(logits(weights), target) - cross_entropy(logits(TEACHER), target)).mean()


def descend(tx: optax.GradientTransformation, loss: Callable[..., jax.Array], start: Any, batches: Any) -> jax.Array:
    """The path, from the start on."""

    def step(carry: Any, batch: Any) -> Any:
        updates, state = tx.update(jax.grad(loss)(carry[0], batch), carry[1])
        return (carry[0] + updates, state), carry[0]

    return jax.lax.scan(step, (start, tx.init(start)), batches)[1]


def paths(title: str, loss: Loss, start: tuple[float, float], steps: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """A row and a panel for Adam and AdaBlock, each at the rate with the least mean log loss along its path."""
    row, lines = {"loss": title}, {}
    for name, rule in (("Adam", ab.Diagonal()), ("AdaBlock", ab.Full())):

        def path(rate: jax.Array, rule: ab.Rule = rule) -> jax.Array:
            return descend(ab.adablock(rate, partition=rule), lambda p, _: loss(p), jnp.array(start), jnp.arange(steps))

        found = np.asarray(jax.lax.map(path, RATES))
        losses = np.asarray(jax.vmap(jax.vmap(loss))(found))
        best = np.nanargmin(np.log(losses + 1e-6).mean(1))
        lines[name], reached = found[best, :150].T, np.flatnonzero(losses[best] < 1e-3 * losses[0, 0])
        row |= {f"{name}, rate": RATES[best], f"{name}, steps": reached[0] if len(reached) else None}
    points = np.concatenate([np.array(line) for line in lines.values()], axis=1)
    x, y = (np.linspace(axis.min() - 0.3, axis.max() + 0.3, 30) for axis in points)
    heights = np.log(jax.vmap(loss)(np.stack(np.meshgrid(x, y), -1).reshape(-1, 2)).reshape(30, 30) + 1e-3)
    return row, {"lines": lines, "contour": results.rounded([x, y, heights], 3), "axes": {"title": title}}


def adagrads(batch_size: int, steps: int, trials: int = 20) -> tuple[dict[str, Any], dict[str, Any]]:
    """A row and a panel for diagonal and full AdaGrad on ten points: medians of the trials, at the best rate."""
    rng, row, lines = np.random.default_rng(0), {"batch size": batch_size}, {}
    inputs, starts = rng.normal(size=(trials, 10, 2)), TEACHER + 0.5 * rng.normal(size=(trials, TEACHER.size))
    rows = rng.permuted(np.tile(np.arange(10), (steps, 1)), axis=1)[:, :batch_size]
    for name, rule in (("diagonal", ab.Diagonal()), ("full", ab.Full())):

        def curve(rate: jax.Array, inputs: jax.Array, start: jax.Array, rule: ab.Rule = rule) -> jax.Array:
            path = descend(ab.block_adagrad(rate, 1e-4, partition=rule), network_loss, start, inputs[rows])
            return jax.vmap(network_loss, (0, None))(path, inputs)

        curves = jax.lax.map(lambda rate, curve=curve: jax.vmap(curve, (None, 0, 0))(rate, inputs, starts), RATES)
        curves = np.maximum(np.median(curves, axis=1), 1e-8)
        best = np.log(curves).mean(1).argmin()
        row |= {f"{name}, rate": RATES[best], f"{name}, last loss": curves[best, -1]}
        lines[f"{name} AdaGrad"] = [np.arange(steps)[::5], curves[best, ::5]]
    axes = {"title": f"batches of {batch_size}", "xlabel": "step", "ylabel": "loss", "yscale": "log"}
    return row, {"lines": lines, "axes": axes}


def main() -> None:
    """Runs both sets of toys."""
    folder, steps = cli.parser(__doc__, reads_data=False).parse_args().results, 300
    inputs = np.random.default_rng(0).normal(size=(10, 2))

    def with_free_weights(*indices: int) -> Loss:
        return lambda p: network_loss(TEACHER.at[jnp.array(indices)].set(p), inputs)

    surfaces = SURFACES | {
        "network, two weights of one layer": (with_free_weights(4, 6), (3.0, 2.5)),
        "network, weights of two layers": (with_free_weights(0, 9), (2.5, 0.5)),
    }
    found = {
        "paths": [paths(title, *surface, steps) for title, surface in tqdm(surfaces.items())],
        "toy network": [adagrads(size, steps) for size in tqdm((1, 5, 10))],
    }
    tables, figures = ({name: [pair[side] for pair in pairs] for name, pairs in found.items()} for side in range(2))
    results.save(folder / "toys.json", tables=tables, figures=figures)


if __name__ == "__main__":
    main()
