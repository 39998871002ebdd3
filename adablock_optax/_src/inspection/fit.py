"""Says how well each basis of a rotation fits its gradients."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from adablock_optax._src.basics import trees
from adablock_optax._src.basics.arithmetic import nan_unless
from adablock_optax._src.execution import explicit_axes
from adablock_optax._src.rotation import bases, state
from adablock_optax._src.rotation.sides import NAMES, Request, Side


def report(rotation: state.RotationState, request: Request) -> Iterator[tuple[trees.Path, dict[str, jax.Array]]]:
    """A figure for each rotated side. It is NaN if the state was made with another `max_size` or other axes."""
    for axis, arrays in state.arrays_of(rotation).items():
        for path, array in arrays.items():
            if state.used_slots(array):
                frame = request.frame(path, array.shape[:-1])
                if frame and (side := frame.side(axis)) and state.suits(array, frame, axis):
                    figure = _off_diagonal(explicit_axes.replicated(array), frame.count, side)
                else:
                    figure = jnp.array(jnp.nan, trees.state_dtype(array.dtype))
                yield path, {f"{NAMES[axis]}_off_diagonal": figure}


@functools.partial(jax.jit, static_argnums=(1, 2))
def _off_diagonal(array: jax.Array, count: int, side: Side) -> jax.Array:
    rows = trees.widened(array).reshape(count, -1)
    basis, level = state.unpacked(rows, side)
    # With no gradient so far, the state holds zeros before the first step, and the identity after it.
    is_unused = ~rows.any() | (rows == state.packed(basis, level, rows.shape[1])).all()
    return nan_unless((level > 0).any() | is_unused, bases.misfit(basis.gram).mean())
