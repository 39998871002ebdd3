"""The first stage: m and the block-diagonal V."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax import checks, packing, states, trees
from adablock_optax.arithmetic import nan_unless
from adablock_optax.checks import Scalar
from adablock_optax.partitions import resolve
from adablock_optax.partitions.fingerprint import Fingerprint
from adablock_optax.partitions.layouts import Layout
from adablock_optax.scopes import named_stage
from adablock_optax.stages.pending import Pending


class BlockMomentsState(NamedTuple):
    """The state of `block_moments`.

    Attributes:
        count: Steps so far.
        mu: The first moment, like the parameters. None without momentum.
        nu: The second moment V, each leaf shaped `param.shape + (block_size // 2 + 1,)`.
        nu_scale: The last step's bias correction: V̂ = `nu_scale * nu`.
        fingerprint: Identifies the partition that `nu` was built with. 0 matches any.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates | None
    nu: optax.Updates
    nu_scale: jax.Array
    fingerprint: jax.Array


def matches_state(fingerprint: Fingerprint, leaves: Sequence[resolve.Leaf], state: BlockMomentsState) -> jax.Array:
    """Raises if the state belongs to another partition. Under jit, returns False instead where shapes agree."""
    advice = "Use the `partition` or `block_size` that the state was made with."
    for leaf, moment in zip(leaves, jax.tree.leaves(state.nu), strict=True):
        if moment.shape[-1] != leaf.layout.slots:
            raise ValueError(
                f"The state of '{trees.name_of(leaf.path)}' is from another partition: it has {moment.shape[-1]} "
                f"slots, and {leaf.rule} needs {leaf.layout.slots}. {advice}"
            )
    accepted = fingerprint.accepts(states.unboxed(state.fingerprint))
    if not checks.is_traced(accepted) and not jax.device_get(accepted):
        raise ValueError(
            f"The state's fingerprint is from another partition. {advice} If every leaf that the state knew still has "
            "its blocks, clear the fingerprint: optax.tree.set(state, fingerprint=jnp.uint32(0))."
        )
    return accepted


def widened(rate: Scalar) -> Scalar:
    """A decay rate in at least float32."""
    return trees.widened(rate) if isinstance(rate, jax.Array) else rate


@functools.partial(jax.jit, static_argnums=0)
def _accumulate(layout: Layout, vector: jax.Array, moment: jax.Array, decay: Scalar, weight: Scalar) -> jax.Array:
    partners = layout.apply(functools.partial(packing.partners, slots=layout.slots), vector, ())
    decay, weight = jnp.asarray(decay, moment.dtype), jnp.asarray(weight, moment.dtype)
    return decay * moment + (weight * vector)[..., None] * partners


