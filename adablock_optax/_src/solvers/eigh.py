"""The solver that takes everything: batched `eigh` in plain JAX, in chunks that suit the platform."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.trees import PyTree
from adablock_optax._src.execution import sharding
from adablock_optax._src.execution.opaque import one_at_a_time, opaque
from adablock_optax._src.solvers import chunks, spectral
from adablock_optax._src.solvers.interface import CodeSolver
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.storage import encoding
from adablock_optax._src.storage.encoding import Coded, Rates, Sample

BlockFunction = Callable[[spectral.Eigh, PyTree, PyTree], PyTree]
"""`(eigh, arrays, scalars) -> results`, on a batch of equal blocks."""


@dataclasses.dataclass(frozen=True)
class EighSolver(CodeSolver):
    """Takes any platform, block size and dtype."""

    name = "eigh"
    slow_to_compile = True  # One call is some twenty kernels.

    def solve(self, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str) -> Solution:
        """Decomposes every block."""
        return map_on_platform(spectral.solve, platform, operands, scalars, size, axis)

    def accumulate_codes(self, sample: Sample, rates: Rates, size: int, axis: int, platform: str) -> Coded:
        """Decodes, updates and encodes one chunk of blocks after another."""
        return map_on_platform(_accumulate, platform, sample, rates, size, axis)


def _accumulate(_: spectral.Eigh, sample: Sample, rates: Rates) -> Coded:
    return encoding.accumulate(sample, rates)


def chunk_limit(platform: str, size: int) -> int:
    """The most blocks that a device decomposes in one call."""
    if platform == "cpu":
        # jaxlib costs a matrix at 5 size³, and splits a batch into tasks of at least 200,000. With several tasks it
        # waits for them on the pool that it runs in, and concurrent calls can deadlock. One task runs in place.
        return math.ceil(200_000 / (5 * size**3))
    # cuSOLVER's batched Jacobi is reported to take 4 KB a matrix, and to overflow near two million of them.
    # A TPU pads each small matrix to whole (8, 128) tiles.
    return max(1, min(2**14 if platform == "tpu" else 2**16, 2**24 // size**2))


def _eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors


_unbatched_eigh = one_at_a_time(_eigh)  # vmap must not enlarge a CPU chunk.


def grain(rank: int, size: int, axis: int) -> list[int]:
    """What a shard's length must be a multiple of, along each axis."""
    return [size if index == axis else 1 for index in range(rank)]


def plain(
    function: BlockFunction, platform: str, arrays: PyTree, scalars: PyTree, size: int, axis: int, alone: bool = False
) -> PyTree:
    """Maps the function over all blocks, with nothing but ordinary JAX operations.

    `alone` says that the arrays are one device's. A CPU's chunks are too small to spread over devices in any case.
    """
    eigh = _unbatched_eigh if platform == "cpu" else _eigh
    map_blocks = chunks.map_blocks if alone or platform == "cpu" else chunks.map_split_blocks
    return map_blocks(lambda chunk: function(eigh, chunk, scalars), arrays, size, axis, chunk_limit(platform, size))


def in_chunks(function: Callable[[PyTree], PyTree], arrays: PyTree, size: int, axis: int) -> PyTree:
    """Maps a function that decomposes nothing over all blocks, in chunks that suit any platform."""
    return chunks.map_split_blocks(function, arrays, size, axis, chunk_limit("other", size))


def map_on_platform(
    function: BlockFunction, platform: str, arrays: PyTree, scalars: PyTree, size: int, axis: int
) -> PyTree:
    """Maps the function over all blocks, in the way that suits the platform."""
    first = sharding.first_array(arrays)
    whole = functools.partial(plain, function, platform, size=size, axis=axis)
    # Where the compiler can hand us a device's shard, each device chunks its own. The limit then holds for each,
    # whether the leaf is split or replicated.
    if platform == "cpu" or (platform == "cuda" and sharding.on_auto_mesh(first)):
        on_shard, name = functools.partial(whole, alone=True), f"{function.__name__} by eigh on {platform}"
        return opaque(on_shard, whole, grain(first.ndim, size, axis), name)(arrays, scalars)
    return whole(arrays, scalars)
