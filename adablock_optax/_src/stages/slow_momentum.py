"""A second momentum, with a long memory."""

from typing import NamedTuple

import jax
import optax

from adablock_optax._src.basics import checks, trees
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import named_stage
from adablock_optax._src.stages.pending import check_solved


class SlowMomentumState(NamedTuple):
    """The state of `add_slow_momentum`.

    Attributes:
        average: The moving average of the incoming updates, like the parameters but in float32 at least.
    """

    average: optax.Updates


def add_slow_momentum(decay: Scalar = 0.985) -> optax.GradientTransformationExtraArgs:
    """Adds to each update a long moving average of the updates so far, in the manner of AdEMAMix.

    A direction that persists ends up with twice the step, and one that swings back and forth gains nothing. The average
    starts at zero and has no bias correction, so it comes in gradually. The stage takes plain updates: put it between
    `precondition` and `orthogonalize`. It keeps one float a weight.

    Args:
        decay: The average spans about `1 / (1 - decay)` steps.

    Examples:
        >>> tx, update = ab.add_slow_momentum(0.5), jnp.array(1.0)
        >>> first, state = tx.update(update, tx.init(update))
        >>> second, state = tx.update(update, state)
        >>> float(first), float(second)
        (1.5, 1.75)
    """
    checks.decay_rate("decay", decay)

    def init(params: optax.Params) -> SlowMomentumState:
        return SlowMomentumState(trees.zeros_like(params))

    def track(update: jax.Array | None, average: jax.Array) -> jax.Array:
        if update is None:
            return average
        return (decay * average + (1 - decay) * update.astype(average.dtype)).astype(average.dtype)

    def add(update: jax.Array | None, average: jax.Array) -> jax.Array | None:
        return None if update is None else (update + average).astype(update.dtype)

    def update(
        updates: optax.Updates, state: SlowMomentumState, params: optax.Params | None
    ) -> tuple[optax.Updates, SlowMomentumState]:
        check_solved("add_slow_momentum", updates)
        widened = jax.tree.map(trees.widened, state.average)
        average = jax.tree.map(track, updates, widened, is_leaf=lambda x: x is None)
        return jax.tree.map(add, updates, average, is_leaf=lambda x: x is None), SlowMomentumState(average)

    return named_stage("add_slow_momentum", init, update)
