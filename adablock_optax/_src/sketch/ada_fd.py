"""The ADA-FD optimizers."""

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
        sketch: Each leaf is shaped `param.shape + (τ,)`. All slots but the last are the rows of S. The last, whose
            row is always zero, holds √Δ in every coordinate. `diagnostics` reads it.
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
        needs_params = dual or any(penalty is not None for penalty in penalties)
        if needs_params and params is None:
            raise ValueError("`update` needs `params` for dual averaging, and when `l1` or `l2` is not known to be 0.")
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


def scale_by_ada_fd(
    sketch_size: int = 20, delta: Scalar = 1.0, *, compensate: bool = False, decay: Scalar | None = None
) -> optax.GradientTransformationExtraArgs:
    """Rescales updates as ADA-FD does, with no learning rate and no change of sign.

    Each leaf keeps a Frequent Directions sketch S: a few rows for which SᵀS is near the sum of g gᵀ over all its
    gradients.

        H = delta I + (SᵀS)^½
        update = H⁻¹ g

    Args:
        sketch_size: τ, the floats kept for each weight. A leaf of d weights keeps at most d + 1, and more than 4,096
            are refused.
        delta: A hyperparameter to tune, unlike Adam's eps: outside the sketch, the gradient is divided by it. In
            float32, H's eigenvalues are also kept above a thousandth of the smallest one along which the gradient is
            more than rounding noise.
        compensate: Whether to use H = (SᵀS + (Δ + delta²) I)^½, where Δ is what the sketch has dropped from each
            direction. It is far less sensitive to `delta`.
        decay: If given, SᵀS and Δ are multiplied by it before each step, which suits networks.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx, params = ab.scale_by_ada_fd(delta=5.0), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [0.3, 0.4]

    References:
        Wan, Wei and Zhang, "Efficient Adaptive Online Learning via Frequent Directions", IJCAI 2018.
        `compensate` is from Feinberg et al., "Sketchy", 2023.
    """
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
    """Full-matrix AdaGrad from a sketch of each leaf's gradients, by mirror descent.

    Each leaf keeps a Frequent Directions sketch S: a few rows for which SᵀS is near the sum of g gᵀ over all its
    gradients.

        H = delta I + (SᵀS)^½
        x' = argmin  learning_rate (⟨g, x'⟩ + l1 ‖x'‖₁ + l2 ‖x'‖²/2) + ½ ‖x' - x‖²_H

    With no penalty, that is `x - learning_rate H⁻¹g`. It equals full-matrix AdaGrad while the gradients span fewer
    than `sketch_size` directions. Wrap it in `optax.flatten` for one sketch of the whole model.

    Args:
        learning_rate: A number, or a schedule of the step count.
        sketch_size: τ, the floats kept for each weight. A leaf of d weights keeps at most d + 1, and more than 4,096
            are refused.
        delta: A hyperparameter to tune, unlike Adam's eps: outside the sketch, the gradient is divided by it. In
            float32, H's eigenvalues are also kept above a thousandth of the smallest one along which the gradient is
            more than rounding noise.
        compensate: Whether to use H = (SᵀS + (Δ + delta²) I)^½, where Δ is what the sketch has dropped from each
            direction. It is far less sensitive to `delta`.
        decay: If given, SᵀS and Δ are multiplied by it before each step, which suits networks.
        l1: The weight of a penalty that gives exact zeros. It costs a few τ × τ Gram matrices a step. Unless it is 0,
            `update` needs the parameters.
        l2: The weight of a penalty that shrinks the parameters toward 0. Unless it is 0, `update` needs them too.

    Returns:
        An Optax gradient transformation.

    Examples:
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
    """Full-matrix AdaGrad from a sketch of each leaf's gradients, by dual averaging.

    Each leaf keeps a Frequent Directions sketch S: a few rows for which SᵀS is near the sum of g gᵀ over all its
    gradients. At step t, with x₁ the parameters at the first step:

        H = delta I + (SᵀS)^½
        x' = argmin  learning_rate (⟨Σg, x'⟩ + t l1 ‖x'‖₁ + t l2 ‖x'‖²/2) + ½ ‖x' - x₁‖²_H

    The update is x' - x, so it always needs the parameters, and nothing later in a chain should rescale it. It keeps
    two floats a weight beside the sketch.

    Args:
        learning_rate: A number, or a schedule of the step count.
        sketch_size: τ, the floats kept for each weight. A leaf of d weights keeps at most d + 1, and more than 4,096
            are refused.
        delta: A hyperparameter to tune, unlike Adam's eps: outside the sketch, the gradient is divided by it. In
            float32, H's eigenvalues are also kept above a thousandth of the smallest one along which the gradient is
            more than rounding noise.
        compensate: Whether to use H = (SᵀS + (Δ + delta²) I)^½, where Δ is what the sketch has dropped from each
            direction. It is far less sensitive to `delta`.
        decay: If given, SᵀS and Δ are multiplied by it before each step, which suits networks.
        l1: The weight of a penalty that gives exact zeros. It costs a few τ × τ Gram matrices a step.
        l2: The weight of a penalty that shrinks the parameters toward 0.

    Returns:
        An Optax gradient transformation.

    Examples:
        >>> tx, params = ab.ada_fd_dual_averaging(1.0, delta=5.0), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.3, -0.4]

    References:
        Wan, Wei and Zhang, "Efficient Adaptive Online Learning via Frequent Directions", IJCAI 2018.
        `compensate` is from Feinberg et al., "Sketchy", 2023.
    """
    return _ada_fd("dual averaging", learning_rate, sketch_size, delta, compensate, decay, l1, l2)
