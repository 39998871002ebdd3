"""Adds g gᵀ to V in floats, in plain JAX. `csrc/cpu/floats.h` and `csrc/cuda/floats.h` are the native versions.

Each of V's slots pairs its coordinate with a partner in the same block, so g gᵀ is `g[..., None] * partners`. The
partners are as large as V, and must never be stored. XLA has to find each one inside the loop that updates V, and
which way of writing them lets it do so depends on the platform. `tests/compile_for_gpu.py` shows what a GPU stores.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from adablock_optax._src.basics import trees
from adablock_optax._src.basics.arithmetic import leading_bits
from adablock_optax._src.execution.deferred import deferred
from adablock_optax._src.execution.stored import stored
from adablock_optax._src.storage import newcomers, trust
from adablock_optax._src.storage.encoding import Rates
from adablock_optax._src.storage.packing import is_variance, slots_for

MOST_ROLLS = 65
"""Each slot's roll is traced and compiled apart. This many serve blocks of up to 129."""
GOLDEN_TURN = 0x9E3779B9
"""2³² over the golden ratio."""


def added(
    moment: jax.Array, vector: jax.Array, rates: Rates, size: int, partners_of: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """The new V, in blocks of up to `size`. `partners_of` takes a leaf's array to its entry for each slot's partner."""
    if size == 1:
        return added_to_variances(moment[..., 0], vector, rates)[..., None]
    product = (rates.weight * vector)[..., None] * partners_of(vector)
    own = stored(trust.of(moment[..., 0], rates.carry))  # Or V would be read while it is overwritten.
    moment = trust.repaired(moment, own, partners_of(own), size)
    new = rates.decay * moment + (product if rates.dither is None else product + rates.dither * _last_place(moment))

    # Slot 0 of the product already holds the weighted g², which a GPU would otherwise store.
    old_variance = jnp.where(is_variance(moment), moment, 0)
    return trust.marked_as_sound(newcomers.measured(old_variance, new, product, rates.measuring / rates.weight))


def added_to_variances(variance: jax.Array, vector: jax.Array, rates: Rates) -> jax.Array:
    """The new V of a diagonal leaf, in the leaf's shape."""
    product = rates.weight * vector * vector
    return newcomers.measured(variance, rates.decay * variance + product, product, rates.measuring / rates.weight)


def _last_place(values: jax.Array) -> jax.Array:
    """The gap between each value and the next float, or 0 for an infinity."""
    power_of_two = jnp.abs(leading_bits(values, 0))
    return jnp.where(jnp.isfinite(power_of_two), power_of_two, 0) * float(jnp.finfo(values.dtype).eps)


def dither(count: jax.Array) -> jax.Array:
    """`Rates.dither` at this step.

    Late in a long sum, most products are smaller than V's last place. Rounding to the nearest would lose those at
    every step, and the error would grow with the sum. Multiples of the golden ratio spread evenly, so with them each
    product rounds up as often as its size deserves.
    """
    turned = count.astype(jnp.uint32) * np.uint32(GOLDEN_TURN)
    return jax.lax.bitcast_convert_type(turned, jnp.int32).astype(jnp.float32) * 2.0**-32


@functools.partial(jax.jit, static_argnames=("size", "axis"))  # So that the platforms' branches share one trace.
def accumulate(arrays: tuple[jax.Array, jax.Array], rates: Rates, size: int, axis: int) -> jax.Array:
    """The kernel that takes g and V to the new V."""
    vector, moment = arrays
    return added(moment, vector, rates, size, lambda array: partners(array, (), size, axis))


def partners(vector: jax.Array, scalars: tuple[()], size: int, axis: int) -> jax.Array:
    """The kernel that gives each slot its partner. In blocks of 4, `[8, 5]` gives `[8, 5, 3]`."""
    elsewhere = _by_rolls if slots_for(size) <= MOST_ROLLS else _by_position
    on_cpu, elsewhere = (functools.partial(way, size=size, axis=axis) for way in (_by_table, elsewhere))
    with_slots = functools.partial(trees.zeros_with_slots, slots=slots_for(size))
    return jax.lax.platform_dependent(vector, cpu=on_cpu, default=deferred(elsewhere, like=with_slots))


def _equal_blocks(vector: jax.Array, size: int, axis: int) -> list[jax.Array]:
    """The whole blocks, and any short one. In blocks of 4 on axis 0, `[10, 5]` gives `[2, 4, 5]` and `[1, 2, 5]`.

    Working within each block leaves the axis of blocks free to be sharded.
    """
    before, run, after = vector.shape[:axis], vector.shape[axis], vector.shape[axis + 1 :]
    whole = run - run % size
    return [
        jax.lax.slice_in_dim(vector, start, stop, axis=axis).reshape(*before, -1, length, *after)
        for start, stop, length in [(0, whole, size), (whole, run, run - whole)]
        if stop > start
    ]


def _joined(parts: list[jax.Array], axis: int) -> jax.Array:
    """The inverse of `_equal_blocks`."""
    return jax.lax.concatenate([jax.lax.collapse(part, axis, axis + 2) for part in parts], axis)


def _by_table(vector: jax.Array, size: int, axis: int) -> jax.Array:
    """Gathers by one small table of places. Rolls are over ten times slower on a CPU, and a GPU may store this."""

    def gathered(blocks: jax.Array) -> jax.Array:
        length = blocks.shape[axis + 1]
        table = (jnp.arange(length)[:, None] + jnp.arange(slots_for(size))[None, :]) % length
        return jnp.moveaxis(jnp.take(blocks, table, axis=axis + 1, mode="clip"), axis + 2, -1)

    return _joined([gathered(blocks) for blocks in _equal_blocks(vector, size, axis)], axis)


def _by_rolls(vector: jax.Array, size: int, axis: int) -> jax.Array:
    """Slot k is the gradient with each block rolled by k. This needs no gather, which a TPU is slow at."""

    def rolled(blocks: jax.Array, slot: int) -> jax.Array:
        length = blocks.shape[axis + 1]
        turn = slot % length
        halves = [jax.lax.slice_in_dim(blocks, *ends, axis=axis + 1) for ends in [(turn, length), (0, turn)]]
        return jax.lax.concatenate(halves, axis + 1)

    parts = _equal_blocks(vector, size, axis)
    return jnp.stack([_joined([rolled(blocks, slot) for blocks in parts], axis) for slot in range(slots_for(size))], -1)


def _by_position(vector: jax.Array, size: int, axis: int) -> jax.Array:
    """Each slot works out its partner's position along the axis, from its own."""
    shape = (*vector.shape, slots_for(size))
    # The gradient and the trust count in different types. XLA would store positions that both had in common.
    index_type = jnp.int32 if jnp.issubdtype(vector.dtype, jnp.floating) else jnp.uint32
    position, slot = (jax.lax.broadcasted_iota(index_type, shape, along) for along in (axis, vector.ndim))
    start = position - position % size
    length = jnp.minimum(size, vector.shape[axis] - start)
    return jnp.take_along_axis(vector[..., None], start + (position - start + slot) % length, axis, mode="clip")
