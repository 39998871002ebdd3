"""One step of Frequent Directions, and the metric H that it gives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax.arithmetic import hypot, ratio
from adablock_optax.checks import Scalar
from adablock_optax.sketch.basis import combine, factor, rescale, with_last
from adablock_optax.sketch.noise import least_eigenvalue


class Metric(NamedTuple):
    """H = `outside` I + Q `excess` Qᵀ, where Q is `basis`. `excess` is diagonal, though its derivative is not."""

    basis: jax.Array
    excess: jax.Array
    outside: jax.Array


def escaped_root(sketch: jax.Array) -> jax.Array:
    """√Δ. The last row of S is always zero, so its slot holds this instead, in every coordinate."""
    return sketch[..., -1].max()


def absorb(
    sketch: jax.Array, gradient: jax.Array, slope: jax.Array, delta: Scalar, decay: Scalar | None, compensate: bool
) -> tuple[jax.Array, Metric]:
    """The sketch after this gradient, and the metric in which to step along `slope`."""
    sketch = sketch if decay is None else sketch * jnp.sqrt(decay)
    basis, root = factor(sketch, gradient)
    escaped = hypot(escaped_root(sketch), root[-1, -1])

    values = jax.lax.stop_gradient(jnp.diag(root))
    unit, identity = values[0], jnp.eye(len(values), dtype=values.dtype)
    values, scaled = ratio(values, unit), ratio(root, unit)
    kept = jnp.sqrt((values - values[-1]) * (values + values[-1]))
    # `change` is zero. It carries the derivative of the shrunken R Rᵀ, in units of the largest singular value.
    square = combine(scaled, scaled.T) - scaled[-1, -1] ** 2 * identity
    change = square - jax.lax.stop_gradient(square)
    rows = unit * (jnp.diag(kept) + change * ratio(kept, kept**2 + kept[:, None] ** 2))

    outside = hypot(escaped, delta) if compensate else jnp.asarray(delta, values.dtype)
    inside = hypot(unit * kept, outside) if compensate else unit * kept + outside
    least = least_eigenvalue(basis, jnp.diag(root), jnp.append(inside, outside), gradient, slope)
    inside, outside = jnp.maximum(inside, least), jnp.maximum(outside, least)
    roots = jax.lax.stop_gradient(inside if compensate else unit * kept)
    excess = jnp.diag(inside - outside) + unit * change * ratio(unit, roots + roots[:, None])
    return with_last(rescale(basis, rows), escaped), Metric(basis, excess, outside)
