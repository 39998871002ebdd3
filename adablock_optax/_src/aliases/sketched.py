"""ADA-FD: full-matrix AdaGrad from a sketch."""

# ruff: noqa: D417 (`alias` adds the shared arguments.)

import optax

from adablock_optax._src.aliases.arguments import Rate, alias
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.sketch.ada_fd import sketched


@alias()
def scale_by_ada_fd(
    sketch_size: int = 20, delta: Scalar = 1.0, *, compensate: bool = False, decay: Scalar | None = None
) -> optax.GradientTransformationExtraArgs:
    """Rescales updates as ADA-FD does, with no learning rate and no change of sign.

    Each leaf keeps a Frequent Directions sketch S: a few rows for which SᵀS is near the sum of g gᵀ over all its
    gradients.

        H = delta I + (SᵀS)^½
        update = H⁻¹ g

    Examples:
        >>> tx, params = ab.scale_by_ada_fd(delta=5.0), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [0.3, 0.4]

    References:
        Wan, Wei and Zhang, "Efficient Adaptive Online Learning via Frequent Directions", IJCAI 2018.
        `compensate` is from Feinberg et al., "Sketchy", 2023.
    """
    return sketched("scale", 1.0, sketch_size, delta, compensate, decay)


@alias()
def ada_fd(
    learning_rate: Rate,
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
        l1: The weight of a penalty that gives exact zeros. It costs a few τ × τ Gram matrices a step. Unless it is 0,
            `update` needs the parameters.
        l2: The weight of a penalty that shrinks the parameters toward 0. Unless it is 0, `update` needs them too.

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
    return sketched("mirror descent", learning_rate, sketch_size, delta, compensate, decay, l1, l2)


@alias()
def ada_fd_dual_averaging(
    learning_rate: Rate,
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
        l1: The weight of a penalty that gives exact zeros. It costs a few τ × τ Gram matrices a step.
        l2: The weight of a penalty that shrinks the parameters toward 0.

    Examples:
        >>> tx, params = ab.ada_fd_dual_averaging(1.0, delta=5.0), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> [round(float(x), 2) for x in updates]
        [-0.3, -0.4]

    References:
        Wan, Wei and Zhang, "Efficient Adaptive Online Learning via Frequent Directions", IJCAI 2018.
        `compensate` is from Feinberg et al., "Sketchy", 2023.
    """
    return sketched("dual averaging", learning_rate, sketch_size, delta, compensate, decay, l1, l2)
