"""Runs one job for each leaf of a model, with as little code for XLA to compile as their sharding allows.

XLA compiles every call afresh, and some of ours are dozens of kernels. So jobs that are alike take turns in one loop,
at the cost of copying their arrays. For twelve equal kernels and one bias, XLA compiles two calls and not thirteen.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from adablock_optax import sharding

FEWEST_IN_A_LOOP = 3
MOST_IN_A_LOOP = 32
"""Every branch of a loop's `switch` is handed all its leaves, so tracing is quadratic in their number."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """The call `task(arrays, scalars)` for one leaf.

    Attributes:
        task: Hashable, and equal for leaves that need the same code.
        arrays: A pytree of the leaf's own values, of which the first is shaped like the leaf.
        scalars: A pytree of the values that leaves usually have in common.
        most_in_a_loop: How many such jobs may share a loop. 1 if the task is quick to compile.
    """

    task: Callable[[Any, Any], Any] = dataclasses.field(metadata={"static": True})
    arrays: Any
    scalars: Any
    most_in_a_loop: int = dataclasses.field(metadata={"static": True})


def run_all(tree: Any) -> Any:
    """The tree with each `Job` replaced by its result."""
    jobs, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Job))
    results: dict[int, Any] = {}
    for indices in _groups(jobs):
        group = [jobs[index] for index in indices]
        found = _run_in_turn(group) if len(group) >= FEWEST_IN_A_LOOP else map(_run, group)
        results.update(zip(indices, found, strict=True))
    return jax.tree.unflatten(structure, [results[index] for index in range(len(jobs))])


def _groups(jobs: list[Job]) -> list[list[int]]:
    """The indices of the jobs, in groups that can share a loop."""
    kinds = collections.defaultdict(list)
    for index, job in enumerate(jobs):
        # Where the compiler chooses the shardings, a loop would force one on all its leaves.
        alone = job.most_in_a_loop == 1 or sharding.on_auto_mesh(jax.tree.leaves(job.arrays)[0])
        kinds[index if alone else _kind(job)].append(index)
    groups = []
    for alike in kinds.values():
        length = jobs[alike[0]].most_in_a_loop
        groups += [alike[start : start + length] for start in range(0, len(alike), length)]
    return groups


def _kind(job: Job) -> Hashable:
    """Equal for jobs that have the very same scalars, and other arrays of equal types.

    A traced scalar has no value to compare, so its identity stands for it.
    """
    arrays, structure = jax.tree.flatten(job)
    return structure, *map(jax.typeof, arrays), *map(id, jax.tree.leaves(job.scalars))


@jax.jit
def _run_in_turn(jobs: list[Job]) -> list[Any]:
    def turn(seen: list[jax.Array], index: jax.Array) -> tuple[list[jax.Array], Any]:
        arrays = jax.lax.switch(index, [lambda job=job: job.arrays for job in jobs])
        return [*seen[1:], index], _run(dataclasses.replace(jobs[0], arrays=arrays))

    # The indices come back out of the loop, as XLA would compile a kernel for each that it knew to be constant.
    seen, stacked = jax.lax.scan(turn, [jnp.uint32(0)] * len(jobs), jnp.arange(len(jobs), dtype=jnp.uint32))
    return [jax.tree.map(operator.itemgetter(index), stacked) for index in seen]


@jax.jit
def _run(job: Job) -> Any:
    return job.task(job.arrays, job.scalars)
