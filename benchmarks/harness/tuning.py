"""The tuner. It moves one knob at a time, for as long as the loss falls."""

from collections.abc import Callable, Mapping, Sequence

from benchmarks.harness.training import Knobs

Ladders = Mapping[str, Sequence[float]]

MOMENTUM = 0.0, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995
MEMORY = 0.5, 0.8, 0.95, 0.99, 0.999, 0.9999
SLOW = 0.9, 0.94, 0.97, 0.985, 0.993, 0.997, 0.999
DECAYS = {"b1": MOMENTUM, "beta": MOMENTUM, "b2": MEMORY, "adam_b2": MEMORY, "slow_decay": SLOW}
LADDERS: Ladders = {**DECAYS, "every": (1, 2, 5, 10), "nesterov": (0, 1), "tilt": (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)}
"""The values that these knobs may take."""
FACTORS = {"fine rate": 2**0.5, "eps": 10, "damping": 10, "delta": 10}
"""Any other knob is doubled and halved."""
MOST_MOVES = 12


def neighbour(knobs: Knobs, move: str, direction: int, ladders: Ladders) -> Knobs | None:
    """The knobs with one of them a rung higher (1) or lower (-1). None past the end of its ladder."""
    name = move.removeprefix("fine ")
    if move not in ladders:
        return {**knobs, name: float(f"{knobs[name] * FACTORS.get(move, 2) ** direction:.3g}")}
    beyond = [rung for rung in ladders[move][::direction] if direction * (rung - knobs[name]) > 0]
    return {**knobs, name: beyond[0]} if beyond else None


def descend(loss: Callable[[Knobs], float], start: Knobs, moves: Sequence[str], ladders: Ladders) -> Knobs:
    """Moves each named knob in turn, up or else down, until the next rung is no better."""
    best = start
    for move in moves:
        before = best
        for direction in (1, -1):
            for _ in range(MOST_MOVES):
                tried = neighbour(best, move, direction, ladders)
                if tried is None or not loss(tried) < loss(best):
                    break
                best = tried
            if best != before:
                break
    return best


def tune(
    loss: Callable[[Knobs], float], starts: Sequence[Knobs], moves: Sequence[str], ladders: Ladders = LADDERS
) -> tuple[Knobs, int]:
    """The best knobs, and how many were tried. Every start makes the first move, and the best makes the rest."""
    tried: dict[tuple, float] = {}

    def once(knobs: Knobs) -> float:
        if (key := tuple(sorted(knobs.items()))) not in tried:
            tried[key] = loss(knobs)
        return tried[key]

    if not moves:
        return starts[0], 0
    leader = min((descend(once, start, moves[:1], ladders) for start in starts), key=once)
    return descend(once, leader, moves[1:], ladders), len(tried)
