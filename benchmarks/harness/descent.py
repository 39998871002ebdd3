"""Tunes several hyperparameters, one at a time, until none is at the edge of what was tried."""

from collections.abc import Callable, Sequence

from benchmarks.harness.ladder import final_losses
from benchmarks.harness.study import TUNING_SEEDS, Study
from benchmarks.harness.training import Setting

LADDERS = {
    "b1": (0.0, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995),
    "b2": (0.5, 0.8, 0.95, 0.99, 0.999, 0.9999),
    "slow_decay": (0.9, 0.94, 0.97, 0.985, 0.993, 0.997, 0.999),
}
"""The values that a moving average's decay may take. The other knobs are doubled and halved."""
RATE_FACTORS = {"rate": 2.0, "fine rate": 2**0.5}
MOST_MOVES = 12


def neighbour(setting: Setting, name: str, direction: int) -> Setting | None:
    """The setting with one hyperparameter a rung higher (1) or lower (-1). None past the end of its ladder."""
    if name in RATE_FACTORS:
        return setting._replace(rate=float(f"{setting.rate * RATE_FACTORS[name] ** direction:.3g}"))
    value = getattr(setting.knob, name)
    if name not in LADDERS:
        return setting._replace(knob=setting.knob._replace(**{name: value * 2.0**direction}))
    rung = LADDERS[name].index(value) + direction
    if not 0 <= rung < len(LADDERS[name]):
        return None
    return setting._replace(knob=setting.knob._replace(**{name: LADDERS[name][rung]}))


def descend(loss: Callable[[Setting], float], start: Setting, names: Sequence[str]) -> Setting:
    """Moves each named hyperparameter in turn, up or else down, for as long as the loss falls."""
    best = start
    for name in names:
        before = best
        for direction in (1, -1):
            for _ in range(MOST_MOVES):
                tried = neighbour(best, name, direction)
                if tried is None or not loss(tried) < loss(best):
                    break
                best = tried
            if best != before:
                break
    return best


def tune(
    study: Study, optimizer: str, start: Setting, names: Sequence[str], seeds: Sequence[int] = TUNING_SEEDS[:1]
) -> tuple[Setting, int]:
    """The setting with the best mean loss over `seeds`, and the number of runs that it took. A name may come twice."""
    tried = set()

    def loss(setting: Setting) -> float:
        tried.add(setting)
        return sum(final_losses(study, optimizer, setting, setting.steps, seeds)) / len(seeds)

    return descend(loss, start, names), len(tried) * len(seeds)
