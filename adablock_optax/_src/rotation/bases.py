"""Makes each side's basis follow the eigenvectors of its Gram matrix, by matrix products alone.

The Gram matrix T is kept in the rotated coordinates, where it is nearly diagonal. What is left off its diagonal says
how to turn the basis. For gradients `[3, 64, 10]` whose outputs are one tile, both are `[3, 1, 10, 10]`. Every sum and
every decision is over one matrix, so no layer of a stack affects another.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import ratio, root
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.rotation.products import Products, row_times
from adablock_optax._src.rotation.sides import INPUTS, OTHER

DAMPING = 0.3
"""Shortens the turn between two directions of nearly equal variance, which need not be told apart."""
LONGEST_TURN = 0.75
"""In radians, at one refresh and in any plane."""
POWER_STEPS = 3
FLOOR = 1e-12
"""Is added to every variance, in units of their mean. What lies under it is rounding error."""
TILT_FLOOR = 1e-3
"""In units of the mean variance. Outputs that vary less than this are not told apart by the tilt."""


class Basis(NamedTuple):
    """One side of a stack of matrices. Both arrays are `[count, tiles, n, n]`.

    Attributes:
        vectors: Orthonormal columns.
        gram: The average of XᵀX or X Xᵀ over the rotated gradients X. Its trace over all of a matrix's tiles is 1, or
            else 0 before the first gradient.
    """

    vectors: jax.Array
    gram: jax.Array


Bases = dict[int, Basis]
"""By the axis of each rotated side."""


def vectors_of(bases: Mapping[int, Basis]) -> dict[int, jax.Array]:
    """What `Products.turn` takes."""
    return {axis: basis.vectors for axis, basis in bases.items()}


def variances(gram: jax.Array) -> jax.Array:
    """The diagonals, `[count, tiles, n]`. Rounding can take a tiny one below 0."""
    return jnp.abs(jnp.diagonal(gram, axis1=-2, axis2=-1))


def observed(bases: Bases, rotated: jax.Array, rate: jax.Array, products: Products) -> Bases:
    """Adds a rotated gradient to each Gram matrix with the weight `rate`. Its own size does not count.

    For the outputs' Gram matrix, each row is first divided by the root of that input's variance, and the other way
    round. Otherwise the few strongest inputs would choose the outputs' basis alone. A matrix of zeros changes nothing.
    """
    squares, found = jnp.square(rotated), {}
    rate = jnp.where(squares.sum((1, 2)) > 0, rate, 0)[:, None]
    for axis, basis in bases.items():
        others = _shares(squares.sum(axis))
        if OTHER[axis] in bases:  # A side that is not rotated has no memory of its variances.
            others = (1 - rate) * variances(bases[OTHER[axis]].gram).reshape(others.shape) + rate * others
        weights = jnp.expand_dims(jax.lax.rsqrt(others + FLOOR / others.shape[1]), axis)
        new = products.grams(rotated * weights, axis, basis.gram.shape[1])
        gain = ratio(rate, variances(new).sum((1, 2))[:, None])
        found[axis] = basis._replace(gram=(1 - rate)[..., None, None] * basis.gram + gain[..., None, None] * new)
    return found


def _shares(values: jax.Array) -> jax.Array:
    return ratio(values, values.sum(-1, keepdims=True))


def turning(basis: Basis, products: Products) -> jax.Array:
    """W - I, where W is the next turn of the basis R: one damped step of Jacobi's method on all pairs at once.

    W = I + a S + b S² - (RᵀR - I)/2. With a = sin θ / θ and b = (1 - cos θ) / θ², the first terms are exactly the
    rotation exp(S) in the plane of S's longest angle θ, and change lengths by under 1% in the others. The last term
    takes back what earlier turns, rounding or an edit have cost R in orthonormality.
    """
    angles = _angles(basis.gram)
    square = products.times(angles, angles)
    longest = _longest_angle(square)
    cut = LONGEST_TURN / jnp.maximum(longest, LONGEST_TURN)
    a, b = jnp.sinc(cut * longest / jnp.pi), jnp.sinc(cut * longest / (2 * jnp.pi)) ** 2 / 2
    stretch = products.transposed_times(basis.vectors, basis.vectors) - jnp.eye(angles.shape[-1], dtype=angles.dtype)
    return a * cut * angles + b * cut**2 * square - stretch / 2


def turned(basis: Basis, change: jax.Array, products: Products) -> Basis:
    """R W and Wᵀ T W. Only the `change` W - I is multiplied, so a product's rounding errors are as small as that is."""
    gram = basis.gram + products.times(basis.gram, change)
    gram += products.transposed_times(change, gram)
    return Basis(basis.vectors + products.times(basis.vectors, change), gram)


def _angles(gram: jax.Array) -> jax.Array:
    """Sᵢⱼ = Tᵢⱼ (dⱼ - dᵢ) / ((dⱼ - dᵢ)² + DAMPING dᵢ dⱼ), where d is T's diagonal.

    All is taken in units of dᵢ + dⱼ, so that nothing underflows, in the derivative either.
    """
    diagonal = variances(gram) + FLOOR / (gram.shape[1] * gram.shape[2])
    first, second = diagonal[..., :, None], diagonal[..., None, :]
    unit = 1 / (first + second)
    gap = (second - first) * unit
    coupling = jnp.clip((gram + gram.mT) * unit, -2, 2) / 2  # Only an edit or rounding takes it beyond 1/2.
    return coupling * gap / (gap**2 + DAMPING / 4 * (1 - gap**2))


def _longest_angle(square: jax.Array) -> jax.Array:
    """The largest angle in S, as `[count, tiles, 1, 1]`, by the power method on S² from its largest row."""
    diagonal = variances(square)
    vector = jax.nn.one_hot(diagonal.argmax(-1), diagonal.shape[-1], dtype=square.dtype)
    for _ in range(1 + POWER_STEPS):
        image = row_times(vector, square)
        length = root(jnp.square(image).sum(-1, keepdims=True))
        vector = image / jnp.maximum(length, FLOOR)
    return root(length)[..., None]


def tilted(directions: jax.Array, spectrum: jax.Array, outputs: int, power: Scalar) -> jax.Array:
    """Moves a step toward the outputs whose gradients vary least, and keeps its length.

    Column j of each matrix is multiplied by (dⱼ / mean d + TILT_FLOOR) ** -power, where d is the `spectrum`. The mean
    is over so many `outputs`, which leaves out any zeros that fill the last tile.
    """
    shares = _shares(spectrum.reshape(len(spectrum), -1))
    weights = (shares * outputs + TILT_FLOOR) ** -jnp.asarray(power, shares.dtype)
    squares = jnp.square(directions).sum(INPUTS)
    gain = root(ratio(squares.sum(1), (squares * weights**2).sum(1)))
    return directions * (gain[:, None] * weights)[:, None, :]


def misfit(gram: jax.Array) -> jax.Array:
    """For each matrix, the share of its Gram matrix's squared entries that lies off the diagonal."""
    squares = jnp.square(gram)
    off_diagonal = jnp.where(jnp.eye(gram.shape[-1], dtype=bool), 0, squares)
    return ratio(off_diagonal.sum((1, 2, 3)), squares.sum((1, 2, 3)))
