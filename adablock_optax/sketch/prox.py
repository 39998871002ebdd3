"""Steps in the metric H, with or without penalties."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from adablock_optax.arithmetic import ratio
from adablock_optax.checks import Scalar
from adablock_optax.opaque import one_at_a_time
from adablock_optax.sketch.basis import combine, inner
from adablock_optax.sketch.directions import Metric

_NEWTON_STEPS = 100
_BISECTIONS = 20


_lu_solve = one_at_a_time(jnp.linalg.solve)


def _linear_solve(matrix: jax.Array, vector: jax.Array, routine: Callable[..., jax.Array]) -> jax.Array:
    """`routine(matrix, vector)`, with the derivative of matrix⁻¹ vector, which calls only the same routine."""
    fixed = jax.lax.stop_gradient(matrix)
    return jax.lax.custom_linear_solve(
        lambda x: combine(matrix, x),
        vector,
        solve=lambda _, x: routine(fixed, x),
        transpose_solve=lambda _, x: routine(fixed.T, x),
    )


def solve(metric: Metric, vector: jax.Array) -> jax.Array:
    """H⁻¹ vector."""
    basis, excess, outside = metric
    share = excess / outside
    matrix = jnp.eye(len(share), dtype=share.dtype) + share
    pull = _linear_solve(matrix, combine(share, inner(basis, vector)), lambda matrix, x: x / jnp.diag(matrix))
    return (vector - combine(basis, pull)) / outside


def step(metric: Metric, start: Any, slope: jax.Array, l1: Scalar | None, l2: Scalar | None) -> jax.Array:
    """The step s from `start` to the z that minimizes ⟨slope, z⟩ + l1 ‖z‖₁ + l2 ‖z‖²/2 + ½ sᵀHs.

    Where z is 0, the step is exactly `-start`.
    """
    if l2 is not None:
        metric, slope = metric._replace(outside=metric.outside + l2), slope + l2 * start
    if l1 is None:
        return -solve(metric, slope)
    problem = _Lasso(metric, start, slope, l1)
    signs = _Lasso(*jax.lax.stop_gradient((metric, start, slope, l1))).optimal_signs()
    return problem.step(signs, combine(metric.basis, problem.pull(signs)))


class _Lasso:
    """The problem with l1, through its dual in τ unknowns.

    With H = c (I + Q D Qᵀ) and the pull y = D Qᵀs, z is `start - slope / c - Q y`, soft-thresholded by `l1 / c`.
    Given the signs of z, y solves a τ × τ linear system: that is a Newton step on the dual, which is convex.
    """

    def __init__(self, metric: Metric, start: jax.Array, slope: jax.Array, l1: Scalar) -> None:
        self.basis, self.share, self.start = metric.basis, metric.excess / metric.outside, start
        self.free, self.threshold = -slope / metric.outside, l1 / metric.outside

    def signs(self, shift: jax.Array) -> jax.Array:
        """The signs of z, where `shift` is Q y."""
        point = self.start + self.free - shift
        return jnp.where(jnp.abs(point) < self.threshold, 0, jnp.where(point < 0, -1, 1)).astype(point.dtype)

    def step(self, signs: jax.Array, shift: Any) -> jax.Array:
        """The step, given both."""
        return jnp.where(signs == 0, -self.start, self.free - shift - self.threshold * signs)

    def pull(self, signs: jax.Array) -> jax.Array:
        """The y that is consistent with these signs."""
        gram = inner(self.basis * jnp.abs(signs)[..., None], self.basis)
        matrix = jnp.eye(len(gram), dtype=gram.dtype) + combine(self.share, gram)
        return _linear_solve(matrix, combine(self.share, inner(self.basis, self.step(signs, 0))), _lu_solve)

    def _line_search(self, pull: jax.Array, shift: jax.Array, move: jax.Array, shift_move: jax.Array) -> jax.Array:
        """How much of the move minimizes the dual, by bisection on its derivative."""
        weighted = ratio(move, jnp.diag(self.share))

        def halve(index: jax.Array, length: jax.Array) -> jax.Array:
            trial = length + 0.5 ** (index + 1).astype(length.dtype)
            at = shift + trial * shift_move
            slope = (weighted * (pull + trial * move)).sum() - (shift_move * self.step(self.signs(at), at)).sum()
            return jnp.where(slope <= 0, trial, length)

        # Ending just past the minimum crosses the kink that it may lie on.
        return jax.lax.fori_loop(jnp.int32(0), _BISECTIONS, halve, 0 * move[0]) + 0.5**_BISECTIONS

    def optimal_signs(self) -> jax.Array:
        """Newton's method, which ends when a full step leaves the signs as they were."""

        def newton(carry: Any) -> Any:
            count, pull, shift, _ = carry
            signs = self.signs(shift)
            move = self.pull(signs) - pull
            shift_move = combine(self.basis, move)
            changed = ((self.signs(shift + shift_move) - signs) * self.threshold != 0).any()
            length = jax.lax.cond(
                changed, self._line_search, lambda *args: 0 * move[0] + 1, pull, shift, move, shift_move
            )
            stalled = jnp.abs(move).max() <= 4 * jnp.finfo(move.dtype).eps * jnp.abs(pull).max()
            going = changed & ~stalled & jnp.isfinite(move).all()
            return count + 1, pull + length * move, shift + length * shift_move, going

        pull = self.pull(jnp.where(self.start == 0, 0, jnp.sign(self.start)))  # Signs seldom change between steps.
        first = jnp.int32(0), pull, combine(self.basis, pull), pull[0] == pull[0]
        return self.signs(jax.lax.while_loop(lambda carry: carry[3] & (carry[0] < _NEWTON_STEPS), newton, first)[2])
