"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's statistics."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.baselines import kronecker
from benchmarks.baselines.finish import finished


def scale_by_soap(
    b1: Any = 0.9, b2: Any = 0.99, eps: float = 1e-8, every: Any = 10, nesterov: Any = 0
) -> optax.GradientTransformation:
    """The first gradient only sets the bases.

    One power iteration refreshes them on each of the first 10 steps, and then every `every` steps. `nesterov` is 0 or
    1, so that it can be traced and tuned. At 1 the momentum looks ahead, as in `optax.nadam`.
    """

    def init(matrix: jax.Array) -> Any:
        bases = kronecker.identities(matrix)
        return jnp.zeros_like(matrix), jnp.zeros_like(matrix), jax.tree.map(jnp.zeros_like, bases), bases

    def refresh(v: jax.Array, sides: Any, bases: Any) -> Any:
        fresh = []
        for axis, (side, basis) in enumerate(zip(sides, bases, strict=True)):
            image = side @ basis
            order = jnp.argsort(-(basis * image).sum(0))  # QR favours the first columns, so the largest go there.
            v = jnp.take(v, order, axis)
            fresh.append(jnp.linalg.qr(image[:, order])[0])
        return v, tuple(fresh)

    def momentum(g: jax.Array, m: jax.Array, steps: jax.Array) -> jax.Array:
        ahead = b1 * m / (1 - b1 ** (steps + 1)) + (1 - b1) * g / (1 - b1**steps)
        return jnp.where(nesterov, ahead, m / (1 - b1**steps))

    def first(g: jax.Array, state: Any, steps: jax.Array) -> tuple[jax.Array, Any]:
        sides = kronecker.track(state[2], g, b2)
        return jnp.zeros_like(g), (*state[:2], sides, tuple(jnp.linalg.eigh(side)[1][:, ::-1] for side in sides))

    def later(g: jax.Array, state: Any, steps: jax.Array) -> tuple[jax.Array, Any]:
        m, v, sides, (left, right) = state
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (left.T @ g @ right) ** 2
        rotated = left.T @ momentum(g, m, steps) @ right / (jnp.sqrt(v / (1 - b2**steps)) + eps)
        sides = kronecker.track(sides, g, b2)
        v, bases = jax.lax.cond(
            (steps < 10) | (steps % every == 0), refresh, lambda v, _, old: (v, old), v, sides, (left, right)
        )
        return left @ rotated @ right.T, (m, v, sides, bases)

    def update(g: jax.Array, state: Any, count: jax.Array) -> tuple[jax.Array, Any]:
        return jax.lax.cond(count == 1, first, later, g, state, count - 1)

    def update_vectors(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        plain, ahead = (optax.scale_by_adam(b1, b2, eps, nesterov=x).update(updates, state) for x in (False, True))
        return optax.tree.where(nesterov, ahead, plain)

    vectors = optax.GradientTransformation(optax.scale_by_adam().init, update_vectors)
    return kronecker.per_matrix(init, update, vectors)


def soap(schedule: Any, weight_decay: float = 0.0, **options: Any) -> optax.GradientTransformation:
    """The whole optimizer."""
    return finished(schedule, weight_decay, scale_by_soap(**options))
