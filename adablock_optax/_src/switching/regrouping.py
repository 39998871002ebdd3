"""Moves one leaf's V, and AMSGrad's peaks, from one layout and `nu_bits` to another."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.execution import explicit_axes
from adablock_optax._src.partitions.layouts import Layout
from adablock_optax._src.solvers import custom, dispatch, eigh
from adablock_optax._src.solvers.problem import Operands, Scalars, variance_of
from adablock_optax._src.storage import encoding, packing
from adablock_optax._src.storage.encoding import Coded


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def moved_moment(
    moment: jax.Array | Coded, old: Layout, new: Layout, codes: jax.ShapeDtypeStruct | None
) -> jax.Array | Coded:
    """V under the new layout: in codes like `codes`, or in floats if that is None."""
    if old == new and isinstance(moment, Coded) and codes is not None and moment.codes.dtype == codes.dtype:
        return moment

    def move(arrays: tuple[jax.Array, jax.Array | Coded], _: tuple[()]) -> jax.Array | Coded:
        variance, moment = arrays
        packed = _regrouped(_in_floats(moment, old), old, new)
        if codes is None:
            return packed
        if new.size == 1:
            return Coded(variance, jnp.zeros_like(packed, codes.dtype))
        return new.apply(functools.partial(_encoded, like=codes), (variance, packed), ())

    return explicit_axes.left_to_compiler(move, (variance_of(moment), moment), ())


@functools.partial(jax.jit, static_argnums=(2, 3))
def moved_peaks(peaks: jax.Array, moment: jax.Array | Coded, old: Layout, new: Layout) -> jax.Array:
    """Peaks that shorten the new blocks' steps about as much as the old ones did.

    A step's expected square is in proportion to its block's mean of eigenvalue ÷ peak. So each old block's V is divided
    by that mean, and the new peaks are the eigenvalues of the result.
    """
    if old == new:
        return peaks

    def move(arrays: tuple[jax.Array, jax.Array | Coded], _: tuple[()]) -> jax.Array:
        peaks, packed = arrays[0], _in_floats(arrays[1], old)
        share = old.apply(_block_means, ratio(_eigenvalues(packed, old), peaks), ())
        return _eigenvalues(_regrouped(ratio(packed, share[..., None]), old, new), new)

    return explicit_axes.left_to_compiler(move, (peaks, moment), ())


def _eigenvalues(packed: jax.Array, layout: Layout) -> jax.Array:
    """Ascending along each block. They are what AMSGrad's solve makes of peaks that are 0."""
    zeros = jnp.zeros_like(packed[..., 0])
    solve = dispatch.choose("eigh", dispatch.Needs(layout.sizes, zeros.dtype), zeros.size, "").solve
    scalars = Scalars(scale=jnp.ones((), zeros.dtype), eps=jnp.zeros((), zeros.dtype))
    return layout.apply(solve, Operands(zeros, packed, zeros), scalars)[1]


def _in_floats(moment: jax.Array | Coded, layout: Layout) -> jax.Array:
    if not isinstance(moment, Coded):
        return moment
    return moment.variance[..., None] if layout.size == 1 else layout.apply(custom.decoded, moment, ())


def _encoded(
    arrays: tuple[jax.Array, jax.Array], scalars: tuple[()], size: int, axis: int, *, like: jax.ShapeDtypeStruct
) -> Coded:
    """The kernel that finds the nearest codes, from V's diagonal and V. They get the dtype and the slots of `like`."""
    return eigh.in_chunks(lambda chunk: encoding.encode(packing.unpack(chunk[1]), like), arrays, size, axis)


def _regrouped(packed: jax.Array, old: Layout, new: Layout) -> jax.Array:
    """Each entry of V that both layouts hold, and 0 for the rest. A part of V is positive semidefinite as V is.

    Only the axes that blocks span take part. From blocks along axis 1 to blocks along axis 2, a leaf of
    `[layers, 6, 4]` is read as `[24 coordinates, slots, layers]`.
    """
    if old == new:
        return packed
    spanned = sorted({*old.spanned, *new.spanned})
    shape = tuple(length if axis in spanned else 1 for axis, length in enumerate(old.shape))
    coordinate, slot, held = _sources(dataclasses.replace(old, shape=shape), dataclasses.replace(new, shape=shape))

    moved, front = (*spanned, packed.ndim - 1), range(len(spanned) + 1)
    packed = jnp.moveaxis(packed, moved, front)
    lengths, others = packed.shape[: len(spanned)], packed.shape[len(front) :]
    entries = packed.reshape(-1, old.slots, *others)[coordinate, slot]
    entries = jnp.where(held.reshape(held.shape + (1,) * len(others)), entries, 0)
    return jnp.moveaxis(entries.reshape(*lengths, new.slots, *others), front, moved)


def _sources(old: Layout, new: Layout) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each coordinate and slot of the new layout: where the old one keeps that entry, and whether it does."""
    index = jnp.arange(math.prod(old.shape)).reshape(old.shape)
    block, place, size = (x.ravel() for x in old.apply(_places, index, ()))
    own = index.reshape(-1, 1)
    partner = new.partners(index).reshape(-1, new.slots)

    held = block[own] == block[partner]
    gap = jnp.where(held, (place[partner] - place[own]) % size[own], 0)
    is_ahead = gap <= size[own] // 2  # Otherwise the partner has the entry, counting on round the block's end.
    return jnp.where(is_ahead, own, partner), jnp.where(is_ahead, gap, size[own] - gap), held


def _places(index: jax.Array, scalars: tuple[()], size: int, axis: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The kernel that gives each coordinate its block's first index, its place in the block, and the block's size."""
    position = jnp.zeros_like(index) + jax.lax.broadcasted_iota(index.dtype, index.shape, axis)
    start = position - position % size
    return jnp.take_along_axis(index, start, axis), position - start, jnp.minimum(size, index.shape[axis] - start)


def _block_means(array: jax.Array, scalars: tuple[()], size: int, axis: int) -> jax.Array:
    """The kernel that gives each coordinate its block's mean."""

    def block_means(chunk: jax.Array) -> jax.Array:
        return jnp.broadcast_to(chunk.mean(-1, keepdims=True), chunk.shape)

    return array if size == 1 else eigh.in_chunks(block_means, array, size, axis)
