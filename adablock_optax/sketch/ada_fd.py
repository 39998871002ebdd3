"""The ADA-FD optimizers."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax import checks, jobs, sharding, trees
from adablock_optax.checks import Scalar
from adablock_optax.scopes import named_stage
from adablock_optax.sketch import directions, prox

UpdateRule = Literal["scale", "mirror descent", "dual averaging"]

MAX_ROWS = 4096
_LOOP_BYTES = 2**28
"""Leaves that share a loop have their new sketches copied out of it, so this bounds the temporary memory."""


class AdaFDState(NamedTuple):
    """The state of the ADA-FD optimizers.

    Attributes:
        count: Steps so far.
        sketch: Each leaf is shaped `param.shape + (τ,)`. All slots but the last are the rows of S. The last, whose
            row is always zero, holds √Δ in every coordinate. `diagnostics` reads it.
        gradient_sum: For dual averaging, the sum of all gradients. Otherwise None.
        anchor: For dual averaging, the parameters at the first step. Otherwise None.
    """

    count: jax.Array  # type: ignore[assignment]
    sketch: optax.Updates
    gradient_sum: optax.Updates | None
    anchor: optax.Params | None


class _Numbers(NamedTuple):
    steps: Any
    rate: Any
    delta: Any
    decay: Any
    l1: Any
    l2: Any


@dataclasses.dataclass(frozen=True)
class _Step:
    """From one leaf's `(gradient, param, sketch, gradient_sum, anchor)` to its update and the last three."""

    rule: UpdateRule
    compensate: bool

    def __call__(self, arrays: tuple[Any, ...], numbers: _Numbers) -> tuple[Any, ...]:
        gradient, param, sketch, *sums = arrays
        dtype = trees.state_dtype(sketch.dtype)
        # On an Explicit mesh, the sum is sharded wherever the gradient or the state is.
        arrays = gradient.astype(dtype) + jnp.zeros_like(sketch[..., 0], dtype), param, sketch, *sums
        return sharding.with_auto_axes(self._step, *jax.tree.map(lambda x: jnp.asarray(x, dtype), (arrays, numbers)))

    def _step(self, arrays: tuple[Any, ...], numbers: _Numbers) -> tuple[Any, ...]:
        gradient, param, sketch, total, anchor = arrays
        dual = self.rule == "dual averaging"
        slope = total + gradient if dual else gradient
        sketch, metric = directions.absorb(sketch, gradient, slope, numbers.delta, numbers.decay, self.compensate)
        if self.rule == "scale":
            return prox.solve(metric, gradient), sketch, None, None
        weight = numbers.rate * numbers.steps if dual else numbers.rate
        penalties = [None if x is None else weight * x for x in (numbers.l1, numbers.l2)]
        if not dual:
            return prox.step(metric, param, numbers.rate * gradient, *penalties), sketch, None, None
        anchor = jnp.where(numbers.steps == 1, param, anchor)
        return anchor - param + prox.step(metric, anchor, numbers.rate * slope, *penalties), sketch, slope, anchor


def _unless_zero(name: str, penalty: Scalar) -> Scalar | None:
    checks.at_least(name, penalty, 0)
    return penalty if checks.is_traced(penalty) or penalty != 0 else None


