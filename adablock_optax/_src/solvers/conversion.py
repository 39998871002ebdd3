"""Kernels that take a whole leaf's V from codes to packed floats, and back. No built-in solver needs either."""

import jax

from adablock_optax._src.solvers import eigh, spectral
from adablock_optax._src.storage import encoding, packing
from adablock_optax._src.storage.encoding import Coded


def decoded(moment: Coded, scalars: tuple[()], size: int, axis: int) -> jax.Array:
    """V as the solvers see it."""
    slots = moment.codes.shape[-1] + 1

    def decode(_: spectral.Eigh, chunk: Coded, scalars: tuple[()]) -> jax.Array:
        return packing.pack(encoding.decode(chunk), slots)

    return eigh.plain(decode, "other", moment, scalars, size, axis)


def encoded(
    arrays: tuple[jax.Array, jax.Array], scalars: tuple[()], size: int, axis: int, *, like: jax.ShapeDtypeStruct
) -> Coded:
    """The nearest codes, from V's diagonal and V. They get the dtype and the slots of `like`."""

    def encode(_: spectral.Eigh, chunk: tuple[jax.Array, jax.Array], scalars: tuple[()]) -> Coded:
        return encoding.encode(packing.unpack(chunk[1]), like)

    return eigh.plain(encode, "other", arrays, scalars, size, axis)
