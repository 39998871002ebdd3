"""One step of Frequent Directions, and the metric H that it gives.

For a `[64, 10]` kernel and τ = 20, the sketch and H's basis are columns `[64, 10, 20]`, and H's excess is `[20, 20]`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import hypot, ratio
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.sketch import tangents
from adablock_optax._src.sketch.columns import with_last
from adablock_optax._src.sketch.noise import least_eigenvalue


class Metric(NamedTuple):
    """H = `outside` I + Q `excess` Qᵀ, where Q is `basis`. `excess` is a diagonal matrix."""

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
    # 1. Add the gradient, and decompose: SᵀS + g gᵀ = Q diag(values)² Qᵀ.
    sketch = sketch if decay is None else sketch * jnp.sqrt(decay)
    basis, root = tangents.factor(sketch, gradient)
    values = jnp.diag(root)

    # 2. Take the smallest squared value off all of them. That empties the last row, and adds as much to Δ.
    kept = _shrunk(jax.lax.stop_gradient(values))
    escaped = hypot(escaped_root(sketch), values[-1])

    # 3. Find H's eigenvalues: one for each column of Q, and one for all directions outside them.
    if compensate:
        outside = hypot(escaped, delta)
        inside = hypot(kept, outside)
    else:
        outside = jnp.asarray(delta, values.dtype)
        inside = kept + outside
    least = least_eigenvalue(basis, values, jnp.append(inside, outside), gradient, slope)
    inside, outside = jnp.maximum(inside, least), jnp.maximum(outside, least)

    # 4. The new sketch is Q diag(kept), and H's excess is diag(inside - outside). `tangents` adds their derivatives.
    shrinking = tangents.Shrinking.of(root)
    sketch = with_last(tangents.rescale(basis, shrinking.factor(kept)), escaped)
    excess = shrinking.root(inside - outside, roots=inside if compensate else kept)
    return sketch, Metric(basis, excess, outside)


def _shrunk(values: jax.Array) -> jax.Array:
    """√(values² - values[-1]²) of descending values, with no overflow and no cancellation."""
    scaled = ratio(values, values[0])
    return values[0] * jnp.sqrt((scaled - scaled[-1]) * (scaled + scaled[-1]))
