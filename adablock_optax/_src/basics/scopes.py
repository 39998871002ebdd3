"""The context in which the library's own code is traced."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import optax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def standard_promotion(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets `function` broadcast and promote as NumPy does, even where the user has told JAX to forbid that.

    Entry points need it, and so does whatever JAX traces later on, such as a derivative rule.
    """

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return wrapped


def named_stage(
    name: str, init: optax.TransformInitFn, update: Callable[..., tuple[optax.Updates, optax.OptState]]
) -> optax.GradientTransformationExtraArgs:
    """The transformation whose `update` runs under `jax.named_scope(name)`, which profilers show."""

    @standard_promotion
    def scoped_update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra_args: object
    ) -> tuple[optax.Updates, optax.OptState]:
        with jax.named_scope(name):
            return update(updates, state, params)

    return optax.GradientTransformationExtraArgs(init, scoped_update)
