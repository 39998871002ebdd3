"""Adds g gᵀ to one leaf's V, in floats or in codes."""

import dataclasses
import functools
from typing import NoReturn

import jax
import jax.numpy as jnp

from adablock_optax._src.basics import trees
from adablock_optax._src.execution import jobs
from adablock_optax._src.partitions.layouts import Layout
from adablock_optax._src.partitions.resolve import Leaf
from adablock_optax._src.solvers import dispatch
from adablock_optax._src.storage import encoding, packing
from adablock_optax._src.storage.encoding import Coded, Rates, Sample


def job(
    leaf: Leaf,
    vector: jax.Array,
    moment: jax.Array | Coded,
    scalars: tuple[Rates, jax.Array],
    solver: dispatch.SolverName,
) -> jobs.Job[jax.Array | Coded]:
    """The job whose result is the leaf's new V. `scalars` are the rates and the step's count."""
    if not isinstance(moment, Coded):
        return jobs.Job(_InFloats(leaf.layout), (vector, moment), scalars, most_in_a_loop=1)
    name = f"Leaf '{trees.name_of(leaf.path)}'"
    choice = dispatch.choose(solver, leaf.layout.sizes, vector.dtype, vector.size, name, coded=True)
    return jobs.Job(_InCodes(leaf.layout, choice), (vector, moment), scalars, choice.most_in_a_loop)


def _in_dtype(rates: Rates, dtype: jax.typing.DTypeLike) -> Rates:
    return Rates(*(jnp.asarray(rate, dtype) for rate in rates))


@dataclasses.dataclass(frozen=True)
class _InFloats:
    layout: Layout

    def __call__(self, arrays: tuple[jax.Array, jax.Array], scalars: tuple[Rates, jax.Array]) -> jax.Array:
        vector, moment = arrays
        decay, weight = _in_dtype(scalars[0], moment.dtype)
        partners = self.layout.apply(functools.partial(packing.partners, slots=self.layout.slots), vector, ())
        return decay * moment + (weight * vector)[..., None] * partners


@dataclasses.dataclass(frozen=True)
class _InCodes:
    layout: Layout
    choice: dispatch.Choice

    def __call__(self, arrays: tuple[jax.Array, Coded], scalars: tuple[Rates, jax.Array]) -> Coded:
        (vector, moment), (rates, count) = arrays, scalars
        sample, rates = Sample(vector, moment, encoding.seeds(count, vector)), _in_dtype(rates, vector.dtype)
        if self.layout.size > 1:
            sample, rates = _without_derivative((sample, rates))
        return self.layout.apply(self.choice.accumulate, sample, rates)


@jax.custom_jvp
def _without_derivative(values: tuple[Sample, Rates]) -> tuple[Sample, Rates]:
    return values


@_without_derivative.defjvp
def _refuse_derivative(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError(
        "With `nu_bits` under 32, V is rounded at random and has no derivative. Use nu_bits=32, or pass the "
        "gradients through jax.lax.stop_gradient."
    )