def _ada_fd(
    rule: UpdateRule,
    learning_rate: optax.ScalarOrSchedule,
    sketch_size: int,
    delta: Scalar,
    compensate: bool,
    decay: Scalar | None,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
) -> optax.GradientTransformationExtraArgs:
    sketch_size = checks.static_int("sketch_size", sketch_size, 2)
    checks.positive("delta", delta)
    if decay is not None:
        checks.decay_rate("decay", decay)
    penalties, dual = (_unless_zero("l1", l1), _unless_zero("l2", l2)), rule == "dual averaging"

    def slots(shape: tuple[int, ...]) -> int:
        return min(sketch_size, math.prod(shape) + 1)

    def empty_sketch(keys: jax.tree_util.KeyPath, zeros: jax.Array) -> jax.Array:
        if (rows := slots(zeros.shape)) > MAX_ROWS:
            raise ValueError(
                f"`sketch_size` is {sketch_size}, which gives '{trees.name_of(trees.path_of(keys))}' a sketch of "
                f"{rows} rows and {rows * zeros.nbytes / 1e9:.1f} GB. The limit is {MAX_ROWS} rows, since every step "
                "takes an SVD of that order."
            )
        return trees.zeros_with_slots(zeros, rows)

    def init(params: optax.Params) -> AdaFDState:
        sketch = jax.tree.map_with_path(empty_sketch, trees.zeros_like(params))
        sums = [trees.zeros_like(params) if dual else None for _ in range(2)]
        return AdaFDState(jnp.zeros((), jnp.int32), sketch, *sums)

    def update(
        updates: optax.Updates, state: AdaFDState, params: optax.Params | None
    ) -> tuple[optax.Updates, AdaFDState]:
        needs_params = dual or any(penalty is not None for penalty in penalties)
        if needs_params and params is None:
            raise ValueError("`update` needs `params` for dual averaging, and when `l1` or `l2` is not known to be 0.")
        count = jnp.asarray(optax.safe_increment(state.count))
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        numbers = _Numbers(count, rate, delta, decay, *penalties)

        def job(path: trees.Path, sketch: jax.Array, gradient: Any, param: Any, *sums: Any) -> tuple[jobs.Job | None]:
            if gradient is None:
                return (None,)
            gradient = trees.gradient_like(path, gradient, sketch.shape[:-1])
            if sketch.shape[-1] != slots(gradient.shape):
                raise ValueError(
                    f"The sketch of '{trees.name_of(path)}' has {sketch.shape[-1]} rows, but `sketch_size` is "
                    f"{sketch_size}. Use the size that the state was made with."
                )
            if gradient.size == 0:
                return (None,)
            most_in_a_loop = max(1, min(jobs.MOST_IN_A_LOOP, _LOOP_BYTES // sketch.nbytes))
            return (jobs.Job(_Step(rule, bool(compensate)), (gradient, param, sketch, *sums), numbers, most_in_a_loop),)

        def finish(path: trees.Path, sketch: jax.Array, gradient: Any, found: Any, *sums: Any) -> tuple[Any, ...]:
            if found is None:
                return gradient, sketch, *sums
            result, *kept = found
            return result.astype(jnp.result_type(gradient)), *kept

        old_sums = state.gradient_sum, state.anchor
        (leaf_jobs,) = trees.map_to_several(1, job, state.sketch, updates, params if needs_params else None, *old_sums)
        results, sketch, *sums = trees.map_to_several(
            4, finish, state.sketch, updates, jobs.run_all(leaf_jobs), *old_sums
        )
        return results, AdaFDState(count, sketch, *(sums if dual else (None, None)))

    return named_stage("ada_fd", init, update)


def scale_by_ada_fd(
    sketch_size: int = 20, delta: Scalar = 1.0, *, compensate: bool = False, decay: Scalar | None = None
) -> optax.GradientTransformationExtraArgs:
    """H⁻¹g, with the H of `ada_fd`: no learning rate and no change of sign."""
    return _ada_fd("scale", 1.0, sketch_size, delta, compensate, decay)


def ada_fd(
    learning_rate: optax.ScalarOrSchedule,
    sketch_size: int = 20,
    delta: Scalar = 1.0,
    *,
    compensate: bool = False,
    decay: Scalar | None = None,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Full-matrix AdaGrad from a Frequent Directions sketch S of each leaf's gradients, by mirror descent.

        H = delta I + (SᵀS)^½
        x' = argmin  learning_rate (⟨g, x'⟩ + l1 ‖x'‖₁ + l2 ‖x'‖²/2) + ½ ‖x' - x‖²_H

    With no penalty, that is `x - learning_rate H⁻¹g`. It equals full-matrix AdaGrad while the gradients span fewer
    than `sketch_size` directions. Wrap it in `optax.flatten` for one sketch of the whole model.

    Args:
        learning_rate: A number or a schedule.
        sketch_size: τ, the floats kept for each weight. A leaf of d weights keeps at most d + 1, and more than
            4,096 are refused.
        delta: A hyperparameter to tune, unlike Adam's eps: outside the sketch, the step is `learning_rate / delta`
            times the gradient. In float32, H's eigenvalues are kept above a thousandth of the smallest one along which
            the gradient is more than rounding noise.
        compensate: Whether to use H = (SᵀS + (Δ + delta²) I)^½, where Δ is what the sketch has dropped from each
            direction. It is far less sensitive to `delta`.
        decay: If given, SᵀS and Δ are multiplied by it before each step, which suits networks.
        l1: Gives exact zeros. The prox is in H's norm, and costs a few τ × τ Gram matrices a step.
        l2: Shrinks toward 0, also in H's norm.

    Example:
        >>> tx = ab.ada_fd(1.0, l1=1.0)
        >>> params = jnp.array([0.1, 2.0])
        >>> updates, _ = tx.update(jnp.array([0.0, 3.0]), tx.init(params), params)
        >>> [round(float(x), 3) for x in optax.apply_updates(params, updates)]
        [0.0, 1.0]

    References:
        Wan, Wei and Zhang, "Efficient Adaptive Online Learning via Frequent Directions", IJCAI 2018.
        `compensate` is from Feinberg et al., "Sketchy", 2023.
    """
    return _ada_fd("mirror descent", learning_rate, sketch_size, delta, compensate, decay, l1, l2)


def ada_fd_dual_averaging(
    learning_rate: optax.ScalarOrSchedule,
    sketch_size: int = 20,
    delta: Scalar = 1.0,
    *,
    compensate: bool = False,
    decay: Scalar | None = None,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """`ada_fd` by dual averaging. At step t, with x₁ the parameters at the first step:

        x' = argmin  learning_rate (⟨Σg, x'⟩ + t l1 ‖x'‖₁ + t l2 ‖x'‖²/2) + ½ ‖x' - x₁‖²_H

    The update is x' - x, so it needs the parameters, and nothing later in a chain should rescale it. It keeps two
    more floats a weight.
    """  # noqa: D415
    return _ada_fd("dual averaging", learning_rate, sketch_size, delta, compensate, decay, l1, l2)
