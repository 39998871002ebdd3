"""Where a leaf lies on a mesh, and how it must lie so that each device holds whole blocks.

`explicit_axes.py` and `auto_axes.py` use this to run a function on each device's own shard. They share these words:

- `arrays` is a pytree whose first leaf has the parameter's shape. Its other leaves, and the function's results, have
  that shape with or without more axes after it. For a kernel, m might be `[64, 10]` and V `[64, 10, 9]`.
- `scalars` is a pytree that every device gets whole.
- `grain` says, for each of the leaf's axes, what a shard's length must be a multiple of. With blocks of 16 along the
  first axis it is `[16, 1]`.
- `members` counts the axes that `vmap` has put in front of both the arrays and the scalars. It is usually 0.
"""

import math
from collections.abc import Callable, Sequence

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from adablock_optax._src.basics.trees import PyTree

Local = Callable[[PyTree, PyTree], PyTree]
"""`(arrays, scalars) -> results`, valid on any shard that holds whole blocks."""


def first_array(arrays: PyTree) -> jax.Array:
    """The one that has the parameter's shape."""
    return jax.tree.leaves(arrays)[0]


def auto_devices(array: jax.Array) -> int:
    """Among how many devices the compiler may still split the array."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.empty:
        return jax.device_count()
    return math.prod(size for size, kind in zip(mesh.axis_sizes, mesh.axis_types, strict=True) if kind == AxisType.Auto)


def known_devices(array: jax.Array) -> int:
    """Among how many devices of its mesh the array may be split, by its type or by the compiler."""
    mesh = jax.typeof(array).sharding.mesh
    return math.prod(mesh.shape[name] for name in (*mesh.auto_axes, *mesh.explicit_axes))


def on_auto_mesh(array: jax.Array) -> bool:
    """Whether the array is known to lie on a mesh over which the compiler may split it."""
    return not jax.typeof(array).sharding.mesh.empty and auto_devices(array) > 1


def whole_block_spec(
    sharding: NamedSharding, shape: Sequence[int], grain: Sequence[int], also: Sequence[str] = ()
) -> PartitionSpec:
    """The spec nearest to this sharding under which every shard holds whole blocks.

    Take a leaf of shape `[64, 24]` with a grain of `[16, 1]`, whose first axis is split over a mesh axis "x":

    - If "x" has 4 devices, shards of `[16, 24]` hold whole blocks, and the spec stays `P("x", None)`.
    - If it has 8, shards of `[8, 24]` would cut the blocks. So "x" moves to the second axis: `P(None, "x")`.
    - If it has 16, neither axis will do. The spec is `P(None, None)`, and every device repeats all the work.

    The mesh axes in `also`, which the sharding does not mention, are placed in the same way.
    """
    placed: list[tuple[str, ...]] = [() for _ in shape]

    def fits(name: str, axis: int) -> bool:
        shards = math.prod(sharding.mesh.shape[other] for other in (*placed[axis], name))
        return shape[axis] % (shards * grain[axis]) == 0

    # First, each mesh axis stays where it is if it can.
    misplaced = []
    for axis, entry in enumerate(sharding.spec[: len(shape)]):
        for name in (entry,) if isinstance(entry, str) else entry or ():
            if fits(name, axis):
                placed[axis] += (name,)
            else:
                misplaced.append(name)

    # Then each of the others takes the first of the leaf's axes that has room for it.
    for name in (*misplaced, *also):
        if with_room := [axis for axis in range(len(shape)) if fits(name, axis)]:
            placed[with_room[0]] += (name,)
    return PartitionSpec(*(names or None for names in placed))


def specs_of_arguments(spec: PartitionSpec, members: int) -> tuple[PartitionSpec, PartitionSpec]:
    """The specs of the arrays and of the scalars. The scalars have only the axes that `vmap` added."""
    return spec, PartitionSpec(*spec[:members])
