"""Checks of arguments, with errors that name them."""

import math
import numbers

import jax
import numpy as np

from adablock_optax._src.basics.ensembles import for_any_member
from adablock_optax._src.basics.messages import shown

Scalar = float | jax.Array
"""A hyperparameter: a number, or the array that `optax.inject_hyperparams` passes."""


def is_traced(value: object) -> bool:
    """Whether the value is unknown until the compiled function runs."""
    return isinstance(value, jax.core.Tracer)


def static_int(name: str, value: object, minimum: float = -math.inf) -> int:
    """Returns an integer that fixes a shape."""
    if isinstance(value, jax.Array):
        raise TypeError(
            f"`{name}` fixes a shape, so it must be a Python int, not an array. Under "
            f"optax.inject_hyperparams, pass static_args=({name!r},)."
        )
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an int, got {shown(value)}.")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, got {value}.")
    return int(value)


def float_dtype(name: str, value: jax.typing.DTypeLike) -> np.dtype:
    """Returns a real floating dtype."""
    try:
        dtype = np.dtype(value)
    except TypeError:
        dtype = None
    if value is None or dtype is None or not jax.dtypes.issubdtype(dtype, np.floating):
        raise TypeError(f"`{name}` must be a floating dtype, got {shown(value)}.")
    return dtype


def _known_number(name: str, value: object) -> float | None:
    if not isinstance(value, numbers.Real | np.ndarray | np.generic | jax.Array) or np.ndim(value):  # type: ignore[arg-type]
        raise TypeError(f"`{name}` must be a number, got {shown(value)}.")
    return None if is_traced(value) else float(value)


def at_least(name: str, value: object, minimum: float) -> None:
    """Checks `value >= minimum`, unless the value is traced."""
    number = _known_number(name, value)
    if number is not None and not number >= minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, got {value}.")


def whole_number(name: str, value: object, minimum: int) -> None:
    """Checks that the value is whole and at least `minimum`, unless it is traced."""
    number = _known_number(name, value)
    if number is not None and not (number >= minimum and number.is_integer()):
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, got {value}.")


def positive(name: str, value: object) -> None:
    """Checks `0 < value < inf`, unless the value is traced."""
    number = _known_number(name, value)
    if number is not None and not 0 < number < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, got {value}.")


def number_or_schedule(name: str, value: object) -> None:
    """Refuses what is neither, such as the text "1e-4" that a YAML file gives."""
    if not (callable(value) or isinstance(value, numbers.Real) or hasattr(value, "dtype")):
        raise TypeError(f"`{name}` must be a number or a schedule, got {shown(value)}.")


def zero_without_params(name: str, value: Scalar) -> None:
    """Checks that a decay or a penalty is 0, for an `update` that was given no parameters.

    `optax.inject_hyperparams` makes even a default of 0 a traced value. That is checked when the step runs.
    """

    def refuse() -> None:
        raise ValueError(f"`update` needs `params`, since `{name}` is not 0.")

    if is_traced(value):
        jax.lax.cond(for_any_member(jax.numpy.any(value != 0)), lambda: jax.debug.callback(refuse), lambda: None)
    elif np.any(value):
        refuse()


def decay_rate(name: str, value: object) -> None:
    """Checks `0 <= value < 1`, unless the value is traced."""
    number = _known_number(name, value)
    if number is None or 0 <= number < 1:
        return
    message = f"`{name}` must be in [0, 1), got {value}."
    if isinstance(value, jax.Array) and value.dtype.itemsize < 4:
        message += f" It was rounded to {value.dtype}: give optax.inject_hyperparams hyperparam_dtype=jnp.float32."
    raise ValueError(message)
