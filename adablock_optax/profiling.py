"""Names a stage's operations, so that a profiler's trace shows which stage they belong to."""

from collections.abc import Callable
from typing import Any

import jax
import optax


def named_stage(
    name: str, init: Callable[..., Any], update: Callable[..., Any]
) -> optax.GradientTransformationExtraArgs:
    """The transformation whose `update` runs under `jax.named_scope(name)`."""

    def scoped_update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        with jax.named_scope(name):
            return update(updates, state, params)

    return optax.GradientTransformationExtraArgs(init, scoped_update)
