"""Times ADA-FD's whole update, with τ = 20, beside the form that takes an SVD of the sketch."""

import argparse
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.harness import report, timing

SIZE = 20


def svd_form(rate: float, delta: float = 1.0, transposed: bool = False) -> optax.GradientTransformation:
    """ADA-FD as its paper states it, by an SVD of the τ × d sketch, or of that stored as d × τ."""

    def update(g: jax.Array, sketch: jax.Array, params: Any = None) -> tuple[jax.Array, jax.Array]:
        filled = sketch.at[:, -1].set(g) if transposed else sketch.at[-1].set(g)
        left, values, right = jnp.linalg.svd(filled, full_matrices=False)
        basis, kept = left if transposed else right.T, jnp.sqrt(jnp.maximum(values**2 - values[-1] ** 2, 0))
        step = -rate * (g - basis @ (kept / (delta + kept) * (g @ basis))) / delta
        return step, basis * kept if transposed else kept[:, None] * right

    return optax.GradientTransformation(lambda x: jnp.zeros((x.size, SIZE) if transposed else (SIZE, x.size)), update)


def compare(width: int) -> dict[str, Any]:
    """One row of the table."""
    params, ours = jnp.zeros(width), ab.ada_fd(0.1, SIZE)
    state = timing.warm_state(ours, params, SIZE + 2)
    gradients = list(jax.random.normal(jax.random.key(0), (2 * SIZE, width)))

    def updater(tx: optax.GradientTransformation, state: Any) -> Callable[[], Any]:
        """Takes the gradients in turn. There are more of them than the sketch can hold."""
        step, turns = timing.stepper(lambda carry, g: tx.update(g, carry[1]), (params + 0, state)), cycle(gradients)
        return lambda: step(next(turns))

    calls = {
        "SVD of τ × d": updater(svd_form(0.1), state.sketch.T),
        "SVD of d × τ": updater(svd_form(0.1, transposed=True), state.sketch.copy()),
    }
    repeated = timing.updater(ours, params, jax.tree.map(jnp.copy, state))
    times = timing.race({**calls, "ours": updater(ours, state), "repeated": repeated}, seconds=0.4)
    return {
        "d": f"{width:,}",
        "ms": f"{1e3 * times['ours']:.2f}",
        "ns a weight": f"{1e9 * times['ours'] / width:.0f}",
        **{f"{name} ÷ ours": f"{times[name] / times['ours']:.1f}×" for name in calls},
        "ms, one gradient repeated": f"{1e3 * times['repeated']:.2f}",
    }


def main() -> None:
    """Runs each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=(2000, 5000, 100_000, 1_000_000))
    parser.add_argument("--output", type=Path, default=report.RESULTS / "sketch_speed.json")
    args = parser.parse_args()
    report.save(args.output, {"sketch speed": [compare(width) for width in tqdm(args.sizes)]})


if __name__ == "__main__":
    main()
