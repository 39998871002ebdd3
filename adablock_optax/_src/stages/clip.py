"""Spectrum clipping."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import checks
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.basics.scopes import named_stage
from adablock_optax._src.stages.pending import check_pending


class ClipSpectrumState(NamedTuple):
    """The state of `clip_spectrum`.

    Attributes:
        count: Steps so far, which is the schedules' position.
        lower: The last step's lower bound.
        upper: The last step's upper bound, or the largest float32 if that was infinite.
    """

    count: jax.Array  # type: ignore[assignment]
    lower: jax.Array
    upper: jax.Array


def _finite(bound: Scalar) -> jax.Array:
    """A bound for the state, where an infinity would trip `jax.debug_infs` and any check that the state is finite."""
    largest = float(jnp.finfo(jnp.float32).max)
    return jnp.array(jnp.minimum(bound, largest) if isinstance(bound, jax.Array) else min(bound, largest), jnp.float32)


def clip_spectrum(
    lower: Scalar | optax.Schedule, upper: Scalar | optax.Schedule
) -> optax.GradientTransformationExtraArgs:
    """Clips the eigenvalues of `(V̂^½ + eps I)⁻¹` to `[lower, upper]`, on diagonal leaves too.

    It stands between `block_moments` and `precondition`. The learning rate comes later in the chain, so the
    bounds are ratios to it.

    Args:
        lower: A number, or a schedule of the step count from 0.
        upper: Likewise. It may be infinite.

    Examples:
        >>> tx = optax.chain(ab.block_moments(partition=ab.Full()), ab.clip_spectrum(0.0, 0.1), ab.precondition())
        >>> gradient = jnp.array([3.0, 4.0])
        >>> [round(float(x), 2) for x in tx.update(gradient, tx.init(gradient))[0]]
        [0.3, 0.4]
    """
    for name, bound in (("lower", lower), ("upper", upper)):
        if not callable(bound):
            checks.at_least(name, bound, 0)
    if not any(callable(bound) or checks.is_traced(bound) for bound in (lower, upper)) and lower > upper:  # type: ignore[operator]
        raise ValueError(f"`lower` must not be above `upper`, got {lower} and {upper}.")

    def init(params: optax.Params) -> ClipSpectrumState:
        return ClipSpectrumState(jnp.zeros((), jnp.int32), *map(_finite, (0.0, math.inf)))

    def update(
        updates: optax.Updates, state: ClipSpectrumState, params: optax.Params | None
    ) -> tuple[optax.Updates, ClipSpectrumState]:
        check_pending("clip_spectrum", updates)
        low, high = (bound(state.count) if callable(bound) else bound for bound in (lower, upper))
        count = jnp.asarray(optax.safe_increment(state.count))
        clipped = jax.tree.map(lambda pending: pending.clipped(low, high), updates)
        return clipped, ClipSpectrumState(count, _finite(low), _finite(high))

    return named_stage("clip_spectrum", init, update)
