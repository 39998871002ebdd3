"""Arithmetic that stays finite at 0, and so does its derivative."""

from typing import Any

import jax
import jax.numpy as jnp


def ratio(numerator: Any, denominator: Any) -> jax.Array:
    """The quotient, or 0 where the denominator is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def hypot(a: Any, b: Any) -> jax.Array:
    """√(a² + b²) of two numbers that are not negative, with no overflow."""
    unit = jax.lax.stop_gradient(jnp.maximum(a, b))
    return unit * jnp.sqrt(ratio(a, unit) ** 2 + ratio(b, unit) ** 2 + (unit == 0))


def nan_unless(valid: jax.Array, value: Any) -> jax.Array:
    """The value, or NaN. No NaN exists while all is valid, where one would trip `jax.debug_nans`."""
    return value * jnp.sqrt(jnp.where(valid, 1, -1).astype(jnp.result_type(value, float)))