def block_moments(
    b1: Scalar | None = 0.9,
    b2: Scalar | None = 0.999,
    *,
    block_size: int | None = None,
    partition: resolve.Partition = None,
    nesterov: bool = False,
    bias_correction: bool = True,
    belief: bool = False,
    mu_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Tracks the first moment m and, for each block, the second moment V.

        m = b1 m + (1 - b1) g
        V = b2 V + (1 - b2) g gᵀ

    Its updates are pending values, which `precondition` turns back into arrays.

    Args:
        b1: The decay of m. With None, m is the gradient and takes no state.
        b2: The decay of V. With None, V is the plain sum of g gᵀ.
        block_size: Short for `partition=fan_in(block_size)`.
        partition: A rule for all leaves, a chooser, or a pytree prefix of those. `fan_in()` if None.
        nesterov: Whether to look ahead as `optax.nadam` does.
        bias_correction: Whether to divide each average by `1 - decay**t`.
        belief: Whether V tracks g - m in place of g, as in AdaBelief.
        mu_dtype: The dtype in which m is stored, by default float32 or wider. Rounding m to bfloat16 moves it out
            of a singular V's range, which can make steps several times too long.

    Example:
        >>> tx = optax.chain(ab.block_moments(partition=ab.Blocks(4, axis=0)), ab.precondition())
        >>> tx.init(jnp.zeros((8, 5)))[0].nu.shape
        (8, 5, 3)
    """
    partition = resolve.partition_from(block_size, partition)
    for name, rate in (("b1", b1), ("b2", b2)):
        if rate is not None:
            checks.decay_rate(name, rate)
    if b1 is None and (nesterov or belief):
        raise ValueError("`nesterov` and `belief` need a first moment, so `b1` cannot be None.")
    if mu_dtype is not None:
        checks.float_dtype("mu_dtype", mu_dtype)
    b1, b2 = (None if rate is None else widened(rate) for rate in (b1, b2))
    warn = checks.warn_once()

    def correction(rate: Scalar | None, count: jax.Array) -> jax.Array:
        return 1 / (1 - rate**count) if bias_correction and rate is not None else jnp.array(1.0)

    def init(params: optax.Params) -> BlockMomentsState:
        leaves = resolve.resolve_and_review(partition, params)
        warn(resolve.doubtful_guesses(partition, leaves))
        zeros, layouts = trees.zeros_like(params), (leaf.layout for leaf in leaves)
        return BlockMomentsState(
            count=jnp.zeros((), jnp.int32),
            mu=None if b1 is None else optax.tree.cast(zeros, mu_dtype),
            nu=jax.tree.map(lambda x: trees.zeros_with_slots(x, next(layouts).slots), zeros),
            nu_scale=jnp.ones((), jnp.float32),
            fingerprint=jnp.asarray(Fingerprint.of(partition, leaves).value),
        )

    def update(
        updates: optax.Updates, state: BlockMomentsState, params: optax.Params | None
    ) -> tuple[optax.Updates, BlockMomentsState]:
        leaves = resolve.resolve(partition, state.nu, extra_axes=1)
        count = jnp.asarray(optax.safe_increment(state.count))
        scale, now = correction(b2, count), correction(b1, count)
        fingerprint = Fingerprint.of(partition, leaves)
        valid = matches_state(fingerprint, leaves, state)
        gain = nan_unless(valid, 1.0 if nesterov else now)
        ahead = correction(b1, jnp.asarray(optax.safe_increment(count))) if nesterov else now
        layouts = (leaf.layout for leaf in leaves)

        def step(path: trees.Path, nu: jax.Array, mu: Any, gradient: Any) -> tuple[Any, jax.Array, Any]:
            layout = next(layouts)
            if gradient is None:
                return None, nu, mu
            gradient = trees.gradient_like(path, gradient, layout.shape)
            if mu_dtype is None and nu.dtype != trees.state_dtype(nu.dtype):  # The whole state was left in 16 bits.
                mu = jax.tree.map(trees.widened, mu)
            nu = trees.widened(nu)
            vector = direction = gradient.astype(nu.dtype)
            if b1 is not None:
                direction = ((1 - b1) * vector + b1 * mu.astype(nu.dtype)).astype(nu.dtype)
                mu, surprise = direction.astype(mu.dtype), vector - direction
                if nesterov:
                    direction = (b1 * ahead * direction + (1 - b1) * now * vector).astype(nu.dtype)
                vector = surprise if belief else vector
            nu = _accumulate(layout, vector, nu, *((1.0, 1.0) if b2 is None else (b2, 1 - b2)))
            return Pending(direction, gain, nu, scale, layout, gradient.dtype), nu, mu

        pending, nu, mu = trees.map_to_several(3, step, state.nu, state.mu, updates)
        stamp = jnp.where(valid, fingerprint.value, jnp.asarray(states.unboxed(state.fingerprint), jnp.uint32))
        return pending, BlockMomentsState(count, None if b1 is None else mu, nu, scale.astype(jnp.float32), stamp)

    return named_stage("block_moments", init, update)
