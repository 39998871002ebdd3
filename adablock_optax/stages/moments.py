"""The first stage: m and the block-diagonal V."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from adablock_optax import checks, encoding, jobs, states, trees
from adablock_optax.arithmetic import nan_unless
from adablock_optax.checks import Scalar
from adablock_optax.partitions import resolve
from adablock_optax.partitions.fingerprint import Fingerprint
from adablock_optax.scopes import named_stage
from adablock_optax.solvers import dispatch
from adablock_optax.solvers.dispatch import SolverName
from adablock_optax.stages import accumulate, moment_states
from adablock_optax.stages.moment_states import BlockMomentsState, CodedMomentsState, MomentsState
from adablock_optax.stages.pending import Pending


def widened(rate: Scalar) -> Scalar:
    """A decay rate in at least float32."""
    return trees.widened(rate) if isinstance(rate, jax.Array) else rate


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
    nu_bits: int | None = None,
    solver: SolverName = "auto",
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
        nu_bits: 8 or 16 keeps V's correlations in integers of so many bits. With blocks of 16, the state is then 16
            or 24 bytes a weight in place of 40. Such a step has no derivative. None means 32: V in floats.
        solver: What updates those integers. Give it the same as `precondition`.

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
    bits = encoding.checked_bits(nu_bits)
    if bits != encoding.UNCODED and b2 is None:
        raise ValueError("`nu_bits` under 32 needs a `b2`: an average forgets its rounding errors, and a sum does not.")
    dispatch.check_name(solver)
    b1, b2 = (None if rate is None else widened(rate) for rate in (b1, b2))
    warn = checks.warn_once()

    def correction(rate: Scalar | None, count: jax.Array) -> jax.Array:
        return 1 / (1 - rate**count) if bias_correction and rate is not None else jnp.array(1.0)

    def init(params: optax.Params) -> MomentsState:
        leaves = resolve.resolve_and_review(partition, params)
        warn(resolve.doubtful_guesses(partition, leaves))
        zeros, layouts = trees.zeros_like(params), (leaf.layout for leaf in leaves)
        count, scale = jnp.zeros((), jnp.int32), jnp.ones((), jnp.float32)
        mu = None if b1 is None else optax.tree.cast(zeros, mu_dtype)
        stamp = jnp.asarray(Fingerprint.of(partition, leaves, bits).value)
        if bits == encoding.UNCODED:
            nu = jax.tree.map(lambda x: trees.zeros_with_slots(x, next(layouts).slots), zeros)
            return BlockMomentsState(count, mu, nu, scale, stamp)
        integers = optax.tree.cast(zeros, encoding.CODE_TYPES[bits])
        codes = jax.tree.map(lambda x: trees.zeros_with_slots(x, encoding.slots(next(layouts).size)), integers)
        return CodedMomentsState(count, mu, trees.zeros_like(params), codes, scale, stamp)

    def first_moment(
        gradient: jax.Array, mu: Any, now: jax.Array, ahead: jax.Array
    ) -> tuple[jax.Array, jax.Array, Any]:
        """The direction to precondition, the vector for V, and the new m, from this and the next step's correction."""
        if b1 is None:
            return gradient, gradient, None
        direction = average = ((1 - b1) * gradient + b1 * mu.astype(gradient.dtype)).astype(gradient.dtype)
        if nesterov:
            direction = (b1 * ahead * average + (1 - b1) * now * gradient).astype(gradient.dtype)
        return direction, gradient - average if belief else gradient, average.astype(mu.dtype)

    def update(
        updates: optax.Updates, state: MomentsState, params: optax.Params | None
    ) -> tuple[optax.Updates, MomentsState]:
        leaves, old_moments, fingerprint, valid = moment_states.read(state, partition, bits)
        count = jnp.asarray(optax.safe_increment(state.count))
        rates = encoding.Rates(*((1.0, 1.0) if b2 is None else (b2, 1 - b2)))  # type: ignore[arg-type]
        scale, now = correction(b2, count), correction(b1, count)
        ahead = correction(b1, jnp.asarray(optax.safe_increment(count))) if nesterov else now
        gain = nan_unless(valid, 1.0 if nesterov else now)

        # From here on, each of these is a list with an entry for every leaf of the state.
        stored, structure = jax.tree.flatten(state.nu)
        gradients, mus = trees.entries_at(structure, updates), trees.entries_at(structure, state.mu)
        directions, work = {}, {}
        for index, (leaf, moment) in enumerate(zip(leaves, old_moments, strict=True)):
            if gradients[index] is None:
                continue
            gradients[index] = trees.gradient_like(leaf.path, gradients[index], leaf.layout.shape)
            dtype = trees.state_dtype(stored[index].dtype)
            if mu_dtype is None and stored[index].dtype != dtype:  # The whole state was left in 16 bits.
                mus[index] = jax.tree.map(trees.widened, mus[index])
            directions[index], vector, mus[index] = first_moment(gradients[index].astype(dtype), mus[index], now, ahead)
            work[index] = accumulate.job(leaf, vector, moment, (rates, count), solver)

        moments, pending = list(old_moments), [None] * len(leaves)
        for index, moment in jobs.run_all(work).items():
            moments[index] = moment
            pending[index] = Pending(  # type: ignore[call-overload]
                directions[index], gain, moment, scale, leaves[index].layout, gradients[index].dtype
            )
        stamp = jnp.where(valid, fingerprint.value, jnp.asarray(states.unboxed(state.fingerprint), jnp.uint32))
        mu = None if b1 is None else jax.tree.unflatten(structure, mus)
        state = state._replace(count=count, mu=mu, nu_scale=scale.astype(jnp.float32), fingerprint=stamp)
        return jax.tree.unflatten(structure, pending), moment_states.with_moments(state, moments)

    return named_stage("block_moments", init, update)
