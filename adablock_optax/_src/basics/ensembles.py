"""Keeps a conditional whole under `vmap`, which would otherwise run both of its branches."""

from collections.abc import Sequence

import jax


@jax.custom_batching.custom_vmap
def for_any_member(flag: jax.Array) -> jax.Array:
    """The flag. Under `vmap` it is one flag for the whole batch."""
    return flag


@for_any_member.def_vmap
def _over_the_batch(size: int, is_batched: Sequence[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return for_any_member(flags.any()), False
