"""Runs the inner transformation on the rotated gradients: leaf by leaf, or on whole stacks if it is Adam."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import trees
from adablock_optax._src.partitions.rules import Diagonal
from adablock_optax._src.rotation import step
from adablock_optax._src.rotation.stacks import Stack
from adablock_optax._src.stages import moment_states
from adablock_optax._src.stages.pending import check_solved

Update = Callable[[optax.Updates, optax.OptState], tuple[optax.Updates, optax.OptState]]
"""The inner `update`, with any parameters and extra arguments already given."""


class Rotated(NamedTuple):
    """One stack: its leaves as they came, and its matrices in the rotated coordinates."""

    stack: Stack
    leaves: step.Leaves
    memo: step.Memo


class Outcome(NamedTuple):
    """What the inner transformation gave.

    Attributes:
        updates: A tree like the parameters. Only its leaves that are not rotated count.
        directions: Each stack's, as matrices in the rotated coordinates.
        state: The new inner state.
    """

    updates: optax.Updates
    directions: list[jax.Array]
    state: optax.OptState


def by_leaves(update: Update, rotated: Sequence[Rotated], gradients: optax.Updates, state: optax.OptState) -> Outcome:
    """Takes each stack apart, since a transformation may treat each leaf in its own way."""
    own_gradients, new_mu = trees.leaves_by_path(gradients), dict[trees.Path, jax.Array]()
    for stack, leaves, memo in rotated:
        own_gradients |= step.as_leaves(stack, memo.rotated, stack.own(own_gradients))
        if leaves.moments and memo.moments:
            new_mu |= step.as_leaves(stack, memo.moments.mu, leaves.moments.mu)
    if new_mu:
        state = (state[0]._replace(mu=trees.with_leaves(state[0].mu, new_mu)), *state[1:])

    updates, state = update(trees.with_leaves(gradients, own_gradients), state)
    check_solved("rotate", updates)
    found = trees.leaves_by_path(updates)
    directions = [step.as_matrices(stack, stack.own(found), memo.rotated) for stack, _, memo in rotated]
    return Outcome(updates, directions, state)


def by_stacks(update: Update, rotated: Sequence[Rotated], gradients: optax.Updates, state: optax.OptState) -> Outcome:
    """Adam treats all weights alike, so it can take a stack for one leaf, and is then compiled once for each shape.

    In the trees that it sees, the first leaf of a stack holds all its matrices, and the others hold None.
    """
    old, *others = state
    fingerprint = moment_states.read(old, Diagonal()).fingerprint

    def joined(tree: trees.Tree, matrices_of: Callable[[step.Memo], jax.Array]) -> trees.Tree:
        empty = {path: None for own in rotated for path in own.stack.paths}
        return trees.with_leaves(tree, empty | {own.stack.paths[0]: matrices_of(own.memo) for own in rotated})

    moments = old._replace(
        mu=joined(old.mu, lambda memo: memo.moments.mu),  # type: ignore[union-attr]
        nu=joined(old.nu, lambda memo: memo.moments.variances[..., None]),  # type: ignore[union-attr]
        fingerprint=jnp.zeros_like(jax.tree.leaves(old.fingerprint)[0]),  # It matches any tree.
    )
    updates, (new, *others) = update(joined(gradients, lambda memo: memo.rotated), (moments, *others))

    found, mu, nu = map(trees.leaves_by_path, (updates, new.mu, new.nu))
    directions = [found[own.stack.paths[0]] for own in rotated]
    for stack, leaves, _ in rotated:
        assert leaves.moments
        mu |= step.as_leaves(stack, mu[stack.paths[0]], leaves.moments.mu)
        nu |= step.as_leaves(stack, nu[stack.paths[0]][..., 0], jax.tree.map(trees.widened, leaves.moments.nu))
        found |= leaves.gradients  # They keep the leaves' places in the tree.
    new = new._replace(
        mu=trees.with_leaves(old.mu, mu),
        nu=trees.with_leaves(old.nu, nu),
        fingerprint=jnp.full_like(new.fingerprint, fingerprint.value),
    )
    return Outcome(trees.map_by_path(lambda path, _: found.get(path), old.nu), directions, (new, *others))
