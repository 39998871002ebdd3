"""The first moment m of the aliases, which is turned along with their bases. The second moment V is not."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adablock_optax._src.basics import states, trees
from adablock_optax._src.basics.arithmetic import ratio, root
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.execution import sharding
from adablock_optax._src.rotation.sides import INPUTS
from adablock_optax._src.rotation.stacks import Arrays, Stack
from adablock_optax._src.stages import moment_states
from adablock_optax._src.storage.packing import is_variance


class StackedMoments(NamedTuple):
    """One stack's m and V's diagonal, both as `[count, inputs, outputs]`."""

    mu: jax.Array
    variances: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeafMoments:
    """The moments of one stack's leaves, as `block_moments` keeps them.

    Attributes:
        mu: By path.
        nu: V by path, with its diagonal in slot 0.
        count: The gradients that they have taken in.
        b2: V's decay rate.
        block_size: The largest among the leaves, rounded down to an even number. It is 0 if V is diagonal.
    """

    mu: Arrays
    nu: Arrays
    count: jax.Array
    b2: Scalar
    block_size: int = dataclasses.field(metadata={"static": True})

    def matrices(self, stack: Stack) -> StackedMoments:
        """An entry of m that an edit has left not finite counts as 0, or a turn would spread it."""
        mu = stack.matrices(self.mu)
        variances = {path: _diagonal(nu) for path, nu in self.nu.items()} if self.block_size else self.nu
        return StackedMoments(jnp.where(jnp.isfinite(mu), mu, 0), stack.matrices(variances))

    def held(self, old: StackedMoments, turned: jax.Array) -> StackedMoments:
        """With the turned m, held within the root of V's corrected diagonal.

        A turn can put m where V has seen nothing, and Adam would divide that by eps. A block would do the same to
        whatever leaves the span of its gradients. So with blocks, m is not turned until V has had twice the gradients
        that make it regular, and each column is scaled whole, since cutting single entries would leave that span too.
        """
        filled = 1 - jnp.asarray(self.b2, turned.dtype) ** self.count.astype(turned.dtype)
        limit = root(jnp.abs(old.variances)) * ratio(1, root(filled))
        if not self.block_size:
            return old._replace(mu=jnp.where(jnp.abs(turned) > limit, jnp.where(turned < 0, -limit, limit), turned))
        turned = jnp.where(self.count < 2 * self.block_size, old.mu, turned)
        is_over = jnp.abs(turned) > limit
        factor = jnp.where(is_over, limit / jnp.where(is_over, jnp.abs(turned), 1), 1)
        return old._replace(mu=factor.min(INPUTS, keepdims=True) * turned)


def _diagonal(nu: jax.Array) -> jax.Array:
    """It is taken out where V lies. For a slice, the compiler may first send all of V to other devices."""
    if sharding.on_auto_mesh(nu):
        return jnp.where(is_variance(nu), nu, 0).sum(-1, keepdims=True)
    return nu[..., :1]


@dataclasses.dataclass(frozen=True)
class Reader:
    """What it takes to read the state of an alias's inner step: its arguments, and whether all of V is diagonal."""

    b2: Scalar
    mu_dtype: jax.typing.DTypeLike | None = None
    is_diagonal: bool = False

    def read(self, inner_state: optax.OptState, stacks: tuple[Stack, ...]) -> list[LeafMoments]:
        """The moments of each stack."""
        moments, count = inner_state[0], states.unboxed(inner_state[0].count)
        nu, codes = trees.leaves_by_path(moments.nu), trees.leaves_by_path(getattr(moments, "codes", None))
        mu = dict(zip(nu, jax.tree.leaves(moment_states.stored_mus(moments, self.mu_dtype)), strict=True))

        def block_size(path: trees.Path) -> int:
            return 2 * (codes[path].shape[-1] if codes else nu[path].shape[-1] - 1)

        def of_stack(stack: Stack) -> LeafMoments:
            own = {path: nu[path][..., None] for path in stack.paths} if codes else stack.own(nu)
            return LeafMoments(stack.own(mu), own, count, self.b2, max(map(block_size, stack.paths)))

        return list(map(of_stack, stacks))
