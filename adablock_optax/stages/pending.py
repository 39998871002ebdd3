"""The value that stands for an update between `block_moments` and `precondition`."""

import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np

from adablock_optax.encoding import Coded
from adablock_optax.partitions.layouts import Layout
from adablock_optax.trees import name_of, path_of


class PendingUpdateError(TypeError, AttributeError):
    """A pending update was used as an array."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pending:
    """A solve that is yet to run. Stages amend it, so that one solve runs whatever the chain.

    It is an opaque leaf. As a pytree node, a misplaced Optax stage would map over its arrays without complaint.

    Attributes:
        direction: m̂ is `gain * direction`. The gain is applied after the solve, which saves a pass over m.
        gain: See `direction`.
        moment: V, packed or in codes. V̂ is `scale` times it.
        scale: See `moment`.
        layout: The leaf's blocks.
        update_dtype: The gradient's dtype.
        bounds: The limits of the preconditioner's eigenvalues, if any.
        selected: Whether the leaf gets the block update this step. None means always.
    """

    direction: jax.Array
    gain: jax.Array
    moment: jax.Array | Coded
    scale: jax.Array
    layout: Layout
    update_dtype: np.dtype
    bounds: tuple[jax.Array, jax.Array] | None = None
    selected: jax.Array | None = None

    def __repr__(self) -> str:
        return f"<pending update of shape {self.layout.shape}: add precondition() first>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PendingUpdateError(
            "This update is still pending: add precondition() first. Only clip_spectrum and random_layer_mask can "
            "stand between block_moments and precondition, and wrappers such as jit go around them all."
        )

    __getattr__ = __array__ = __getitem__ = __float__ = __bool__ = __neg__ = __abs__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


# JAX's own errors print only the type's name.
Pending.__name__ = Pending.__qualname__ = "PendingUpdate (add precondition() first)"


def check_pending(stage: str, updates: Any) -> None:
    """Raises unless every leaf is pending."""
    for keys, leaf in jax.tree.leaves_with_path(updates):
        if not isinstance(leaf, Pending):
            raise TypeError(
                f"{stage} got a plain update for '{name_of(path_of(keys))}'. It needs block_moments earlier in the "
                "chain, with no precondition between them."
            )


def check_solved(stage: str, updates: Any) -> None:
    """Raises if any leaf is pending."""
    for keys, leaf in jax.tree.leaves_with_path(updates):
        if isinstance(leaf, Pending):
            raise PendingUpdateError(
                f"{stage} got a pending update for '{name_of(path_of(keys))}': add precondition() first."
            )
