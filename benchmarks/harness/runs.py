"""The record of finished runs."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import probe, results
from benchmarks.harness.training import Knobs, Setting, Trainer


def _key(name: str, *values: Any) -> str:
    return json.dumps([name, *values], sort_keys=True)


class Runs:
    """Each finished run is a line of the file at `path`.

    A line counts while the optimizer, at that run's knobs, makes the same updates on the probe as it did then. So a
    change to an algorithm repeats its runs, and a change that only moves code or rounds differently repeats none.
    """

    def __init__(self, path: Path, trainers: Mapping[str, Trainer]) -> None:
        self.path, self.trainers, self._probes = path, trainers, {}
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = map(json.loads, path.read_text("utf-8").splitlines()) if path.exists() else []
        self._records = {_key(x["optimizer"], x["knobs"], x["steps"], x["seed"]): x for x in lines}

    def probe(self, name: str, knobs: Knobs) -> list[float]:
        """What the optimizer makes of the probe today."""
        if (key := _key(name, knobs)) not in self._probes:
            self._probes[key] = results.rounded(self.trainers[name].probe(knobs), 5)
        return self._probes[key]

    def record(self, name: str, setting: Setting, tested: bool = False) -> dict[str, Any]:
        """The record of one run, which is made now unless one counts. Only a `tested` run sees the test data."""
        key, today = _key(name, *setting), self.probe(name, setting.knobs)
        known = self._records.get(key)
        if known and probe.agree(known["probe"], today) and ("test" in known or not tested):
            return known
        outcome = self.trainers[name].outcome(setting, tested)
        self._records[key] = {"optimizer": name, **setting._asdict(), "probe": today, **results.rounded(outcome)}
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(self._records[key], ensure_ascii=False), file=file)
        print(f"{self.path.stem}: {name}, {setting}: {outcome['loss']:.5g}", flush=True)
        return self._records[key]

    def losses(self, name: str, knobs: Knobs, steps: int, seeds: Sequence[int]) -> list[float]:
        """Each seed's final validation loss, which is infinite if the run diverged."""
        found = [self.record(name, Setting(knobs, steps, seed))["loss"] for seed in seeds]
        return [math.inf if loss is None else loss for loss in found]
