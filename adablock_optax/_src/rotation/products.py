"""The matrix products of a rotation: how exact they are, and how they act on a side that is cut into tiles.

Matrices are `[count, inputs, outputs]`. A side's square matrices, such as its bases, are `[count, tiles, n, n]`.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import platform_dependent

from adablock_optax._src.basics import messages
from adablock_optax._src.basics.arithmetic import leading_bits
from adablock_optax._src.execution import spreading
from adablock_optax._src.rotation.sides import INPUTS

PROBE_SIZE = 64
"""A GPU takes far smaller products in a plain loop, which does not round as its matrix units do."""
HIGH_BITS = 7
"""Every device reads so many bits of an operand's fraction exactly."""
LOW_PART = 2.0**-HIGH_BITS
"""The most that the other bits add, as a share of the whole."""


@dataclasses.dataclass(frozen=True)
class Products:
    """Takes products at one precision.

    Attributes:
        precision: None is JAX's own, at the time of tracing.
        keeps_span: Whether the columns of X R must stay within the span of X's. Rounding R keeps them there, but
            rounding X does not, and a block would take what lies outside for a weak signal. So on a device that may
            round, X's high and low bits each get a product.
    """

    precision: jax.lax.PrecisionLike
    keeps_span: bool = False

    @classmethod
    def checked(cls, precision: jax.lax.PrecisionLike, keeps_span: bool = False) -> "Products":
        """From the argument as the user gave it."""
        square = jax.ShapeDtypeStruct((2, 2), np.float32)
        try:
            jax.eval_shape(lambda x: jnp.matmul(x, x, precision=precision), square)
        except (TypeError, ValueError):
            raise ValueError(
                f"`precision` must be one that jnp.matmul takes, such as 'highest', got {messages.shown(precision)}."
            ) from None
        return cls(tuple(precision) if isinstance(precision, list) else precision, keeps_span)

    def of(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        """The product that `jnp.einsum` would give. On a mesh, each device works out a part of it."""
        return spreading.spread(jnp.einsum(subscripts, left, right, precision=self.precision))

    def times(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """A B, for each tile."""
        return self.of("ctij,ctjk->ctik", left, right)

    def transposed_times(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """Aᵀ B, for each tile."""
        return self.of("ctji,ctjk->ctik", left, right)

    def grams(self, matrices: jax.Array, axis: int, tiles: int) -> jax.Array:
        """Each tile's part of X Xᵀ for the inputs, or of Xᵀ X for the outputs."""
        cut = _in_tiles(matrices, axis, tiles)
        return self.of("ctio,ctjo->ctij" if axis == INPUTS else "cotj,cotk->ctjk", cut, cut)

    def along(self, matrices: jax.Array, squares: jax.Array, axis: int, back: bool = False) -> jax.Array:
        """Lᵀ X for the inputs, or X R for the outputs. With `back`, L X or X Rᵀ."""
        cut, square = _in_tiles(matrices, axis, squares.shape[1]), "ctji" if back else "ctij"
        if axis == INPUTS:
            return self.of(f"{square},ctio->ctjo", squares, cut).reshape(matrices.shape)

        def whole(cut: jax.Array) -> jax.Array:
            return self.of(f"coti,{square}->ctoj", cut, squares).swapaxes(1, 2).reshape(matrices.shape)

        def in_two_parts(cut: jax.Array) -> jax.Array:
            high = leading_bits(cut, HIGH_BITS)
            return whole(high) + whole(cut - high)

        if back or not self.keeps_span or cut.dtype != np.float32:
            return whole(cut)
        return platform_dependent(cut, cpu=whole, default=in_two_parts)

    def turn(self, matrices: jax.Array, bases: Mapping[int, jax.Array], back: bool = False) -> jax.Array:
        """Lᵀ X R, with the bases of whichever sides are rotated. With `back`, L X Rᵀ."""
        for axis, basis in bases.items():
            matrices = self.along(matrices, basis, axis, back)
        return matrices

    def rounding(self, dtype: np.dtype) -> jax.Array:
        """The largest relative error with which a product reads an operand: 0, or 2⁻¹¹ in TF32, or 2⁻⁸ in bfloat16.

        That depends on the card as well as on the precision, so it is measured, on numbers between 1 and 2.
        """
        values = jnp.linspace(1, 2, PROBE_SIZE**2, dtype=dtype).reshape(PROBE_SIZE, PROBE_SIZE)
        values, identity = jax.lax.optimization_barrier((values, jnp.eye(PROBE_SIZE, dtype=dtype)))
        return jnp.abs(jnp.einsum("ij,jk->ik", values, identity, precision=self.precision) - values).max()


def row_times(rows: jax.Array, squares: jax.Array) -> jax.Array:
    """One row vector `[count, tiles, n]` times each square. On a CPU, a sum of products would take 40 times as long."""
    return jnp.einsum("cti,ctij->ctj", rows, squares, precision="highest")


def _in_tiles(matrices: jax.Array, axis: int, tiles: int) -> jax.Array:
    """`[count, tiles, n, outputs]` for the inputs, and `[count, inputs, tiles, n]` for the outputs."""
    count, inputs, outputs = matrices.shape
    return matrices.reshape((count, tiles, -1, outputs) if axis == INPUTS else (count, inputs, tiles, -1))
