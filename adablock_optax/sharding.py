"""Runs a function of whole blocks on each device's own shard.

Throughout, `arrays` is a pytree whose first leaf has the parameter's shape, and whose other leaves and results
have that shape with or without more axes after it. `scalars` is a pytree that every device gets whole. Under `vmap`,
both have `members` more axes in front, along which the scalars are sharded too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, get_abstract_mesh

from adablock_optax import compilation_cache

Local = Callable[[Any, Any], Any]
"""`(arrays, scalars) -> results`, valid on any shard that holds whole blocks."""


def _whole_block_spec(
    sharding: NamedSharding, shape: Sequence[int], grain: Sequence[int], also: Sequence[str] = ()
) -> PartitionSpec:
    """Keeps each mesh axis where shards hold whole blocks, and else moves it to where they would.

    A shard holds whole blocks if its length along every axis is a multiple of that axis's `grain`. The mesh
    axes in `also` are placed too.
    """
    placed: list[tuple[str, ...]] = [() for _ in shape]

    def place(name: str, axes: Sequence[int]) -> bool:
        for axis in axes:
            shards = math.prod(sharding.mesh.shape[other] for other in (*placed[axis], name))
            if shape[axis] % (shards * grain[axis]) == 0:
                placed[axis] += (name,)
                return True
        return False

    misplaced = [
        name
        for axis, entry in enumerate(sharding.spec[: len(shape)])
        for name in ((entry,) if isinstance(entry, str) else entry or ())
        if not place(name, [axis])
    ]
    for name in (*misplaced, *also):
        place(name, range(len(shape)))  # With nowhere to go, the work is repeated along this mesh axis.
    return PartitionSpec(*(names or None for names in placed))


def over_explicit_axes(local: Local, arrays: Any, scalars: Any, grain: Sequence[int], members: int = 0) -> Any:
    """Maps `local` over the mesh's Explicit axes. Results are sharded as the first array was."""
    first = jax.typeof(jax.tree.leaves(arrays)[0])
    mesh, rank = first.sharding.mesh, len(grain)
    names = _free_explicit_axes(mesh)
    if not names:
        return local(arrays, scalars)
    if names != set(mesh.explicit_axes):  # Inside that vmap, shard_map would gather the batch.
        return with_auto_axes(local, arrays, scalars)
    spec = _whole_block_spec(first.sharding, first.shape[:rank], grain)
    specs = spec, PartitionSpec(*spec[:members])
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(local, in_specs=specs, out_specs=spec, axis_names=names)
        results = mapped(*map(jax.sharding.reshard, (arrays, scalars), specs))
        return jax.sharding.reshard(results, PartitionSpec(*first.sharding.spec[:rank]))


def _free_explicit_axes(mesh: AbstractMesh) -> set[str]:
    """The mesh's Explicit axes, less those along which an enclosing `vmap` spreads its batch.

    JAX has no public name for the latter. But they are what `shard_map` leaves out when it is given no axes.
    """
    free: set[str] = set()
    if mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            record = jax.shard_map(lambda: free.update(get_abstract_mesh().manual_axes), in_specs=(), out_specs=None)
            jax.eval_shape(record)
    return free & set(mesh.explicit_axes)


def with_auto_axes(function: Local, arrays: Any, scalars: Any) -> Any:
    """Has the compiler split a function that sums over the whole leaf. Results are sharded as the first array."""
    first = jax.typeof(jax.tree.leaves(arrays)[0]).sharding
    if not first.mesh.explicit_axes:
        return function(arrays, scalars)
    with jax.sharding.use_abstract_mesh(first.mesh):
        return jax.sharding.auto_axes(function, axes=first.mesh.explicit_axes, out_sharding=first.spec)(arrays, scalars)


def replicated(tree: Any) -> Any:
    """Small arrays, whole on every device of an Explicit mesh, where one entry of a sharded axis cannot be indexed."""

    def whole(array: jax.Array) -> jax.Array:
        mesh = jax.typeof(array).sharding.mesh
        return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec())) if mesh.explicit_axes else array

    return jax.tree.map(whole, tree)


def auto_devices(array: jax.Array) -> int:
    """Among how many devices the compiler may still split the array."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.empty:
        return jax.device_count()
    return math.prod(size for size, kind in zip(mesh.axis_sizes, mesh.axis_types, strict=True) if kind == AxisType.Auto)


def on_auto_mesh(array: jax.Array) -> bool:
    """Whether the array is known to lie on a mesh over which the compiler may split it."""
    return not jax.typeof(array).sharding.mesh.empty and auto_devices(array) > 1


def over_auto_axes(local: Local, arrays: Any, scalars: Any, grain: Sequence[int], name: str, members: int) -> Any:
    """Has the compiler run `local` on each shard.

    This has no vmap or derivative of its own, and TPUs do not support it.
    """
    first = jax.tree.leaves(arrays)[0]
    if not grain or auto_devices(first) == 1:
        return local(arrays, scalars)
    shape, known = first.shape[: len(grain)], jax.typeof(first).sharding
    if known.mesh.manual_axes:  # Here the compiler does not tell which Auto axes it chose, so we choose.
        spec, names = _whole_block_spec(known, shape, grain, known.mesh.auto_axes), set(known.mesh.auto_axes)
        specs = spec, PartitionSpec(*spec[:members])
        return jax.shard_map(local, in_specs=specs, out_specs=spec, axis_names=names)(arrays, scalars)

    of_arrays, of_scalars = (len(jax.tree.leaves(tree)) for tree in (arrays, scalars))

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        spec = _whole_block_spec(jax.tree.leaves(operands)[0].sharding, shape, grain)

        def all_like(tree: Any, axes: int) -> Any:
            return jax.tree.map(lambda _: NamedSharding(mesh, PartitionSpec(*spec[:axes])), tree)

        inputs = tuple(map(all_like, operands, (len(shape), members, 0)))
        return mesh, on_one_shard, all_like(results, len(shape)), inputs

    def sharding_rule(mesh: Any, operands: Any, results: Any) -> str:
        """For a matrix's m and V, a scalar and the tag: `x0 x1, x0 x1 own1_2, , -> x0 x1`."""
        shared = [len(shape)] * of_arrays + [members] * of_scalars + [0] + [len(shape)] * len(results)
        terms = [
            " ".join(f"x{axis}" if axis < shared[index] else f"own{index}_{axis}" for axis in range(len(value.shape)))
            for index, value in enumerate([*operands, *results])
        ]
        return f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}"

    def untagged(arrays: Any, scalars: Any, tag: Any) -> Any:
        return local(arrays, scalars)

    def on_one_shard(arrays: Any, scalars: Any, tag: Any) -> Any:
        """XLA has this traced while it compiles. The user's mesh is then in force, and would add constraints."""
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return local(arrays, scalars)

    call = custom_partitioning(jax.jit(untagged))
    call.def_partition(
        partition=partition,
        sharding_rule=sharding_rule,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
    )
    compilation_cache.prepare(on_auto_mesh(first))
    with jax.disable_jit(False):  # Without its jit, `local` would close over constants, which this call refuses.
        return call(arrays, scalars, compilation_cache.tag(f"{name} {grain}"))
