"""What a smaller state costs in loss, on two of the race's tasks at half their length."""

from collections.abc import Sequence

import adablock_optax as ab
from benchmarks import race
from benchmarks.harness import runner
from benchmarks.harness.contest import Contender, Contest


def with_codes(sizes: Sequence[int], b2: float) -> dict[str, Contender]:
    """AdaBlock at each size. Its rate is tuned with V in floats, and V in codes takes the same one."""
    field = {}
    for size in sizes:
        floats = f"AdaBlock-{size}"
        field[floats] = race.like_adamw(ab.adablockw, start=b2, block_size=size)._replace(tunes=["fine rate"])
        for bits in (16, 8):
            coded = race.like_adamw(ab.adablockw, block_size=size, nu_bits=bits)
            field[f"{floats}, {bits} bits"] = coded._replace(tunes=(), follows=floats)
    return field


def contests(title: str, full: Contest) -> tuple[Contest, Contest]:
    """Every size at b2 = 0.99, and blocks of 16 at b2 = 0.999, where the codes' rounding adds up for longer."""
    adamw, muon = ({name: race.FIELD[name]} for name in ("AdamW", "Muon"))
    shared = {"steps": full.steps, "runs": full.name, "timed": False}
    return (
        Contest(title, full.task, adamw | muon | with_codes((3, 8, 16, 32, 64), 0.99), plot="state", **shared),
        Contest(f"{title}-long", full.task, adamw | with_codes([16], 0.999), **shared),
    )


CONTESTS = (*contests("memory-transformer", race.CONTESTS[0]), *contests("memory-autoencoder", race.CONTESTS[2]))

if __name__ == "__main__":
    runner.main(__doc__, CONTESTS)
