"""Times ADA-FD's whole update, with τ = 20, beside the form that takes an SVD of the sketch."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.harness import cli, results
from benchmarks.timing import clock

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
    state = clock.warm_state(ours, params, SIZE + 2)
    gradients = list(jax.random.normal(jax.random.key(0), (2 * SIZE, width)))

    def updater(tx: optax.GradientTransformation, state: Any) -> Callable[[], Any]:
        """Takes the gradients in turn. There are more of them than the sketch can hold."""
        step, turns = clock.stepper(lambda carry, g: tx.update(g, carry[1]), (params + 0, state)), cycle(gradients)
        return lambda: step(next(turns))

    calls = {
        "SVD of τ × d": updater(svd_form(0.1), state.sketch.T),
        "SVD of d × τ": updater(svd_form(0.1, transposed=True), state.sketch.copy()),
    }
    repeated = clock.updater(ours, params, jax.tree.map(jnp.copy, state))
    times = clock.race({**calls, "ours": updater(ours, state), "repeated": repeated}, seconds=0.4)
    cost = {"d": width, "ms": 1e3 * times["ours"], "ns a weight": 1e9 * times["ours"] / width}
    beside = clock.ratios(times, *(f"ours ÷ {name}" for name in calls))
    return cost | beside | {"ms, one gradient repeated": 1e3 * times["repeated"]}


if __name__ == "__main__":
    folder = cli.parser(__doc__, reads_data=False).parse_args().results
    rows = [compare(width) for width in tqdm((2000, 5000, 100_000, 1_000_000))]
    results.save(folder / "sketch_speed.json", tables={"sketch speed": rows})
