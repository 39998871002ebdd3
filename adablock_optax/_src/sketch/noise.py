"""How large a gradient can be, and how small an eigenvalue of H, before rounding noise sets the step.

Rounding leaves a little of each gradient in directions where it has nothing, and a tiny eigenvalue would turn that
into a long step. So eigenvalues are raised to a thousandth (in float32) of the largest singular value. But after a
spike, or beside one large coordinate, the gradient truly lies along far smaller eigenvalues. The limit then drops far
enough to spare those.
"""

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.sketch.columns import combine, inner
from adablock_optax._src.solvers.problem import floor


def tamed(gradient: jax.Array, sketch: jax.Array, delta: jax.Array) -> jax.Array:
    """The gradient, scaled down if it would overflow or leave the whole sketch under its own rounding errors.

    That takes some 2e10 times the sketch's largest entry in float32. Such a spike's step has length 1 at any scale,
    and later steps along it are nothing either way.
    """
    info = jnp.finfo(gradient.dtype)
    ceiling, headroom = float(info.max) ** 0.5, float(info.eps) ** -1.5
    largest, usual = jax.lax.stop_gradient((jnp.abs(gradient).max(), jnp.abs(sketch[..., 0]).max()))
    limit = headroom * jnp.minimum(jnp.where(usual > 0, jnp.maximum(usual, delta), ceiling), ceiling / headroom)
    return jnp.where(largest > limit, gradient / jnp.maximum(largest / limit, 1), gradient)


def least_eigenvalue(
    basis: jax.Array, singular_values: jax.Array, eigenvalues: jax.Array, gradient: jax.Array, slope: jax.Array
) -> jax.Array:
    """What H's eigenvalues are raised to.

    Args:
        basis: Q, shaped `leaf.shape + (τ,)`.
        singular_values: The sketch's τ, descending.
        eigenvalues: H's τ + 1: one for each column of Q, and the least, for all other directions.
        gradient: This step's.
        slope: The vector that H⁻¹ will be applied to.
    """
    noise = floor(gradient.dtype) ** 0.5
    cautious = noise * singular_values[0]

    basis, spectrum, gradient, slope = jax.lax.stop_gradient((basis, singular_values, gradient, slope))
    length = _length(gradient)
    direction = ratio(gradient, length)
    along = inner(basis, direction)

    def least_that_is_reached() -> jax.Array:
        real, shares = _parts(basis, spectrum, direction, along, noise)
        return jnp.where(real, eigenvalues * noise / jnp.maximum(shares, noise), cautious).min()

    # As a rule no eigenvalue is that small, or a good part of the gradient lies along the least. Both save the search.
    in_doubt = (eigenvalues[-1] < cautious) & (jnp.square(along[:-1]).sum() > 0.99)
    reached = jax.lax.cond(in_doubt, least_that_is_reached, lambda: eigenvalues[-1] * noise)
    last_bits = floor(slope.dtype) * _length(slope)
    # A part of the gradient that is too short to enter the sketch would otherwise be divided by `delta` alone.
    left_out = jnp.minimum(length, jnp.finfo(length.dtype).eps ** 2 * spectrum[0])
    return jnp.minimum(cautious, jnp.maximum(reached, jnp.maximum(last_bits, left_out)))


def _length(vector: jax.Array) -> jax.Array:
    largest = jnp.abs(vector).max()
    return largest * jnp.sqrt(jnp.square(ratio(vector, largest)).sum())


def _parts(
    basis: jax.Array, singular_values: jax.Array, direction: jax.Array, along: jax.Array, noise: float
) -> tuple[jax.Array, jax.Array]:
    """For each of H's eigenvalues: whether the gradient's part along it is real, and that part's share of its length.

    Rounding is relative to each coordinate's size, now and as a rule. A part is real if it stands out in any of them.
    """
    rest = direction - combine(basis, along)
    usual_sizes = jnp.sqrt(combine(jnp.square(basis), jnp.square(ratio(singular_values, singular_values[0]))))
    rounding = noise * (jnp.abs(direction) + usual_sizes)
    real_in_basis = (jnp.abs(basis * along) > rounding[..., None]).any(range(direction.ndim))
    return jnp.append(real_in_basis, (jnp.abs(rest) > rounding).any()), jnp.append(jnp.abs(along), _length(rest))
