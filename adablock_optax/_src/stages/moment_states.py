"""The two states of `block_moments`, and how to read either."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import checks, states, trees
from adablock_optax._src.partitions import resolve
from adablock_optax._src.partitions.fingerprint import Fingerprint
from adablock_optax._src.storage import encoding
from adablock_optax._src.storage.encoding import Coded
from adablock_optax._src.storage.packing import is_variance


class BlockMomentsState(NamedTuple):
    """The state of `block_moments`.

    Attributes:
        count: Steps so far.
        mu: The first moment, like the parameters. None without momentum.
        nu: The second moment V, each leaf shaped `param.shape + (block_size // 2 + 1,)`. In a block of r weights,
            slot k of weight i holds V[i, (i + k) mod r], so slot 0 is Adam's second moment. A leaf that `migrate` has
            added holds minus its variances, until the count reaches a multiple of 32.
        nu_scale: The last step's bias correction: V̂ = `nu_scale * nu`. Between `from_adam` or `migrate` and the next
            step it can be negative, and is then minus the count with which to go on.
        fingerprint: A uint32 that identifies the partition that `nu` was built with. 0 matches any. It has 24 bits, so
            that it survives float32.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates | None
    nu: optax.Updates
    nu_scale: jax.Array
    fingerprint: jax.Array


class CodedMomentsState(NamedTuple):
    """The state of `block_moments` with `nu_bits=8` or `16`.

    Attributes:
        count: Steps so far.
        mu: The first moment, like the parameters. None without momentum.
        nu: V's diagonal, like the parameters. It is Adam's second moment.
        codes: The rest of V, in int8 or int16, each leaf shaped `param.shape + (max(1, block_size // 2),)`. With a
            block's slots read weight after weight, number i (i - 1) / 2 + k is entry [i, k] of the Cholesky factor of
            its correlations, for k < i. `storage/encoding.py` defines the codes.
        nu_scale: As in `BlockMomentsState`.
        fingerprint: Identifies the partition and `nu_bits` that the codes were built with. 0 matches any.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates | None
    nu: optax.Updates
    codes: optax.Updates
    nu_scale: jax.Array
    fingerprint: jax.Array


MomentsState = BlockMomentsState | CodedMomentsState
MOMENTS_STATES = BlockMomentsState, CodedMomentsState


class Reading(NamedTuple):
    """A state, read under a partition.

    Attributes:
        leaves: Each leaf's blocks, in flattening order.
        moments: Each leaf's V, in the types that the solvers take.
        fingerprint: The one that the state should have.
        valid: Whether it has. Outside jit, a state that has not raises instead.
    """

    leaves: list[resolve.Leaf]
    moments: list[jax.Array | Coded]
    fingerprint: Fingerprint
    valid: jax.Array


def bits_of(state: MomentsState) -> int:
    """The `nu_bits` that a state has the types for."""
    if isinstance(state, BlockMomentsState):
        return encoding.UNCODED
    widths = {dtype: bits for bits, dtype in encoding.CODE_TYPES.items()}
    for keys, codes in jax.tree.leaves_with_path(state.codes):
        if codes.dtype not in widths:
            name = trees.name_of(trees.path_of(keys))
            raise TypeError(f"The codes of '{name}' are {codes.dtype}. Cast them back to int8 or int16, as they were.")
        return widths[codes.dtype]
    return min(encoding.CODE_TYPES)


def check_single(state: MomentsState | optax.ScaleByAdamState) -> None:
    """Refuses the stacked states of an ensemble, whose leading axes would be taken for the parameters'."""
    if members := trees.shape_of(states.unboxed(state.count)):
        raise ValueError(
            f"The state is that of an ensemble: its count has shape {members}. Make this call under jax.vmap, as the "
            "one that made the state was."
        )


