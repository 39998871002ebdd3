"""ADA-FD in online regression and one-pass classification, against other forms of AdaGrad."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_svmlight_files
from tqdm import tqdm

import adablock_optax as ab
from benchmarks.baselines import adagrad
from benchmarks.baselines.fd_son import fd_son
from benchmarks.baselines.radagrad import radagrad
from benchmarks.harness import cli, data, results, tuning
from benchmarks.timing import clock

STARTS = [{"rate": 0.3, "delta": delta} for delta in (0.01, 0.1, 1.0)]
MOST_FOR_FULL = 1000  # Features. Beyond this, full-matrix AdaGrad would take days.
Method = Callable[[Any, Any], optax.GradientTransformation]


class Stream(NamedTuple):
    """Examples in the order they arrive. With a test set, the labels are ±1 and the loss is the hinge."""

    name: str
    features: np.ndarray
    labels: np.ndarray
    test: tuple[np.ndarray, np.ndarray] | None = None


def regression(steps: int, width: int = 64) -> Stream:
    """Gaussian features whose covariance has eigenvalues 1/i², in a random basis. The best loss is 0."""
    rng = np.random.default_rng(0)
    features = (
        rng.normal(size=(steps, width)) / np.arange(1, width + 1) @ np.linalg.qr(rng.normal(size=(width, width)))[0]
    )
    return Stream("regression", features.astype("f"), (features @ rng.normal(size=width)).astype("f"))


def digits(folder: Path | None) -> Stream:
    """MNIST's 4 against its 9, pooled to 14 × 14: a stand-in for Gisette."""

    def pair(split: data.Split) -> tuple[np.ndarray, np.ndarray]:
        rows = np.isin(split["label"], (4, 9))
        images = split["image"][rows].reshape(-1, 14, 2, 14, 2).mean((2, 4))
        return images.reshape(len(images), -1), np.where(split["label"][rows] == 4, 1, -1).astype("f")

    train, _, test = data.mnist(folder)
    return Stream("MNIST 4 against 9, a stand-in", *pair(train), pair(test))


def libsvm(train: Path, test: Path) -> Stream:
    """A binary problem in LIBSVM's format, such as Gisette or Epsilon."""
    try:
        x, y, test_x, test_y = load_svmlight_files([train, test], dtype=np.float32)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise data.DataError(f"Could not read {train} and {test} as LIBSVM files: {error}") from error
    classes = np.unique(y)
    if len(classes) != 2:
        raise data.DataError(f"{train} must have two classes, but has {len(classes)}.")
    if len(test_y) == 0:
        raise data.DataError(f"{test} has no examples.")
    if unknown := np.setdiff1d(test_y, classes).tolist():
        raise data.DataError(f"{test} has the labels {unknown}, but {train} has {classes.tolist()}. Code them alike.")
    signs = [np.where(labels == y.max(), 1, -1).astype("f") for labels in (y, test_y)]
    return Stream(train.name, x.toarray(), signs[0], (test_x.toarray(), signs[1]))


def methods(rule: str, width: int) -> dict[str, Method]:
    """Each method under an update rule, as a function of the rate and delta."""
    mirror, size = rule == "mirror descent", min(20, width)
    ours, follow = (ab.ada_fd, adagrad.mirror_descent) if mirror else (ab.ada_fd_dual_averaging, adagrad.dual_averaging)
    metrics = {"diagonal AdaGrad": adagrad.diagonal, "RADAGRAD": functools.partial(radagrad, size=size)}
    metrics |= {"full AdaGrad": adagrad.full} if width <= MOST_FOR_FULL else {}
    return {
        "ADA-FD": lambda rate, delta: ours(rate, size, delta),
        "ADA-FD, compensated": lambda rate, delta: ours(rate, size, delta, compensate=True),
        **{name: lambda rate, delta, metric=metric: follow(metric(delta), rate) for name, metric in metrics.items()},
        **({"FD-SON": functools.partial(fd_son, size=size)} if mirror else {}),
    }


@jax.jit(static_argnums=(0, 1))
def play(method: Method, hinge: bool, rate: float, delta: float, features: jax.Array, labels: jax.Array) -> Any:
    """One pass. Returns the last weights, and each round's absolute error or mistake."""
    tx = method(rate, delta)

    def learn(weights: jax.Array, state: Any, gradient: jax.Array) -> Any:
        updates, state = tx.update(gradient, state, weights)
        return weights + updates, state

    def round_(carry: Any, example: Any) -> Any:
        (x, y), guess = example, carry[0] @ example[0]
        slope = jnp.where(y * guess < 1, -y, 0) if hinge else jnp.sign(guess - y)
        carry = jax.lax.cond(slope == 0, lambda *args: args[:2], learn, *carry, slope * x)
        return carry, ~(y * guess > 0) if hinge else jnp.abs(guess - y)

    start = jnp.zeros(features.shape[1])
    (weights, _), costs = jax.lax.scan(round_, (start, tx.init(start)), (features, labels))
    return weights, costs


def compare(stream: Stream, rule: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The rows and the panel of one stream under one rule."""
    hinge, rows, lines, calls = stream.test is not None, {}, {}, {}
    cost, arrays = "mistakes" if hinge else "regret", jax.device_put((stream.features, stream.labels))
    for name, method in tqdm(methods(rule, stream.features.shape[1]).items(), f"{stream.name}, {rule}"):

        def run(rate: float, delta: float, method: Method = method) -> Any:
            return jax.block_until_ready(play(method, hinge, rate, delta, *arrays))

        def total(knobs: dict[str, float]) -> float:
            return float(np.nan_to_num(run(**knobs)[1].sum(), nan=np.inf))

        best, _ = tuning.tune(total, STARTS, ("rate", "delta", "fine rate"))
        calls[name] = functools.partial(run, **best)
        weights, costs = calls[name]()
        rows[name] = {"rule": rule, "method": name, **best, cost: costs.sum()}
        if hinge:
            rows[name]["test accuracy"] = 100 * np.mean(stream.test[0] @ weights * stream.test[1] > 0)
        rounds = np.linspace(0, len(costs) - 1, 40, dtype=int)
        lines[name] = [rounds, np.cumsum(costs)[rounds]]
    axes = {"xlabel": "round", "ylabel": cost, "title": f"{stream.name}\n{rule}"}
    timed = [rows[name] | {"seconds": seconds} for name, seconds in clock.race(calls, rounds=3).items()]
    return timed, {"lines": lines, "axes": axes}


def main() -> None:
    """Runs both problems under both update rules."""
    parser = cli.parser(__doc__)
    parser.add_argument("--libsvm", type=Path, nargs=2, metavar=("TRAIN", "TEST"), help="Gisette's or Epsilon's files")
    args, tables, panels = parser.parse_args(), {}, []
    real = libsvm(*args.libsvm) if args.libsvm else digits(args.data)
    for title, stream in (("online regression", regression(2000)), ("online classification", real)):
        for rule in ("mirror descent", "dual averaging"):
            rows, panel = compare(stream, rule)
            for row in rows:
                setting = {"rule": rule, "method": row["method"], "rate": row.pop("rate"), "delta": row.pop("delta")}
                tables.setdefault(title, []).append(row)
                tables.setdefault(f"{title}-settings", []).append(setting)
            panels.append(panel)
    results.save(args.results / "online.json", tables=tables, figures={"online": panels})


if __name__ == "__main__":
    main()
