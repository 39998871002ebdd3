"""Times the update of the rotated optimizers on one square matrix, beside SOAP's at the same interval."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.baselines.soap import soap
from benchmarks.harness import cli, results
from benchmarks.timing import clock

STRETCH = 10
"""The updates that are timed together. Each interval divides it, so the refreshes get their true share."""


def compare(width: int, every: int) -> dict[str, Any]:
    """One row of the table."""
    params = {"kernel": jnp.zeros((width, width))}

    def stretch(tx: optax.GradientTransformation) -> Callable[[], Any]:
        update = clock.updater(tx, params, clock.warm_state(tx, params, 2 * STRETCH))
        return lambda: [update() for _ in range(STRETCH)]

    optimizers = {
        "SOAP": functools.partial(soap, b1=0.9, b2=0.99),
        "rotated_adam": ab.rotated_adam,
        "rotated_adablock": ab.rotated_adablock,
    }
    times = clock.race({name: stretch(alias(1e-3, every=every)) for name, alias in optimizers.items()})
    beside = clock.ratios(times, "rotated_adam ÷ SOAP", "rotated_adablock ÷ SOAP")
    return {"width": width, "every": every, "SOAP, ms": 1e3 * times["SOAP"] / STRETCH} | beside


if __name__ == "__main__":
    folder = cli.parser(__doc__, reads_data=False).parse_args().results
    rows = [compare(*case) for case in tqdm([(width, every) for width in (64, 256, 1024) for every in (2, 10)])]
    results.save(folder / "rotation_speed.json", tables={"rotation speed": rows})
