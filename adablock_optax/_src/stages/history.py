"""Changes how many steps the moments count as, and leaves their bias-corrected values as they are.

`from_adam` and `migrate` need that, but it takes the decays, which a state does not hold. So they only ask for it, by
storing minus the new count in `nu_scale`, and the optimizer does it as part of its next step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.basics import states, trees
from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.stages.moment_states import MomentsState


class History(NamedTuple):
    """The steps that a state's moments are from, and those that they are to count as. As a rule, both are equal."""

    actual: jax.Array
    wanted: jax.Array

    @classmethod
    def of(cls, state: MomentsState) -> "History":
        """Reads any request."""
        count, scale = (trees.widened(jnp.asarray(states.unboxed(field))) for field in (state.count, state.nu_scale))
        return cls(count, jnp.where(scale < 0, (-scale).astype(count.dtype), count))

    def factor(self, decay: Scalar | None, corrected: bool) -> Scalar:
        """What an average with this decay is multiplied by. It is exactly 1 if there is no request."""
        if decay is None or not corrected:
            return 1.0
        return jnp.where(self.wanted == self.actual, 1, ratio(1 - decay**self.wanted, 1 - decay**self.actual))


def request(count: jax.Array) -> jax.Array:
    """The `nu_scale` that asks for this count. A count of 0 asks for nothing."""
    return jnp.where(count > 0, -count, 1)


def scale_of(state: MomentsState) -> jax.Array:
    """V's bias correction. It is not known between a request and the next step, and then taken to be 1."""
    scale = states.unboxed(state.nu_scale)
    return jnp.where(scale < 0, 1, scale)