def read(state: MomentsState, partition: resolve.Partition, bits: int | None = None) -> Reading:
    """Checks the state against a partition, and against `nu_bits` if that is given."""
    check_single(state)
    bits = bits or bits_of(state)
    is_coded = isinstance(state, CodedMomentsState)
    if is_coded == (bits == encoding.UNCODED):
        raise _other_width("under 32" if is_coded else "32", bits)
    leaves = resolve.resolve(partition, state.nu, extra_axes=0 if is_coded else 1)
    moments: list[jax.Array | Coded] = [trees.widened(nu) for nu in jax.tree.leaves(state.nu)]
    if isinstance(state, CodedMomentsState):
        all_codes = (_as_codes(codes, bits) for codes in jax.tree.leaves(state.codes))
        moments = [Coded(*pair) for pair in zip(moments, all_codes, strict=True)]  # type: ignore[arg-type]

    advice = "Use the `partition` or `block_size` that the state was made with, or move it with ab.migrate."
    for leaf, moment in zip(leaves, moments, strict=True):
        found = jax.tree.leaves(moment)[-1].shape[-1]
        needed = encoding.slots(leaf.layout.size) if is_coded else leaf.layout.slots
        if found != needed:
            raise ValueError(
                f"The state of '{trees.name_of(leaf.path)}' is from another partition: it has {found} slots, and "
                f"{leaf.rule} needs {needed}. {advice}"
            )
    fingerprint = Fingerprint.of(partition, leaves, bits)
    valid = fingerprint.accepts(states.unboxed(state.fingerprint))
    if not checks.is_traced(valid) and not jax.device_get(valid):
        raise ValueError(
            f"The state's fingerprint is from another partition{' or `nu_bits`' * is_coded}. {advice} If every leaf "
            "that the state knew still has its blocks, clear the fingerprint: "
            "optax.tree.set(state, fingerprint=jnp.uint32(0))."
        )
    return Reading(leaves, moments, fingerprint, valid)


def stored_mus(state: MomentsState, mu_dtype: jax.typing.DTypeLike | None) -> list[jax.Array | None]:
    """Each leaf's m. If a checkpoint left the whole state in 16 bits, m is widened again, as V is."""
    nus, structure = jax.tree.flatten(state.nu)
    mus = trees.entries_at(structure, state.mu)
    if mu_dtype is not None:
        return mus
    was_narrowed = [nu.dtype != trees.state_dtype(nu.dtype) for nu in nus]
    return [jax.tree.map(trees.widened, mu) if cast else mu for mu, cast in zip(mus, was_narrowed, strict=True)]


def with_moments(state: MomentsState, moments: list[jax.Array | Coded]) -> MomentsState:
    """The state with each leaf's V replaced."""
    structure = jax.tree.structure(state.nu)
    if isinstance(state, BlockMomentsState):
        return state._replace(nu=jax.tree.unflatten(structure, moments))
    nu = jax.tree.unflatten(structure, [variance for variance, _ in moments])
    codes = jax.tree.unflatten(jax.tree.structure(state.codes), [codes for _, codes in moments])
    return state._replace(nu=nu, codes=codes)


def rescaled(moment: jax.Array | Coded, factor: checks.Scalar, same_blocks: jax.Array | bool) -> jax.Array | Coded:
    """V times the factor. If it was made with other blocks, only its diagonal is kept."""
    if isinstance(moment, Coded):
        return Coded((factor * moment.variance).astype(moment.variance.dtype), jnp.where(same_blocks, moment.codes, 0))
    return jnp.where(same_blocks | is_variance(moment), factor * moment, 0).astype(moment.dtype)


def _as_codes(codes: jax.Array, bits: int) -> jax.Array:
    """Codes come back as floats from an average over replicas, or from a cast of the whole state."""
    dtype = encoding.CODE_TYPES[bits]
    if jnp.issubdtype(codes.dtype, jnp.floating):
        most = jnp.iinfo(dtype).max
        return jnp.clip(jnp.round(trees.widened(codes)), -most, most).astype(dtype)
    if codes.dtype != dtype:
        raise _other_width(str(8 * codes.dtype.itemsize), bits)
    return codes


def _other_width(found: str, bits: int) -> ValueError:
    return ValueError(f"`nu_bits` is {bits}, but the state was made with {found}. Move it over with ab.migrate.")
