"""Adds g gᵀ to one leaf's V, in floats or in codes."""

import dataclasses
from typing import NoReturn

import jax
import jax.numpy as jnp

from adablock_optax._src.basics import trees
from adablock_optax._src.execution import jobs, sharding
from adablock_optax._src.partitions.layouts import Layout
from adablock_optax._src.partitions.resolve import Leaf
from adablock_optax._src.solvers import dispatch
from adablock_optax._src.storage import encoding, products
from adablock_optax._src.storage.encoding import Coded, Rates, Sample


def job(
    leaf: Leaf,
    vector: jax.Array,
    moment: jax.Array | Coded,
    scalars: tuple[Rates, jax.Array],
    solver: dispatch.SolverName,
) -> jobs.Job[jax.Array | Coded]:
    """The job whose result is the leaf's new V. `scalars` are the rates and the step's count."""
    layout, arrays = leaf.layout, (vector, moment)
    needs = dispatch.Needs(layout.sizes, vector.dtype, codes=isinstance(moment, Coded))
    if isinstance(moment, Coded):
        choice = dispatch.choose(solver, needs, vector.size, f"Leaf '{trees.name_of(leaf.path)}'")
        return jobs.Job(_InCodes(layout, choice), arrays, scalars, choice.most_in_a_loop)

    # Plain JAX updates V wherever it lies, so a native kernel is of use only if V need not be moved for it.
    devices = max(sharding.known_devices(vector), sharding.known_devices(moment))
    if layout.lies_in_order(devices):
        return jobs.Job(_InFloats(layout, dispatch.choose_quietly(solver, needs)), arrays, scalars, most_in_a_loop=1)
    return jobs.Job(_InFloats(layout), arrays, scalars, most_in_a_loop=1)


def _in_dtype(rates: Rates, dtype: jax.typing.DTypeLike) -> Rates:
    return jax.tree.map(lambda rate: jnp.asarray(rate, dtype), rates)


def _split_like_state(vector: jax.Array, stored: jax.Array) -> jax.Array:
    """A kernel's results are sharded as its first array is. So that V stays split, the gradient is split as V is."""
    return vector + jnp.zeros_like(stored[..., 0], vector.dtype)


@dataclasses.dataclass(frozen=True)
class _InFloats:
    """With no choice of solvers, the update is in plain JAX."""

    layout: Layout
    choice: dispatch.Choice | None = None

    def __call__(self, arrays: tuple[jax.Array, jax.Array], scalars: tuple[Rates, jax.Array]) -> jax.Array:
        (vector, moment), (rates, _) = arrays, scalars
        rates = _in_dtype(rates, moment.dtype)
        if self.choice is None:
            return products.added(moment, vector, rates, self.layout.size, self.layout.partners)
        return self.layout.apply(self.choice.accumulate_floats, (_split_like_state(vector, moment), moment), rates)


@dataclasses.dataclass(frozen=True)
class _InCodes:
    layout: Layout
    choice: dispatch.Choice

    def __call__(self, arrays: tuple[jax.Array, Coded], scalars: tuple[Rates, jax.Array]) -> Coded:
        (vector, moment), (rates, count) = arrays, scalars
        vector = _split_like_state(vector, moment.codes)
        sample, rates = Sample(vector, moment, encoding.seeds(count, vector)), _in_dtype(rates, vector.dtype)
        if self.layout.size > 1:
            sample, rates = _without_derivative((sample, rates))
        return self.layout.apply(self.choice.accumulate_codes, sample, rates)


@jax.custom_jvp
def _without_derivative(values: tuple[Sample, Rates]) -> tuple[Sample, Rates]:
    return values


@_without_derivative.defjvp
def _refuse_derivative(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError(
        "With `nu_bits` under 32, V is rounded at random and has no derivative. Use nu_bits=32, or pass the "
        "gradients through jax.lax.stop_gradient."
    )
