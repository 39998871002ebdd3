"""Optax's L-BFGS with its line search, in the form that the training loop takes."""

from collections.abc import Callable
from typing import Any

import jax
import optax


def loss_function(model: Any, variables: Any, batch: Any, key: jax.Array) -> dict[str, Any]:
    """The `value_fn` argument of `lbfgs`."""
    return {"value_fn": lambda params: model.apply({"params": params}, batch, True)["loss"]}


def lbfgs(unused_schedule: optax.Schedule, pairs: int = 100) -> optax.GradientTransformationExtraArgs:
    """It takes its gradient from its last line search, so the compiler drops the one that the loop computes."""
    inner = optax.lbfgs(memory_size=pairs)

    def update(unused: Any, state: Any, params: Any, value_fn: Callable[[Any], jax.Array]) -> tuple[Any, Any]:
        value, gradients = optax.value_and_grad_from_state(value_fn)(params, state=state)
        return inner.update(gradients, state, params, value=value, grad=gradients, value_fn=value_fn)

    return optax.GradientTransformationExtraArgs(inner.init, update)
