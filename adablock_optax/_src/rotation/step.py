"""The two halves of a step, between which the inner transformation runs: into the rotated coordinates, and back."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.ensembles import for_any_member
from adablock_optax._src.basics.scopes import standard_promotion
from adablock_optax._src.execution import explicit_axes, spreading
from adablock_optax._src.rotation import bases, guards
from adablock_optax._src.rotation.bases import Bases
from adablock_optax._src.rotation.momentum import LeafMoments, StackedMoments
from adablock_optax._src.rotation.products import Products
from adablock_optax._src.rotation.sides import INPUTS, OUTPUTS
from adablock_optax._src.rotation.stacks import Arrays, Stack

FIRST_STEPS = 80
"""Each of these refreshes the bases. It takes about so many turns to find them, from the identity."""

Stored = Mapping[int, Arrays]
"""The state's arrays for one stack's leaves, by the axis of each rotated side and then by path."""


class Leaves(NamedTuple):
    """The arrays of one stack's leaves. There are `moments` if the inner m is to be turned with the bases."""

    gradients: Arrays
    stored: Stored
    moments: LeafMoments | None


class Memo(NamedTuple):
    """One stack in the rotated coordinates. Its matrices are `[count, inputs, outputs]`.

    Attributes:
        vectors: The new bases, by the axis of each rotated side.
        spectrum: The diagonal of the outputs' Gram matrices, `[count, tiles, n]`, if the outputs are rotated.
        gradient: As it was given.
        rotated: The gradient in the new bases.
        moments: The inner moments, if m has been turned.
    """

    vectors: Mapping[int, jax.Array]
    spectrum: jax.Array | None
    gradient: jax.Array
    rotated: jax.Array
    moments: StackedMoments | None


class Scalars(NamedTuple):
    """`step` is 1 at the first step. An `every` of None means 1, with no conditional."""

    step: jax.Array
    decay: Scalar
    every: Scalar | None


class _Observed(NamedTuple):
    """All that a refresh leaves as it is in one stack."""

    gradient: jax.Array
    tamed: guards.Tamed
    moments: StackedMoments | None


class _Turnable(NamedTuple):
    """All that a refresh changes in one stack."""

    bases: Bases
    rotated: jax.Array
    momentum: jax.Array | None


@functools.partial(jax.jit, static_argnums=(0, 1))
def enter(
    stacks: Sequence[Stack], products: Products, leaves: list[Leaves], scalars: Scalars
) -> list[tuple[Stored, Memo]]:
    """Takes in the gradients, refreshes the bases if that is due, and rotates the gradients by the new bases."""

    def on_all_stacks(leaves: list[Leaves], scalars: Scalars) -> list[tuple[Stored, Memo]]:
        observed, turnables = zip(*map(functools.partial(_observe, products, scalars), stacks, leaves), strict=True)
        refreshed = _refreshed_if_due(turnables, products, scalars)
        return list(map(functools.partial(_hand_over, products), stacks, leaves, observed, refreshed))

    mesh = explicit_axes.mesh_of(leaves)
    like = [(own.stored, _memo_specs(stack, mesh)) for stack, own in zip(stacks, leaves, strict=True)] if mesh else None
    return explicit_axes.left_to_compiler(on_all_stacks, leaves, scalars, like)


@functools.partial(jax.jit, static_argnums=(0, 1))
def leave(
    stack: Stack, products: Products, directions: jax.Array, memo: Memo, tilt: Scalar | None, gradients: Arrays
) -> Arrays:
    """Turns the inner directions back. They come out in the dtype and the sharding of the `gradients`."""

    def turn_back(arrays: tuple[Arrays, jax.Array, Memo], tilt: Scalar | None) -> Arrays:
        gradients, directions, memo = arrays
        moving = jnp.where(memo.rotated == 0, 0, directions)
        if tilt is not None and memo.spectrum is not None:
            moving = bases.tilted(moving, memo.spectrum, stack.frame.lengths[OUTPUTS], tilt)
        return stack.leaves(guards.confined(products.turn(moving, memo.vectors, back=True), memo.gradient), gradients)

    return explicit_axes.left_to_compiler(turn_back, (gradients, directions, memo), tilt, gradients)


@functools.partial(jax.jit, static_argnums=(0, 1))
def rotated_params(stack: Stack, products: Products, params: Arrays, memo: Memo) -> Arrays:
    """The parameters in the new bases. Under jit, this is dropped unless the inner transformation reads them."""

    def turn(params: Arrays, memo: Memo) -> Arrays:
        return stack.leaves(products.turn(stack.matrices(params), memo.vectors), params)

    return explicit_axes.left_to_compiler(turn, params, memo, params)


@functools.partial(jax.jit, static_argnums=0)
def as_leaves(stack: Stack, matrices: jax.Array, like: Arrays) -> Arrays:
    """`Stack.leaves`, on any mesh."""
    return explicit_axes.left_to_compiler(stack.leaves, matrices, like, like)


