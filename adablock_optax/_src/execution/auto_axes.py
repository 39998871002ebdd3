"""Runs a function on each shard of an Auto mesh, where only the compiler knows how an array is sharded.

Left alone, the compiler gathers a whole leaf before a call that it cannot see into. `custom_partitioning` lets us tell
it how to split the call. The words `arrays`, `scalars`, `grain` and `members` are explained in `sharding.py`.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from adablock_optax._src.basics.trees import PyTree
from adablock_optax._src.execution import compilation_cache, sharding
from adablock_optax._src.execution.sharding import Local


def on_each_shard(
    local: Local, arrays: PyTree, scalars: PyTree, grain: Sequence[int], name: str, members: int
) -> PyTree:
    """Has the compiler run `local` on each shard. This has no `vmap` or derivative, and TPUs do not support it."""
    first = sharding.first_array(arrays)
    if not grain or sharding.auto_devices(first) == 1:
        return local(arrays, scalars)
    shape, known = first.shape[: len(grain)], jax.typeof(first).sharding

    if known.mesh.manual_axes:  # Inside a shard_map the compiler does not tell which Auto axes it chose, so we choose.
        spec = sharding.whole_block_spec(known, shape, grain, also=known.mesh.auto_axes)
        in_specs, names = sharding.specs_of_arguments(spec, members), set(known.mesh.auto_axes)
        return jax.shard_map(local, in_specs=in_specs, out_specs=spec, axis_names=names)(arrays, scalars)

    def with_tag(arrays: PyTree, scalars: PyTree, tag: np.uint32) -> PyTree:
        """The tag is unused. It is there for the compilation cache's key."""
        return local(arrays, scalars)

    split = _Split(local, shape, grain, members, len(jax.tree.leaves(arrays)), len(jax.tree.leaves(scalars)))
    call = custom_partitioning(jax.jit(with_tag))
    call.def_partition(
        partition=split.partition, sharding_rule=split.rule, infer_sharding_from_operands=split.result_shardings
    )
    compilation_cache.prepare(sharding.on_auto_mesh(first))
    with jax.disable_jit(False):  # Without its jit, `local` would close over constants, which this call refuses.
        return call(arrays, scalars, compilation_cache.tag(f"{name} {grain}"))


@dataclasses.dataclass(frozen=True, eq=False)
class _Split:
    """Answers the compiler's questions about a call `(arrays, scalars, tag) -> results`."""

    local: Local
    shape: tuple[int, ...]
    grain: Sequence[int]
    members: int
    array_count: int
    scalar_count: int

    def rule(self, mesh: Mesh, operands: Sequence[PyTree], results: Sequence[PyTree]) -> str:
        """Which axes of the flattened operands and results are sharded together, in the notation of `einsum`.

        For a matrix's m and V, one scalar and the tag, it is `x0 x1, x0 x1 own1_2, , -> x0 x1`. The leaf's axes x0
        and x1 are shared, and V's slots have a name of their own.
        """
        rank = len(self.shape)
        shared_by_operands = [rank] * self.array_count + [self.members] * self.scalar_count + [0]
        shared = shared_by_operands + [rank] * len(results)
        terms = [
            " ".join(f"x{axis}" if axis < shared[index] else f"own{index}_{axis}" for axis in range(len(value.shape)))
            for index, value in enumerate([*operands, *results])
        ]
        return f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}"

    def partition(
        self, mesh: Mesh, operands: PyTree, results: PyTree
    ) -> tuple[Mesh, Callable[..., PyTree], PyTree, PyTree]:
        """Given the shardings that the compiler proposes: what to run on a shard, and the shardings that we need."""
        arrays, scalars, tag = operands
        proposed = max(jax.tree.leaves(arrays), key=lambda array: array.size).sharding  # V, if any, stays where it is.
        spec = sharding.whole_block_spec(proposed, self.shape, self.grain)
        array_spec, scalar_spec = sharding.specs_of_arguments(spec, self.members)

        def all_with(own: PartitionSpec, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda _: NamedSharding(mesh, own), tree)

        needed = all_with(array_spec, arrays), all_with(scalar_spec, scalars), all_with(PartitionSpec(), tag)
        return mesh, self._on_one_shard, all_with(spec, results), needed

    def result_shardings(self, mesh: Mesh, operands: PyTree, results: PyTree) -> PyTree:
        """XLA's older partitioner asks for these, and not for the rule."""
        return self.partition(mesh, operands, results)[2]

    def _on_one_shard(self, arrays: PyTree, scalars: PyTree, tag: jax.Array) -> PyTree:
        """XLA has this traced while it compiles. The user's mesh is then in force, and would add constraints."""
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return self.local(arrays, scalars)
