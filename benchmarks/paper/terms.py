"""The terms of the paper's bounds against block size, for an MLP 784-100-10 on MNIST (Figure 4).

With P = (V̂^½ + δI)⁻¹: Term A sums ‖rate P g‖², Term B sums ‖rate (P - P')‖₂ where P' is the last step's, and Term D is
‖P‖₂. The log-determinant is that of V̂ + δ²I. They are measured on the two kernels, at evenly spaced steps.
"""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from tqdm import tqdm

import adablock_optax as ab
from adablock_optax._src.storage import packing
from benchmarks.harness import cli, data, results
from benchmarks.harness.training import Setting, Task, Trainer
from benchmarks.tasks.classifier import Classifier

RATE, DELTA, SIZES = 1e-3, 1e-4, (1, 5, 10, 25, 50)


class MLP(Classifier):
    """One hidden layer of 100 units."""

    @nn.compact
    def logits(self, x: jax.Array, train: bool) -> jax.Array:
        """The class scores."""
        return nn.Dense(self.classes)(nn.relu(nn.Dense(100)(x.reshape(len(x), -1))))


def terms(before: Any, after: Any, size: int) -> np.ndarray:
    """The log-determinant and this step's share of Terms A, B and D, from two consecutive `BlockMomentsState`s."""
    log_det = term_a = term_b = term_d = 0.0
    for layer in after.nu:
        block, inverses = min(size, after.mu[layer]["kernel"].shape[1]), []
        for state in (before, after):
            nu = state.nu[layer]["kernel"]
            matrices = np.asarray(packing.unpack(nu.reshape(-1, block, nu.shape[-1])) * state.nu_scale, np.float64)
            values, vectors = np.linalg.eigh(matrices)
            gains = 1 / (np.sqrt(values := np.maximum(values, 0)) + DELTA)
            inverses.append(vectors * gains[:, None] @ vectors.mT)
        gradient = (np.asarray(after.mu[layer]["kernel"]) - 0.9 * np.asarray(before.mu[layer]["kernel"])) / 0.1
        log_det += np.log(values + DELTA**2).sum()
        term_a += np.square(RATE * inverses[1] @ gradient.reshape(-1, block, 1)).sum()
        term_b = max(term_b, RATE * np.abs(np.linalg.eigvalsh(inverses[1] - inverses[0])).max())
        term_d = max(term_d, gains.max())
    return np.array([log_det, term_a, term_b, term_d])


def measure(task: Task, size: int, samples: int, every: int) -> np.ndarray:
    """The four figures after each stretch of steps. A sample of Term A or B stands for its whole stretch."""
    partition = ab.paper_partition(size) if size > 1 else ab.Diagonal()
    trainer, rows = Trainer(task, lambda _: ab.adablock(RATE, eps=DELTA, partition=partition)), []
    steps = tqdm(trainer.steps(Setting({}, samples * every)), f"b = {size}", samples * every)
    for count, ((_, (moments, *_)), _) in enumerate(steps, 1):
        if count % every == every - 1:
            before = jax.tree.map(np.array, moments)
        elif count % every == 0:
            rows.append(terms(before, moments, size))
    result = np.array(rows)
    result[:, 1:3] = every * result[:, 1:3].cumsum(0)
    return result


def main() -> None:
    """Runs each block size."""
    parser = cli.parser(__doc__)
    parser.add_argument("--preset", choices=("small", "paper"), default="small", help="2 epochs, or 100")
    args = parser.parse_args()
    task = Task(MLP(), *data.mnist(args.data), 128)
    samples, every = (12, 72) if args.preset == "small" else (100, task.epoch)
    curves = {size: measure(task, size, samples, every) for size in SIZES}
    names, steps = ("log-determinant", "Term A", "Term B", "Term D"), every * np.arange(1, samples + 1)
    rows = [{"b": size, **dict(zip(names, curve[-1], strict=True))} for size, curve in curves.items()]
    panels = [
        {"lines": {f"b = {b}": [steps, c[:, n]] for b, c in curves.items()}, "axes": {"title": name, "xlabel": "step"}}
        for n, name in enumerate(names)
    ]
    stem = f"terms-{args.preset}"
    results.save(args.results / f"{stem}.json", tables={stem: rows}, figures={stem: panels})


if __name__ == "__main__":
    main()
