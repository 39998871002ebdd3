"""Moves a running job's state to another optimizer."""

from adablock_optax._src.switching.adam import from_adam, to_adam
from adablock_optax._src.switching.migration import migrate

__all__ = ["from_adam", "migrate", "to_adam"]
