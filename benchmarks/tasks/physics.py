"""Physics-informed networks: a network is fitted to a differential equation, and judged against its known solution."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

from benchmarks.harness.data import Split
from benchmarks.harness.training import Task

Field = Callable[[jax.Array], jax.Array]
"""A function from points `[n, 2]` to values `[n]`."""

POINTS = 512
VISCOSITY = 0.1 / np.pi


class Equation(NamedTuple):
    """A problem on the square from -1 to 1.

    Attributes:
        constrain: From the points and the network's output to a function that meets the boundary conditions exactly.
        residual: From a candidate solution and the points to the equation's left side less its right.
        solution: The exact solution, in float64.
    """

    constrain: Callable[[jax.Array, jax.Array], jax.Array]
    residual: Callable[[Field, jax.Array], jax.Array]
    solution: Callable[[np.ndarray], np.ndarray]


def slope(u: Field, axis: int) -> Field:
    """The derivative along one coordinate."""
    return lambda points: jax.jvp(u, (points,), (jnp.zeros_like(points).at[:, axis].set(1),))[1]


def _poisson_residual(u: Field, points: jax.Array) -> jax.Array:
    """-Δu = f, with f chosen so that u is sin(πx) sin(2πy)."""
    source = 5 * jnp.pi**2 * jnp.sin(jnp.pi * points[:, 0]) * jnp.sin(2 * jnp.pi * points[:, 1])
    return -slope(slope(u, 0), 0)(points) - slope(slope(u, 1), 1)(points) - source


def _helmholtz_residual(u: Field, points: jax.Array) -> jax.Array:
    """Δu + u = f, with f chosen so that u is sin(πx) sin(4πy), as in Wang, Teng and Perdikaris (2021)."""
    source = (1 - 17 * jnp.pi**2) * jnp.sin(jnp.pi * points[:, 0]) * jnp.sin(4 * jnp.pi * points[:, 1])
    return slope(slope(u, 0), 0)(points) + slope(slope(u, 1), 1)(points) + u(points) - source


def _zero_on_the_edges(points: jax.Array, output: jax.Array) -> jax.Array:
    return (1 - points[:, 0] ** 2) * (1 - points[:, 1] ** 2) * output


def _burgers_residual(u: Field, points: jax.Array) -> jax.Array:
    """uₜ + u uₓ = ν uₓₓ. The second coordinate is 2t - 1, for times from 0 to 1."""
    return 2 * slope(u, 1)(points) + u(points) * slope(u, 0)(points) - VISCOSITY * slope(slope(u, 0), 0)(points)


def _burgers_solution(points: np.ndarray) -> np.ndarray:
    """Cole and Hopf's integral for the start -sin(πx), by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(150)
    x, time = points[:, :1], (points[:, 1:] + 1) / 2
    origins = x - np.sqrt(4 * VISCOSITY * time) * nodes
    heat = np.exp(-np.cos(np.pi * origins) / (2 * np.pi * VISCOSITY))
    return -(np.sin(np.pi * origins) * heat) @ weights / (heat @ weights)


EQUATIONS = {
    "poisson": Equation(
        _zero_on_the_edges,
        _poisson_residual,
        lambda p: np.sin(np.pi * p[:, 0]) * np.sin(2 * np.pi * p[:, 1]),
    ),
    "helmholtz": Equation(
        _zero_on_the_edges,
        _helmholtz_residual,
        lambda p: np.sin(np.pi * p[:, 0]) * np.sin(4 * np.pi * p[:, 1]),
    ),
    "burgers": Equation(
        lambda p, output: (1 - p[:, 0] ** 2) * (p[:, 1] + 1) / 2 * output - jnp.sin(jnp.pi * p[:, 0]),
        _burgers_residual,
        _burgers_solution,
    ),
}


class Network(nn.Module):
    """Three tanh layers."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """From points `[n, 2]` to values `[n]`."""
        for _ in range(3):
            x = nn.tanh(nn.Dense(self.width)(x))
        return nn.Dense(1, name="head")(x)[:, 0]


class Solver(nn.Module):
    """A network that is to solve `equation`."""

    equation: Equation
    width: int

    @nn.compact
    def __call__(self, batch: Split, train: bool) -> dict[str, jax.Array]:
        """In training, the mean squared residual. Otherwise, log₁₀ of the relative L2 error."""
        points, network = batch["point"], Network(self.width, parent=None)
        params = self.param("network", lambda key: network.init(key, points)["params"])

        def u(points: jax.Array) -> jax.Array:
            return self.equation.constrain(points, network.apply({"params": params}, points))

        if train:
            return {"loss": jnp.mean(self.equation.residual(u, points) ** 2)}
        return {"loss": jnp.log10(jnp.linalg.norm(u(points) - batch["solution"]) / jnp.linalg.norm(batch["solution"]))}


def task(name: str, batch_size: int = POINTS, points: int = POINTS, width: int = 32) -> Task:
    """Training points are a Sobol sequence. By default every step sees them all, as L-BFGS needs."""
    equation = EQUATIONS[name]

    def split(count: int, seed: int) -> Split:
        where = 2 * qmc.Sobol(2, rng=seed).random(count) - 1
        return {"point": where.astype(np.float32), "solution": equation.solution(where).astype(np.float32)}

    return Task(Solver(equation, width), split(points, 0), split(4096, 1), split(4096, 2), batch_size, chunk=4096)