@functools.partial(jax.jit, static_argnums=0)
def as_matrices(stack: Stack, leaves: Arrays, like: jax.Array) -> jax.Array:
    """`Stack.matrices`, on any mesh. The result is sharded as `like` is."""
    return explicit_axes.left_to_compiler(lambda own, _: stack.matrices(own), leaves, (), like)


def _memo_specs(stack: Stack, mesh: AbstractMesh) -> Memo:
    """As `spreading.spread` deals out a stack. But an Explicit mesh can split only the rows that it divides evenly."""
    free = explicit_axes.free_axes(mesh)
    names = [name for name in mesh.explicit_axes if name in free]
    by_matrix = spreading.axes_that_divide(stack.count, mesh, names)
    others = [name for name in names if name not in by_matrix]
    by_row = spreading.axes_that_divide(stack.frame.padded_lengths[INPUTS], mesh, others)
    whole, in_rows = PartitionSpec(by_matrix or None), PartitionSpec(by_matrix or None, by_row or None)
    return Memo(whole, whole, in_rows, in_rows, in_rows)  # type: ignore[arg-type]


def _observe(products: Products, scalars: Scalars, stack: Stack, leaves: Leaves) -> tuple[_Observed, _Turnable]:
    """Rotates the gradient by the old bases, and adds it to their Gram matrices."""
    old, level = {}, jnp.zeros(stack.count, stack.dtype)
    for side in stack.frame.sides:
        old[side.axis], own_level = stack.read(leaves.stored[side.axis], side)
        level = jnp.maximum(level, own_level)  # They are equal, unless one side has started again.
    gradient, decay = stack.matrices(leaves.gradients), jnp.asarray(scalars.decay, stack.dtype)
    tamed = guards.tamed(gradient, level, decay, scalars.step)
    rotated = products.turn(tamed.matrices, bases.vectors_of(old))
    rate = (1 - decay) / (1 - decay ** scalars.step.astype(stack.dtype))
    moments = leaves.moments.matrices(stack) if leaves.moments else None
    # Only m and a diagonal V go back to the state. Blocks keep their V, which confines a spike to its own weights.
    moments = jax.tree.map(lambda moment: jnp.where(tamed.starts_again, 0, moment), moments)
    turnable = _Turnable(bases.observed(old, rotated, rate, products), rotated, moments.mu if moments else None)
    return _Observed(gradient, tamed, moments), turnable


def _refreshed_if_due(turnables: Sequence[_Turnable], products: Products, scalars: Scalars) -> Sequence[_Turnable]:
    """One conditional serves the whole tree, since on a GPU each one makes the device wait for the host."""
    if scalars.every is None:
        return [_refreshed(own, products, True) for own in turnables]
    step = scalars.step
    is_due = (step <= FIRST_STEPS) | (step % jnp.asarray(scalars.every, step.dtype) == 0)

    @standard_promotion
    def refreshed(turnables: list[_Turnable]) -> list[_Turnable]:
        return [_refreshed(own, products, is_due) for own in turnables]

    return jax.lax.cond(for_any_member(is_due), refreshed, lambda same: same, list(turnables))


def _refreshed(old: _Turnable, products: Products, is_due: jax.Array | bool) -> _Turnable:
    """Turns each basis, and with it all that is expressed in it. A member of an ensemble that is not due turns by 0."""
    new, vectors = {}, (old.rotated, old.momentum)
    for axis, basis in old.bases.items():
        change = jnp.where(is_due, bases.turning(basis, products), 0)
        new[axis] = bases.turned(basis, change, products)
        vectors = jax.tree.map(lambda x, change=change, axis=axis: x + products.along(x, change, axis), vectors)
    return _Turnable(new, *vectors)


def _hand_over(products: Products, stack: Stack, leaves: Leaves, old: _Observed, new: _Turnable) -> tuple[Stored, Memo]:
    """Drops the rotated gradient's noise, gives it back its size, holds m, and puts the bases back in the state."""
    vectors, tamed = bases.vectors_of(new.bases), old.tamed
    signal = guards.above_noise(new.rotated, tamed.matrices, vectors, stack.gradient_dtype, products)
    most = jnp.finfo(stack.dtype).max  # An entry can be as large as the whole gradient's length, and overflow.
    rotated = jnp.clip(tamed.unit * signal, -most, most)
    stored = {axis: stack.written(basis, tamed.level, leaves.stored[axis]) for axis, basis in new.bases.items()}
    spectrum = bases.variances(new.bases[OUTPUTS].gram) if OUTPUTS in new.bases else None
    moments = None
    if leaves.moments and old.moments and new.momentum is not None:
        moments = leaves.moments.held(old.moments, new.momentum)
    return stored, Memo(vectors, spectrum, old.gradient, rotated, moments)
