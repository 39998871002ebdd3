"""Adam's first moment m, for one leaf."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adablock_optax._src.basics.checks import Scalar

BUILT_UP_ERROR = 0.15
"""A rounded m can be off by about this many of its machine epsilons, over 1 - b1, in no particular direction."""


def bias_correction(rate: Scalar | None, count: jax.Array, wanted: bool) -> jax.Array:
    """The factor that makes up for an average's start at zero. A sum, whose rate is None, needs none."""
    return 1 / (1 - rate**count) if wanted and rate is not None else jnp.array(1.0)


class Moved(NamedTuple):
    """One leaf after a gradient. All are shaped like the leaf.

    Attributes:
        mu: The new m, in the dtype in which it is stored. It is None without momentum.
        direction: What to precondition: m̂ is `FirstMoment.gain` times this.
        sample: The vector whose outer product is added to V.
    """

    mu: jax.Array | None
    direction: jax.Array
    sample: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FirstMoment:
    """The rule for m at one step.

    Attributes:
        b1: The decay of m, or None for no momentum.
        now: This step's bias correction.
        ahead: The next step's bias correction if m̂ looks ahead as Nesterov's does, and otherwise None.
        belief: Whether V tracks g - m in place of g.
    """

    b1: Scalar | None
    now: jax.Array
    ahead: jax.Array | None
    belief: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def at(cls, count: jax.Array, b1: Scalar | None, corrected: bool, nesterov: bool, belief: bool) -> "FirstMoment":
        """The rule at step `count`, which starts at 1."""
        ahead = bias_correction(b1, jnp.asarray(optax.safe_increment(count)), corrected) if nesterov else None
        return cls(b1, bias_correction(b1, count, corrected), ahead, belief)

    @property
    def gain(self) -> Scalar:
        """The bias correction that is left until after the solve. Nesterov's direction has its own built in."""
        return self.now if self.ahead is None else 1.0

    def weights(self) -> tuple[Scalar, Scalar, Scalar]:
        """The direction's weights on the newest gradient and on the one before, and the ratio of each later two."""
        b1 = 0.0 if self.b1 is None else self.b1
        if self.ahead is None:
            return 1 - b1, (1 - b1) * b1, b1
        return (1 - b1) * (b1 * self.ahead + self.now), (1 - b1) * b1**2 * self.ahead, b1

    def shrinkage(self, mu: jax.Array | None, dtype: np.dtype, size: int) -> Scalar | None:
        """The share by which to lower V's correlations, if m is stored in fewer bits than V's `dtype` has.

        m's rounding errors lie in all directions, and the solve enlarges most those that the gradients have hardly
        taken. This gives every direction about as much variance as the errors have, once they have built up.
        """
        if self.b1 is None or mu is None or mu.dtype.itemsize >= dtype.itemsize:
            return None
        noise = size * (BUILT_UP_ERROR * float(jnp.finfo(mu.dtype).eps) / (1 - self.b1)) ** 2
        return noise / (1 + noise)

    def move(self, mu: jax.Array | None, gradient: jax.Array, rescaling: Scalar) -> Moved:
        """Multiplies m by `rescaling`, and adds a gradient to it. The arithmetic is in the gradient's dtype."""
        b1, dtype = self.b1, gradient.dtype
        if b1 is None:
            return Moved(None, gradient, gradient)
        if mu is None:
            raise ValueError("`b1` is given, but the state was made with `b1=None` and has no first moment.")
        average = ((1 - b1) * gradient + jnp.asarray(b1 * rescaling, dtype) * mu.astype(dtype)).astype(dtype)
        if self.ahead is None:
            direction = average
        else:
            direction = (b1 * self.ahead * average + (1 - b1) * self.now * gradient).astype(dtype)
        return Moved(average.astype(mu.dtype), direction, gradient - average if self.belief else gradient)
