"""The last stage: the solve."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import checks, trees
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import named_stage
from adablock_optax._src.execution import jobs
from adablock_optax._src.partitions.layouts import Layout
from adablock_optax._src.solvers import diagonal, dispatch
from adablock_optax._src.solvers.dispatch import SolverName
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.stages.pending import Pending, check_pending
from adablock_optax._src.storage.encoding import Coded


class PreconditionState(NamedTuple):
    """The state of `precondition`.

    Attributes:
        peaks: With `amsgrad`, the largest eigenvalues of V̂ so far, like the parameters: each block's coordinates
            hold its eigenvalues in ascending order. Otherwise None.
    """

    peaks: optax.Updates | None


@dataclasses.dataclass(frozen=True)
class _Solve:
    """One leaf's solve, as the task of a job. If `selected` is false, only V's diagonal is used."""

    layout: Layout
    choice: dispatch.Choice

    def __call__(self, arrays: tuple[Operands, jax.Array | None], scalars: Scalars) -> Solution:
        operands, selected = arrays
        scalars = jax.tree.map(lambda x: jnp.asarray(x, operands.direction.dtype), scalars)

        def by_blocks() -> Solution:
            return self.layout.apply(self.choice.solve, operands, scalars)

        def by_diagonal() -> Solution:
            return diagonal.solve(operands._replace(peaks=None), scalars)[0], operands.peaks

        return by_blocks() if selected is None else jax.lax.cond(selected, by_blocks, by_diagonal)


def precondition(
    eps: Scalar = 1e-8, *, solver: SolverName = "auto", amsgrad: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Turns each pending update into the array `(V̂^½ + eps I)⁻¹ m̂`.

    Eigenvalues under 8 machine epsilons of their block's trace are rounding noise, and are raised to that floor.
    A coordinate whose variance is within 32 times the floor is scaled up first, so that it still trains. One whose
    variance is 0 gets update 0.

    Args:
        eps: Added outside the root.
        solver: `"native"` for the C++ and CUDA solvers, `"portable"` for their algorithm in plain JAX, or `"eigh"`.
            `"auto"` is native wherever that works, portable on a TPU, and otherwise eigh. A `Solver` of your own
            is taken too. All share one state.
        amsgrad: Whether to replace each block's sorted eigenvalues by their maxima over all steps. A leaf that
            `random_layer_mask` passes over neither uses nor updates its maxima in that step.

    Examples:
        >>> tx = optax.chain(ab.block_moments(partition=ab.Full()), ab.precondition())
        >>> gradient = jnp.array([3.0, 4.0])
        >>> update, _ = tx.update(gradient, tx.init(gradient))
        >>> [round(float(x), 2) for x in update]  # Adam's would be [1, 1].
        [0.6, 0.8]
    """
    checks.at_least("eps", eps, 0)
    dispatch.check_name(solver)

    def init(params: optax.Params) -> PreconditionState:
        return PreconditionState(trees.zeros_like(params) if amsgrad else None)

    def job(path: trees.Path, pending: Pending, peaks: jax.Array | None) -> jobs.Job[Solution]:
        layout, name = pending.layout, f"Leaf '{trees.name_of(path)}'"
        needs = dispatch.Needs(
            layout.sizes,
            pending.direction.dtype,
            codes=isinstance(pending.moment, Coded),
            eigenvalues=amsgrad or pending.bounds is not None,
        )
        choice = dispatch.choose(solver, needs, pending.direction.size, name)
        if peaks is not None and pending.same_blocks is not None:
            peaks = jnp.where(pending.same_blocks, peaks, 0)
        operands = Operands(pending.direction, pending.moment, jax.tree.map(trees.widened, peaks))
        scalars = Scalars(pending.scale, eps, pending.bounds, pending.reach, pending.shrinkage)  # type: ignore[arg-type]
        return jobs.Job(_Solve(layout, choice), (operands, pending.selected), scalars, choice.most_in_a_loop)

    def update(
        updates: optax.Updates, state: PreconditionState, params: optax.Params | None
    ) -> tuple[optax.Updates, PreconditionState]:
        check_pending("precondition", updates)
        # A leaf that had no gradient is None. It stays so, and keeps its peaks.
        items, structure = jax.tree.flatten_with_path(updates, is_leaf=lambda x: x is None)
        peaks = trees.entries_at(structure, state.peaks)
        solves = {
            index: job(trees.path_of(keys), pending, peaks[index])
            for index, (keys, pending) in enumerate(items)
            if pending is not None
        }
        results: list[jax.Array | None] = [None] * len(items)
        for index, solution in jobs.run_all(solves).items():
            _, pending = items[index]
            result, peaks[index] = solution
            results[index] = (result * pending.gain.astype(result.dtype)).astype(pending.update_dtype)
        new_state = PreconditionState(jax.tree.unflatten(structure, peaks) if amsgrad else None)
        return jax.tree.unflatten(structure, results), new_state

    return named_stage("precondition", init, update)
