"""V in 8 or 16 bits. `csrc/algorithm/encoding.h` is the same code for the native solvers.

V = D^½ F Fᵀ D^½, where D is V's diagonal and F is lower triangular, with rows of length 1. D is kept in floats, and
each entry below F's diagonal as an integer q. With L = 128 for 8 bits, or 32,768 for 16:

    q / (L - |q|) = the entry / the largest magnitude to its right in the row, the diagonal included

So the row (0.64, -0.48, 0.6) has the codes (66, -57). Any codes at all give a positive definite V. Small correlations
are held in steps of 1 / L, and so is the small diagonal of a coordinate that nearly equals an earlier one.

A block's codes lie row after row in its coordinates' slots, and the slots that are left over hold 0. Functions here
take a batch of equal blocks: variances `[..., size]`, and codes `[..., size, slots]`.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adablock_optax._src.basics import checks
from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.storage import newcomers

UNCODED = 32
CODE_TYPES: dict[int, np.dtype] = {8: np.dtype(np.int8), 16: np.dtype(np.int16)}

_TINY = 1e-30
"""In a row of length 1, a magnitude or a square under this counts as 0."""
_MULTIPLIER = 0x93D765DD
"""Takes a row's random bits from one entry to the next. It is from Steele and Vigna's tables (2022)."""


class Coded(NamedTuple):
    """V, as its diagonal and the codes of F."""

    variance: jax.Array
    codes: jax.Array


class Sample(NamedTuple):
    """V, the gradient that is to be added to it, and each coordinate's random bits for the rounding."""

    vector: jax.Array
    moment: Coded
    seeds: jax.Array


class Rates(NamedTuple):
    """V becomes `decay * V + weight * g gᵀ`.

    Attributes:
        carry: 1, or 0 to drop V's old correlations, which were made with other blocks.
        dither: For a sum, a number between -½ and ½ that moves the point at which each entry rounds up.
        measuring: The weight of g² in a new leaf's variances, as in `newcomers.py`. It is negative until the last step.
    """

    decay: checks.Scalar
    weight: checks.Scalar
    carry: checks.Scalar = 1.0
    dither: checks.Scalar | None = None
    measuring: checks.Scalar = 0.0


def checked_bits(nu_bits: int | None) -> int:
    """The bits that the argument asks for.

    Its default is None and not 32, since `optax.inject_hyperparams` would put a number into the state.
    """
    if nu_bits is None:
        return UNCODED
    if checks.static_int("nu_bits", nu_bits) not in (*CODE_TYPES, UNCODED):
        raise ValueError(f"`nu_bits` must be 8, 16 or 32, got {nu_bits}.")
    return int(nu_bits)


