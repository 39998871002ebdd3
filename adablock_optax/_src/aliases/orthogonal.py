"""AdaBlock followed by Muon's orthogonalization."""

# ruff: noqa: D417 (`alias` adds the shared arguments.)

from typing import Unpack

import optax

from adablock_optax._src.aliases.arguments import AdamOptions, Rate, alias
from adablock_optax._src.aliases.chain import axes_in, optimizer
from adablock_optax._src.axes.muon import DimensionNumbers
from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.stages.orthogonalize import orthogonalize
from adablock_optax._src.stages.slow_momentum import add_slow_momentum


@alias(weight_decay=0.0, nesterov=True)
def adablock_muon(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    muon_weight_dimension_numbers: DimensionNumbers = None,
    consistent_rms: Scalar = 0.2,
    exact_rms: bool = False,
    slow_decay: Scalar | None = None,
    **shared: Unpack[AdamOptions],
) -> optax.GradientTransformationExtraArgs:
    """AdaBlock whose update of each matrix is then orthogonalized, as in Muon.

    The weights are split into small blocks, and each keeps Adam's first moment m and a matrix V, the average of g gᵀ.
    With u the blocks' updates `(V̂^½ + eps I)⁻¹ m̂` put back together, each weight matrix W takes the step

        W = W - learning_rate (consistent_rms √(W's longer side) orthogonalize(u) + weight_decay W).

    Other leaves use u as it is. Without `slow_decay`, the state is `block_size // 2 + 2` floats a weight.

    Args:
        axes: From `trace_axes`. Blocks then run along each matrix's inputs, and every matrix but the output layer is
            orthogonalized, each layer of a stack apart. `partition` and `muon_weight_dimension_numbers` each override
            their half of that.
        muon_weight_dimension_numbers: As in `optax.contrib.muon`: a pytree prefix of `MuonDimensionNumbers`, with None
            for leaves to pass over, or a function from the updates to one. Without it or `axes`, every leaf of rank 2
            is orthogonalized. It is usual to pass over embeddings and the output layer. A function needs `static_args`
            under `optax.inject_hyperparams`.
        consistent_rms: The root mean square of an orthogonalized update, roughly. At 0.2, AdamW's rates carry over.
        exact_rms: Whether each orthogonalized update is then scaled to exactly `consistent_rms`.
        slow_decay: With a value such as 0.985, a long moving average of the updates is added to each, before the
            orthogonalization. That keeps one more float a weight. Lower `b1` to about 0.5 with it.

    Examples:
        >>> matrices = {"hidden": optax.contrib.MuonDimensionNumbers(), "head": None}
        >>> tx = ab.adablock_muon(1e-2, block_size=32, muon_weight_dimension_numbers=matrices)

    References:
        Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
        AISTATS 2022.
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """
    stages = []
    if slow_decay is not None:  # Otherwise the chain and its state have no place for a slow momentum.
        checks.decay_rate("slow_decay", slow_decay)
        stages.append(add_slow_momentum(slow_decay))
    numbers = muon_weight_dimension_numbers
    stages.append(orthogonalize(numbers, axes=axes_in(shared), consistent_rms=consistent_rms, exact_rms=exact_rms))
    return optimizer(learning_rate, b1, b2, eps, after_solve=stages, **shared)
