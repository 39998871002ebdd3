"""1 / √x ≈ Σ weight / (x + node), for x from the knee to 1. `csrc/algorithm/quadrature.h` explains the rule."""

import functools
import math
from typing import NamedTuple

import numpy as np

from adablock_optax._src.solvers import problem

KNEE_IN_FLOORS = 30
TERMS = {np.dtype(np.float32): 12, np.dtype(np.float64): 42}


class Rule(NamedTuple):
    """The nodes, in ascending order, and their weights. Under the knee, the sum levels off near 1 / √floor."""

    nodes: np.ndarray
    weights: np.ndarray
    knee: float


@functools.cache
def rule(dtype: np.dtype) -> Rule:
    """The midpoint rule for (2 / π) ∫ dt / (x + t²), after a change of variable by Jacobi's elliptic functions."""
    knee, terms = KNEE_IN_FLOORS * problem.floor(dtype), TERMS[dtype]
    spacing = _quarter_period(knee) / terms
    t = _change_of_variable((np.arange(terms) + 0.5) * spacing, knee)
    slope = np.sqrt((1 + t * t) * (knee + t * t))
    return Rule((t * t).astype(dtype), (2 / np.pi * spacing * slope).astype(dtype), knee)


def _quarter_period(complement: float) -> float:
    """The complete elliptic integral K of parameter 1 - complement, by the arithmetic-geometric mean."""
    mean, geometric = 1.0, math.sqrt(complement)
    for _ in range(12):
        mean, geometric = (mean + geometric) / 2, math.sqrt(mean * geometric)
    return math.pi / (2 * mean)


def _change_of_variable(u: np.ndarray, knee: float) -> np.ndarray:
    """√knee sn(u) / cn(u), of parameter 1 - knee. As a ratio of theta products, it is accurate for any small knee."""
    other_period = _quarter_period(1 - knee)
    nome, v = math.exp(-math.pi * _quarter_period(knee) / other_period), math.pi * u / (2 * other_period)

    def factor(power: int) -> np.ndarray:
        return (1 - nome**power * np.exp(2 * v)) * (1 - nome**power * np.exp(-2 * v))

    return 2 * (knee * nome) ** 0.25 * np.sinh(v) * math.prod(factor(2 * n) / factor(2 * n - 1) for n in (1, 2, 3))
