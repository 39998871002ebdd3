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
                side, figure = frame and frame.side(axis), jnp.array(jnp.nan, trees.state_dtype(array.dtype))
                if frame and side and state.suits(array, frame, axis):
                    figure = _off_diagonal(explicit_axes.replicated(array), frame.count, side)
                yield path, {f"{NAMES[axis]}_off_diagonal": figure}


@functools.partial(jax.jit, static_argnums=(1, 2))
def _off_diagonal(array: jax.Array, count: int, side: Side) -> jax.Array:
    basis, level = state.unpacked(trees.widened(array).reshape(count, -1), side)
    return nan_unless((level > 0).any() | ~array.any(), bases.misfit(basis.gram).mean())
