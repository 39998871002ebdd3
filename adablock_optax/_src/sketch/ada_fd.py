"""The transformation behind the ADA-FD optimizers, and its state."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import checks, trees
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import named_stage
from adablock_optax._src.execution import jobs
from adablock_optax._src.sketch.step import Inputs, Kept, Numbers, Step, UpdateRule

MAX_ROWS = 4096
"""Every step takes an SVD whose order is the number of rows."""
_LOOP_BYTES = 2**28
"""Leaves that share a loop have their new sketches copied out of it, so this bounds the temporary memory."""


class AdaFDState(NamedTuple):
    """The state of the ADA-FD optimizers.

    Attributes:
        count: Steps so far.
        sketch: Each leaf is shaped `param.shape + (min(sketch_size, param.size + 1),)`. The slots are the rows of S,
            longest first. The last, whose row is always zero, holds √Δ in every coordinate.
        gradient_sum: For dual averaging, the sum of all gradients. Otherwise None.
        anchor: For dual averaging, the parameters at the first step. Otherwise None.
    """

    count: jax.Array  # type: ignore[assignment]
    sketch: optax.Updates
    gradient_sum: optax.Updates | None
    anchor: optax.Params | None


def _unless_zero(name: str, penalty: Scalar) -> Scalar | None:
    checks.at_least(name, penalty, 0)
    return penalty if checks.is_traced(penalty) or penalty != 0 else None


def sketched(
    rule: UpdateRule,
    learning_rate: optax.ScalarOrSchedule,
    sketch_size: int,
    delta: Scalar,
    compensate: bool,
    decay: Scalar | None,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """ADA-FD with this rule for its step. The other arguments are those of `ada_fd`."""
    sketch_size = checks.static_int("sketch_size", sketch_size, 2)
    checks.number_or_schedule("learning_rate", learning_rate)
    checks.positive("delta", delta)
    if decay is not None:
        checks.decay_rate("decay", decay)
    penalties, dual = (_unless_zero("l1", l1), _unless_zero("l2", l2)), rule == "dual averaging"

    def slots(shape: tuple[int, ...]) -> int:
        return min(sketch_size, math.prod(shape) + 1)

    def empty_sketch(path: trees.Path, zeros: jax.Array) -> jax.Array:
        if (rows := slots(zeros.shape)) > MAX_ROWS:
            raise ValueError(
                f"`sketch_size` is {sketch_size}, which gives '{trees.name_of(path)}' a sketch of "
                f"{rows} rows and {rows * zeros.nbytes / 1e9:.1f} GB. The limit is {MAX_ROWS} rows, since every step "
                "takes an SVD of that order."
            )
        return trees.zeros_with_slots(zeros, rows)

    def init(params: optax.Params) -> AdaFDState:
        sketch = trees.map_by_path(empty_sketch, trees.zeros_like(params))
        sums = [trees.zeros_like(params) if dual else None for _ in range(2)]
        return AdaFDState(jnp.zeros((), jnp.int32), sketch, *sums)

    def job(path: trees.Path, inputs: Inputs, numbers: Numbers) -> jobs.Job[tuple[jax.Array, Kept]]:
        sketch = inputs.kept.sketch
        if sketch.shape[-1] != slots(sketch.shape[:-1]):
            raise ValueError(
                f"The sketch of '{trees.name_of(path)}' has {sketch.shape[-1]} rows, but `sketch_size` is "
                f"{sketch_size}. Use the size that the state was made with."
            )
        most_in_a_loop = max(1, min(jobs.MOST_IN_A_LOOP, _LOOP_BYTES // sketch.nbytes))
        return jobs.Job(Step(rule, bool(compensate)), inputs, numbers, most_in_a_loop)

    def update(
        updates: optax.Updates, state: AdaFDState, params: optax.Params | None
    ) -> tuple[optax.Updates, AdaFDState]:
        if not isinstance(state, AdaFDState):
            raise ValueError("`state` is not this optimizer's. Start from its init(params), or restore into that.")
        if params is None:
            if dual:
                raise ValueError("`update` needs `params` for dual averaging.")
            checks.zero_without_params("l1", l1)
            checks.zero_without_params("l2", l2)
        needs_params = dual or any(penalty is not None for penalty in penalties)
        count = jnp.asarray(optax.safe_increment(state.count))
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        numbers = Numbers(count, rate, delta, decay, *penalties)

        # Flatten everything into lists with one entry a leaf.
        items, structure = jax.tree.flatten_with_path(state.sketch)
        results, leaf_params, sums, anchors = (
            trees.entries_at(structure, tree)
            for tree in (updates, params if needs_params else None, state.gradient_sum, state.anchor)
        )
        sketches = [sketch for _, sketch in items]

        # Step every leaf. One that is empty, or whose gradient is None, is left as it is.
        steps = {}
        for index, (keys, sketch) in enumerate(items):
            if results[index] is not None:
                gradient = trees.gradient_like(trees.path_of(keys), results[index], sketch.shape[:-1])
                inputs = Inputs(gradient, leaf_params[index], Kept(sketch, sums[index], anchors[index]))
                if gradient.size:
                    steps[index] = job(trees.path_of(keys), inputs, numbers)
        for index, (step, kept) in jobs.run_all(steps).items():
            results[index] = step.astype(jnp.result_type(results[index]))
            sketches[index], sums[index], anchors[index] = kept

        gradient_sum, anchor = (jax.tree.unflatten(structure, own) if dual else None for own in (sums, anchors))
        new_state = AdaFDState(count, jax.tree.unflatten(structure, sketches), gradient_sum, anchor)
        return jax.tree.unflatten(structure, results), new_state

    return named_stage("ada_fd", init, update)
