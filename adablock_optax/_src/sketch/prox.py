"""Steps in the metric H, with or without penalties.

H is a multiple of the identity plus a matrix of rank τ. So for a `[64, 10]` kernel and τ = 20, a step needs a 20 × 20
system and not one of 640 × 640. Its solution is the "pull" `[20]`, and the basis turns that into a "shift" `[64, 10]`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import ratio
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.execution.opaque import one_at_a_time
from adablock_optax._src.sketch.columns import combine, inner
from adablock_optax._src.sketch.directions import Metric
from adablock_optax._src.sketch.tangents import linear_solve

_MOST_NEWTON_STEPS = 100
_BISECTIONS = 20
_STALLED = 4
"""A Newton step that moves the pull by fewer machine epsilons than this is rounding, and ends the search."""

_lu_solve = one_at_a_time(jnp.linalg.solve)


def solve(metric: Metric, vector: jax.Array) -> jax.Array:
    """H⁻¹ vector."""
    basis, excess, outside = metric
    share = excess / outside
    matrix = jnp.eye(len(share), dtype=share.dtype) + share
    pull = linear_solve(matrix, combine(share, inner(basis, vector)), lambda matrix, x: x / jnp.diag(matrix))
    return (vector - combine(basis, pull)) / outside


def step(metric: Metric, start: jax.Array, slope: jax.Array, l1: Scalar | None, l2: Scalar | None) -> jax.Array:
    """The step s from `start` to the z that minimizes ⟨slope, z⟩ + l1 ‖z‖₁ + l2 ‖z‖²/2 + ½ sᵀHs.

    Where z is 0, the step is exactly `-start`.
    """
    if l2 is not None:
        metric, slope = metric._replace(outside=metric.outside + l2), slope + l2 * start
    if l1 is None:
        return -solve(metric, slope)
    problem = _Lasso(metric, start, slope, l1)
    # A small change of the problem leaves the signs as they are, so the search for them needs no derivative.
    signs = _Lasso(*jax.lax.stop_gradient((metric, start, slope, l1))).optimal_signs()
    return problem.step(signs, combine(metric.basis, problem.pull(signs)))


class _Search(NamedTuple):
    """Where Newton's method stands."""

    steps: jax.Array
    pull: jax.Array
    shift: jax.Array
    going: jax.Array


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

    def step(self, signs: jax.Array, shift: jax.typing.ArrayLike) -> jax.Array:
        """The step, given both."""
        return jnp.where(signs == 0, -self.start, self.free - shift - self.threshold * signs)

    def pull(self, signs: jax.Array) -> jax.Array:
        """The y that is consistent with these signs."""
        gram = inner(self.basis * jnp.abs(signs)[..., None], self.basis)
        matrix = jnp.eye(len(gram), dtype=gram.dtype) + combine(self.share, gram)
        return linear_solve(matrix, combine(self.share, inner(self.basis, self.step(signs, 0))), _lu_solve)

    def _line_search(self, pull: jax.Array, shift: jax.Array, move: jax.Array, shift_move: jax.Array) -> jax.Array:
        """How much of the move minimizes the dual, by bisection on its derivative."""
        weighted = ratio(move, jnp.diag(self.share))

        def halve(index: jax.Array, length: jax.Array) -> jax.Array:
            trial = length + 0.5 ** (index + 1).astype(length.dtype)
            at = shift + trial * shift_move
            slope = (weighted * (pull + trial * move)).sum() - (shift_move * self.step(self.signs(at), at)).sum()
            return jnp.where(slope <= 0, trial, length)

        # Ending just past the minimum crosses the kink that it may lie on.
        return jax.lax.fori_loop(jnp.int32(0), _BISECTIONS, halve, jnp.zeros_like(move[0])) + 0.5**_BISECTIONS

    def _newton_step(self, search: _Search) -> _Search:
        """Moves toward the pull that suits the present signs: all the way, unless that would change them."""
        signs = self.signs(search.shift)
        move = self.pull(signs) - search.pull
        shift_move = combine(self.basis, move)
        changed = ((self.signs(search.shift + shift_move) - signs) * self.threshold != 0).any()
        length = jax.lax.cond(
            changed,
            lambda: self._line_search(search.pull, search.shift, move, shift_move),
            lambda: jnp.ones_like(move[0]),
        )
        stalled = jnp.abs(move).max() <= _STALLED * jnp.finfo(move.dtype).eps * jnp.abs(search.pull).max()
        going = changed & ~stalled & jnp.isfinite(move).all()
        return _Search(search.steps + 1, search.pull + length * move, search.shift + length * shift_move, going)

    def optimal_signs(self) -> jax.Array:
        """Newton's method, which ends when a full step leaves the signs as they were."""
        pull = self.pull(jnp.where(self.start == 0, 0, jnp.sign(self.start)))  # Signs seldom change between steps.
        first = _Search(jnp.int32(0), pull, combine(self.basis, pull), going=~jnp.isnan(pull[0]))
        last = jax.lax.while_loop(lambda at: at.going & (at.steps < _MOST_NEWTON_STEPS), self._newton_step, first)
        return self.signs(last.shift)
