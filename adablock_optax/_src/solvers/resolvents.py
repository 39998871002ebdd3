"""(√V + eps I)⁻¹ m with no eigenvalues, in plain JAX. `csrc/algorithm/resolvents.h` is the native version.

With the nodes and weights of `quadrature.py`, and x and eps at most 1,

    1 / (√x + eps) ≈ Σ weight × node / ((node + eps²) (x + node))

V is first reduced to a tridiagonal T, so that each term is one tridiagonal solve. Arrays are as in `householder.py`.
"""

import jax
import jax.numpy as jnp

from adablock_optax._src.basics.arithmetic import nan_unless
from adablock_optax._src.solvers import householder, problem, quadrature
from adablock_optax._src.solvers.householder import Tridiagonal

POLE_MARGIN = 0.3
"""The share of the way to the first pole, at -node, that a negative eigenvalue may go."""
FIRST_SHIFT, SHIFT_GROWTH = 0.25, 1.25
"""The search for a shift starts at this share of the first node, and grows by this factor."""
MOST_SHIFTS = 200
"""So many take the shift from float64's floor to beyond `problem.MOST_NOISE`."""


def solve(matrix: jax.Array, vector: jax.Array, eps: jax.Array) -> jax.Array:
    """Takes V with a trace of at most 1, m, and an eps of at most 1 for each block."""
    reduced, reflectors, vector = householder.tridiagonalize(matrix, vector)
    rule = quadrature.rule(vector.dtype)
    shift = _drift(reduced, float(rule.nodes[0]))

    def add_term(total: jax.Array, term: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        node, weight = term
        return total + weight * _solve_shifted(reduced, shift + node, vector), None

    total, _ = jax.lax.scan(add_term, jnp.zeros_like(vector), (jnp.asarray(rule.nodes), _weights(rule, eps)))
    return householder.reflect_back(reflectors, total)


def _weights(rule: quadrature.Rule, eps: jax.Array) -> jax.Array:
    """Each term's weight in each block, `[terms, *blocks]`."""
    nodes, weights = (x.reshape(-1, *[1] * eps.ndim) for x in (rule.nodes, rule.weights))
    square = eps * eps
    shares = weights / (square + nodes)
    # For eps² under the knee the rule misses part of the integral's dip at 0. That part comes off the first term.
    missed = jnp.where(square < rule.knee, eps - square * shares.sum(0), 0)
    return shares * nodes - jnp.where(nodes == nodes[0], missed, 0)


def _solve_shifted(reduced: Tridiagonal, shift: jax.Array, vector: jax.Array) -> jax.Array:
    """(T + shift I)⁻¹ times the vector, by T + shift I = L D Lᵀ."""
    Pair = tuple[jax.Array, jax.Array]

    def downward(above: Pair, row: tuple[Tridiagonal, jax.Array]) -> tuple[Pair, Pair]:
        """Solves L z = vector. Keeps L's entry in this row, and that of D⁻¹ z."""
        (inverse_pivot, z), ((diagonal, coupling), entry) = above, row
        multiplier = coupling * inverse_pivot
        inverse_pivot, z = 1 / (diagonal + shift - multiplier * coupling), entry - multiplier * z
        return (inverse_pivot, z), (multiplier, z * inverse_pivot)

    def upward(from_below: jax.Array, row: Pair) -> Pair:
        """Solves Lᵀ x = D⁻¹ z."""
        multiplier, entry = row
        x = entry - from_below
        return multiplier * x, x

    zeros = jnp.zeros_like(vector[0])
    _, rows = jax.lax.scan(downward, (zeros, zeros), (reduced, vector))
    return jax.lax.scan(upward, zeros, rows, reverse=True)[1]


def _is_indefinite(reduced: Tridiagonal, shift: jax.Array) -> jax.Array:
    """Whether T + shift I has a pivot that is not positive."""
    tiny = float(jnp.finfo(shift.dtype).tiny) ** 0.75

    def next_pivot(pivot: jax.Array, row: Tridiagonal) -> tuple[jax.Array, jax.Array]:
        pivot = row.diagonal + shift - jnp.square(row.coupling) / pivot
        return jnp.where(pivot < tiny, 1, pivot), pivot < tiny

    return jax.lax.scan(next_pivot, jnp.ones_like(shift), reduced)[1].any(0)


def _drift(reduced: Tridiagonal, pole: float) -> jax.Array:
    """A shift that keeps the eigenvalues that rounding has made negative clear of the first pole. It is 0 as a rule.

    It is NaN if one is too far below 0 to be noise.
    The native solvers step the shift up until it is enough. Here it is found by bisection among the same values, in a
    fixed number of turns: a loop that ends when every block is done would make the devices of a mesh communicate.
    """

    def shift_after(steps: jax.Array) -> jax.Array:
        return FIRST_SHIFT * pole * (SHIFT_GROWTH**steps - 1) / (SHIFT_GROWTH - 1)

    def try_leap(steps: jax.Array, leap: jax.Array) -> tuple[jax.Array, None]:
        too_few = _is_indefinite(reduced, shift_after(steps + leap - 1) + POLE_MARGIN * pole)
        return jnp.where(too_few, steps + leap, steps), None

    dtype = reduced.diagonal.dtype
    leaps = jnp.array([2**power for power in reversed(range(MOST_SHIFTS.bit_length()))], dtype)
    shift = shift_after(jax.lax.scan(try_leap, jnp.zeros_like(reduced.diagonal[0]), leaps)[0])
    # Beyond ordinary drift V is noisy, and no eigenvalue is taken to be smaller than the noise.
    return nan_unless(shift < problem.MOST_NOISE, shift + jnp.maximum(shift - problem.ordinary_drift(dtype), 0))
