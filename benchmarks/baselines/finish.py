"""The end of every optimizer that the benchmarks put together from stages."""

from typing import Any

import optax


def finished(schedule: Any, weight_decay: Any, *stages: optax.GradientTransformation) -> optax.GradientTransformation:
    """The stages, which give a direction, and then the weight decay and the learning rate."""
    return optax.chain(*stages, optax.add_decayed_weights(weight_decay), optax.scale_by_learning_rate(schedule))