def slots(size: int) -> int:
    """The codes that each coordinate keeps. A diagonal leaf has an unused one, as Orbax saves no empty array."""
    return max(1, size // 2)


def shrinkage(codes: jax.Array) -> float:
    """The share by which correlations are lowered whenever V is read, except to add to it: about b / L².

    Rounding turns a singular V's range by about 1 / L in each coordinate, and so leaves a little of m outside it.
    This gives every direction enough variance that the step along it stays short.
    """
    return 2 * codes.shape[-1] / _levels(codes.dtype) ** 2


def seeds(count: jax.Array, like: jax.Array) -> jax.Array:
    """Random bits for each coordinate of a whole leaf, from nothing but the step and its row-major position."""
    position = jnp.zeros_like(like, jnp.uint32)
    for axis, length in enumerate(like.shape):
        later = like.shape[axis + 1 :]
        along = jnp.arange(length, dtype=jnp.uint32).reshape(length, *[1] * len(later))
        position += along * np.uint32(math.prod(later) % 2**32)
    return _scrambled(position + _scrambled(count.astype(jnp.uint32)))


def decode(moment: Coded) -> jax.Array:
    """The matrices `[..., size, size]` that a solver uses."""
    variance, codes = moment
    kept = 1 - shrinkage(codes)
    rows = _factor(codes, variance.dtype) * jnp.sqrt(kept * jnp.abs(variance))[..., None]
    product = jnp.einsum("...ik,...jk->...ij", rows, rows, precision=jax.lax.Precision.HIGHEST)
    return jnp.where(jnp.eye(variance.shape[-1], dtype=bool), variance[..., None], product)


def encode(matrix: jax.Array, like: jax.ShapeDtypeStruct) -> Coded:
    """The nearest codes to symmetric matrices. `like` has the dtype of the codes, and their slots as its last axis."""
    variance = jnp.diagonal(matrix, 0, -2, -1)
    root = jnp.sqrt(jnp.abs(variance))
    correlations = ratio(ratio(matrix, root[..., :, None]), root[..., None, :])
    return Coded(variance, _codes(_cholesky(correlations), 0.0, like))


@jax.jit
def accumulate(sample: Sample, rates: Rates) -> Coded:
    """Adds a gradient to V, and rounds F up or down at random, so that changes far under one code still add up."""
    gradient, (old_variance, codes), row_seeds = sample
    vector, kept = (jnp.where(old_variance < 0, 0, x) for x in (gradient, rates.decay * old_variance))
    variance = kept + rates.weight * vector * vector
    root = jnp.sqrt(variance)
    old_rows = _factor(jnp.where(rates.carry == 0, 0, codes), variance.dtype) * ratio(jnp.sqrt(kept), root)[..., None]
    factor = _with_column(old_rows, ratio(jnp.sqrt(rates.weight) * vector, root))
    variance = newcomers.measured(old_variance, variance, gradient * gradient, rates.measuring)
    return Coded(variance, _codes(factor, _noise(row_seeds, variance.dtype), codes))


def _levels(dtype: np.dtype) -> int:
    return np.iinfo(dtype).max + 1


def _scrambled(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def _noise(row_seeds: jax.Array, dtype: np.dtype) -> jax.Array:
    """Uniform on [-½, ½]. The entry n places left of the diagonal takes its row's seed × multiplierⁿ."""
    index = jnp.arange(row_seeds.shape[-1])
    powers = np.array([pow(_MULTIPLIER, n, 2**32) for n in range(len(index))], np.uint32)
    bits = row_seeds[..., None] * jnp.take(powers, jnp.abs(index[:, None] - index), mode="clip")
    return jax.lax.bitcast_convert_type(bits, jnp.int32).astype(dtype) * 2.0**-32


def _factor(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    """F, `[..., size, size]`."""
    size = codes.shape[-2]
    row, column = jnp.arange(size)[:, None], jnp.arange(size)
    in_order = codes.reshape(*codes.shape[:-2], -1).astype(dtype)
    code = jnp.where(column < row, jnp.take(in_order, row * (row - 1) // 2 + column, axis=-1, mode="clip"), 0)

    # From the left, `largest` is the largest magnitude from each entry on, if the row's largest is 1.
    rest = _levels(codes.dtype) - jnp.abs(code)
    larger = jnp.maximum(jnp.abs(code), rest)
    largest_after = jnp.cumprod(rest / larger, axis=-1)
    largest = jnp.concatenate([jnp.ones_like(code[..., :1]), largest_after[..., :-1]], axis=-1)
    rows = largest * jnp.where(column == row, 1, code / larger)
    return rows / jnp.sqrt(jnp.square(rows).sum(-1, keepdims=True))


def _codes(factor: jax.Array, noise: jax.Array | float, like: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    """The codes of a lower triangular factor, whose rows may have any length. A NaN gives 0."""
    size, levels = factor.shape[-1], _levels(like.dtype)
    magnitude = jnp.abs(factor)
    shifted = jnp.concatenate([magnitude[..., 1:], jnp.zeros_like(magnitude[..., :1])], axis=-1)
    total = magnitude + jax.lax.cummax(shifted, factor.ndim - 1, reverse=True)
    share = jnp.where(total > _TINY, ratio(factor, total), 0)
    code = jnp.clip(jnp.round(levels * share + noise), 1 - levels, levels - 1).astype(like.dtype)

    row, column = np.tril_indices(size, -1)
    in_order = jnp.take(code.reshape(*code.shape[:-2], -1), row * size + column, axis=-1, mode="clip")
    padding = [(0, 0)] * (in_order.ndim - 1) + [(0, size * like.shape[-1] - len(row))]
    return jnp.pad(in_order, padding).reshape(*code.shape[:-1], like.shape[-1])


def _with_column(factor: jax.Array, extra: jax.Array) -> jax.Array:
    """The lower triangular factor of F Fᵀ + z zᵀ. A rotation of z with F's column k clears z's entry k."""
    index = jnp.arange(factor.shape[-1])

    def rotate(extra: jax.Array, turn: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        k, column = turn
        pivot, tip = (jax.lax.dynamic_index_in_dim(x, k, axis=-1) for x in (column, extra))
        square = pivot * pivot + tip * tip
        turns = square > _TINY
        length = jnp.sqrt(jnp.where(turns, square, 1))
        cosine, sine = jnp.where(turns, pivot / length, 1), jnp.where(turns, tip / length, 0)
        return jnp.where(index > k, cosine * extra - sine * column, 0), cosine * column + sine * extra

    _, columns = jax.lax.scan(rotate, extra, (index, jnp.moveaxis(factor, -1, 0)))
    return jnp.moveaxis(columns, 0, -1)


def _cholesky(correlations: jax.Array) -> jax.Array:
    """A lower triangular factor, also where rounding has left the matrix singular or indefinite."""
    size = correlations.shape[-1]
    index, ridge = jnp.arange(size), size * float(jnp.finfo(correlations.dtype).eps)

    def eliminate(rest: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        room = jnp.sqrt(jnp.maximum(jnp.diagonal(rest, 0, -2, -1), ridge))
        column = jax.lax.dynamic_index_in_dim(rest, k, axis=-1, keepdims=False)
        pivot = jax.lax.dynamic_index_in_dim(room, k, axis=-1)
        column = jnp.where(index > k, jnp.clip(column / pivot, -room, room), jnp.where(index == k, pivot, 0))
        return rest - column[..., :, None] * column[..., None, :], column

    _, columns = jax.lax.scan(eliminate, correlations + ridge * jnp.eye(size, dtype=correlations.dtype), index)
    return jnp.moveaxis(columns, 0, -1)
