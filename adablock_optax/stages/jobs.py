"""Solves the leaves of a model, with as little code for XLA to compile as their sharding allows."""

import collections
import dataclasses
import operator
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from adablock_optax import sharding
from adablock_optax.partitions.layouts import Layout
from adablock_optax.solvers import diagonal, dispatch
from adablock_optax.solvers.problem import Operands, Scalars, Solution

FEWEST_IN_A_LOOP = 3
MOST_IN_A_LOOP = 32
"""Every branch of a loop's `switch` is handed all its leaves, so tracing is quadratic in their number."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """One leaf's solve.

    Attributes:
        choice: Its solver on each platform.
        selected: If false, only V's diagonal is used. None means true.
    """

    layout: Layout = dataclasses.field(metadata={"static": True})
    choice: dispatch.Choice = dataclasses.field(metadata={"static": True})
    operands: Operands
    scalars: Scalars
    selected: jax.Array | None


def solve_all(tree: Any) -> Any:
    """The tree with each `Job` replaced by its solution.

    XLA compiles every call afresh, so where the solver is slow to compile, leaves that are alike take turns in one
    loop, at the cost of copying one at a time.
    """
    jobs, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Job))
    kinds = collections.defaultdict(list)
    for index, job in enumerate(jobs):
        kinds[_kind(job) if _can_share(job) else index].append(index)
    solutions: dict[int, Solution] = {}
    for alike in kinds.values():
        for start in range(0, len(alike), MOST_IN_A_LOOP):
            indices = alike[start : start + MOST_IN_A_LOOP]
            group = [jobs[index] for index in indices]
            found = _solve_in_turn(group) if len(group) >= FEWEST_IN_A_LOOP else map(_solve, group)
            solutions.update(zip(indices, found, strict=True))
    return jax.tree.unflatten(structure, [solutions[index] for index in range(len(jobs))])


def _can_share(job: Job) -> bool:
    """Where the compiler chooses the shardings, a loop would force one on all its leaves."""
    return job.choice.expected.slow_to_compile and sharding.auto_devices(job.operands.direction) == 1


def _kind(job: Job) -> Hashable:
    """Equal for jobs that have the very same scalars, and other arrays of equal types."""
    arrays, structure = jax.tree.flatten(job)
    return structure, *map(jax.typeof, arrays), *map(id, jax.tree.leaves(job.scalars))


@jax.jit
def _solve_in_turn(jobs: list[Job]) -> list[Solution]:
    def turn(seen: list[jax.Array], index: jax.Array) -> tuple[list[jax.Array], Solution]:
        operands, selected = jax.lax.switch(index, [lambda job=job: (job.operands, job.selected) for job in jobs])
        return [*seen[1:], index], _solve(dataclasses.replace(jobs[0], operands=operands, selected=selected))

    # The indices come back out of the loop, as XLA would compile a kernel for each that it knew to be constant.
    seen, stacked = jax.lax.scan(turn, [jnp.uint32(0)] * len(jobs), jnp.arange(len(jobs), dtype=jnp.uint32))
    return [jax.tree.map(operator.itemgetter(index), stacked) for index in seen]


@jax.jit
def _solve(job: Job) -> Solution:
    operands = job.operands
    scalars = jax.tree.map(lambda x: jnp.asarray(x, operands.moment.dtype), job.scalars)

    def by_blocks() -> Solution:
        return job.layout.apply(job.choice.solve, operands, scalars)

    def by_diagonal() -> Solution:
        return diagonal.solve(operands._replace(peaks=None), scalars)[0], operands.peaks

    return by_blocks() if job.selected is None else jax.lax.cond(job.selected, by_blocks, by_diagonal)
