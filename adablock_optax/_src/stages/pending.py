"""The value that stands for an update between `block_moments` and `precondition`."""

import dataclasses
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.trees import name_of, path_of
from adablock_optax._src.partitions.layouts import Layout
from adablock_optax._src.storage.encoding import Coded

Bounds = tuple[Scalar, Scalar]


def narrowed(bounds: Bounds | None, lower: Scalar, upper: Scalar) -> Bounds:
    """The bounds that clip as `bounds` and then `lower` and `upper` would."""
    if bounds is None:
        return lower, upper
    return jnp.clip(bounds[0], lower, upper), jnp.clip(bounds[1], lower, upper)


class PendingUpdateError(TypeError, AttributeError):
    """A pending update was used as an array."""


class _PendingType(type):
    """Where `jit` refuses an argument, it shows only the argument's type. So the type says what to do."""

    def __repr__(cls) -> str:
        return "<class 'Pending': add precondition() first>"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pending(metaclass=_PendingType):
    """One leaf's update between `block_moments` and `precondition`: a solve that is yet to run.

    A stage in between amends it with `dataclasses.replace`, so that one solve runs whatever the chain. To JAX it is a
    single leaf, and it refuses arithmetic. So an ordinary Optax stage that is put there by mistake raises an error.

    Attributes:
        direction: The vector to precondition, shaped like the leaf. m̂ is `gain * direction`.
        gain: A scalar that multiplies the result of the solve.
        moment: V, in the form in which the state holds it.
        scale: A scalar. V̂ is `scale` times V.
        layout: The leaf's blocks. `layout.shape` is the leaf's shape, and `layout.size` its largest block's size.
        update_dtype: The gradient's dtype, which the update will have.
        bounds: The least and the greatest eigenvalue that the preconditioner may have, or None.
        selected: A boolean scalar. Where it is false, the leaf gets Adam's update in this step. None counts as true.
        reach: A scalar. A block's solution is cut back to this length, or to that of Adam's if that is longer.
        shrinkage: A scalar. The solve lowers V's correlations by this share.
        same_blocks: A boolean scalar. Where it is false, the state was made with other blocks, and whatever a later
            stage has kept about them is void. None counts as true.

    Examples:
        >>> moments, gradient = ab.block_moments(partition=ab.Full()), jnp.array([3.0, 4.0])
        >>> pending, _ = moments.update(gradient, moments.init(gradient))
        >>> update, _ = ab.precondition().update(pending.clipped(0.0, 0.1), ab.PreconditionState(None))
        >>> [round(float(x), 2) for x in update]
        [0.3, 0.4]
    """

    direction: jax.Array
    gain: jax.Array
    moment: jax.Array | Coded
    scale: jax.Array
    layout: Layout
    update_dtype: np.dtype
    bounds: Bounds | None = None
    selected: jax.Array | None = None
    reach: jax.Array | None = None
    shrinkage: Scalar | None = None
    same_blocks: jax.Array | None = None

    def clipped(self, lower: Scalar, upper: Scalar) -> "Pending":
        """The same update, with the preconditioner's eigenvalues clipped to these bounds after any earlier ones."""
        return dataclasses.replace(self, bounds=narrowed(self.bounds, lower, upper))

    def __repr__(self) -> str:
        return f"<pending update of shape {self.layout.shape}: add precondition() first>"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise PendingUpdateError(
            "This update is still pending: add precondition() first. Only stages that amend an ab.Pending, such as "
            "clip_spectrum, can stand between block_moments and precondition. Wrappers such as jit go around them all."
        )

    __getattr__ = __array__ = __getitem__ = __float__ = __bool__ = __neg__ = __abs__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def check_pending(stage: str, updates: optax.Updates) -> None:
    """Raises a TypeError that names the leaf, unless every leaf is a `Pending`. Call it first in a stage of your own.

    Args:
        stage: What the error calls your stage.
        updates: The updates that the stage was given.
    """
    for keys, leaf in jax.tree.leaves_with_path(updates):
        if not isinstance(leaf, Pending):
            raise TypeError(
                f"{stage} got a plain update for '{name_of(path_of(keys))}'. It needs block_moments earlier in the "
                "chain, with no precondition between them."
            )


def check_solved(stage: str, updates: optax.Updates) -> None:
    """Raises if any leaf is pending."""
    for keys, leaf in jax.tree.leaves_with_path(updates):
        if isinstance(leaf, Pending):
            raise PendingUpdateError(
                f"{stage} got a pending update for '{name_of(path_of(keys))}': add precondition() first."
            )
