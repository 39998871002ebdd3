"""One ADA-FD step on one leaf."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.basics import trees
from adablock_optax._src.basics.checks import Scalar
from adablock_optax._src.execution import explicit_axes
from adablock_optax._src.sketch import directions, noise, prox

UpdateRule = Literal["scale", "mirror descent", "dual averaging"]


class Numbers(NamedTuple):
    """The step's number, counted from 1, and the hyperparameters. A penalty that is known to be 0 is None."""

    steps: jax.Array
    rate: Scalar
    delta: Scalar
    decay: Scalar | None
    l1: Scalar | None
    l2: Scalar | None


class Kept(NamedTuple):
    """One leaf's entries in `AdaFDState`. The last two are None except in dual averaging."""

    sketch: jax.Array
    gradient_sum: jax.Array | None = None
    anchor: jax.Array | None = None


class Inputs(NamedTuple):
    """One leaf's arrays. `param` is None where the step does not depend on it."""

    gradient: jax.Array
    param: jax.Array | None
    kept: Kept


@dataclasses.dataclass(frozen=True)
class Step:
    """The task of a job: from one leaf's inputs to its update and its new state."""

    rule: UpdateRule
    compensate: bool

    def __call__(self, inputs: Inputs, numbers: Numbers) -> tuple[jax.Array, Kept]:
        """Casts everything to the state's dtype, and steps."""
        dtype = trees.state_dtype(inputs.kept.sketch.dtype)
        # Results are sharded as the gradient is. Adding zeros shards that wherever the state is, too.
        gradient = inputs.gradient.astype(dtype) + jnp.zeros_like(inputs.kept.sketch[..., 0], dtype)
        inputs, numbers = jax.tree.map(lambda x: jnp.asarray(x, dtype), (inputs._replace(gradient=gradient), numbers))
        return explicit_axes.left_to_compiler(self._step, inputs, numbers)

    def _step(self, inputs: Inputs, numbers: Numbers) -> tuple[jax.Array, Kept]:
        inputs = inputs._replace(gradient=noise.tamed(inputs.gradient, inputs.kept.sketch, jnp.asarray(numbers.delta)))
        return (self._dual_averaging if self.rule == "dual averaging" else self._descent)(inputs, numbers)

    def _descent(self, inputs: Inputs, numbers: Numbers) -> tuple[jax.Array, Kept]:
        """Steps from the parameters, along this gradient."""
        gradient, param, kept = inputs
        sketch, metric = self._absorb(kept.sketch, gradient, gradient, numbers)
        if self.rule == "scale":
            return prox.solve(metric, gradient), Kept(sketch)
        if param is None:
            return -prox.solve(metric, numbers.rate * gradient), Kept(sketch)
        return prox.step(metric, param, numbers.rate * gradient, *_penalties(numbers, numbers.rate)), Kept(sketch)

    def _dual_averaging(self, inputs: Inputs, numbers: Numbers) -> tuple[jax.Array, Kept]:
        """Steps from the anchor, along the sum of all gradients."""
        gradient, param, kept = inputs
        if param is None or kept.gradient_sum is None or kept.anchor is None:
            raise ValueError("The state has no `gradient_sum` and `anchor`: it was not made for dual averaging.")
        total = kept.gradient_sum + gradient
        sketch, metric = self._absorb(kept.sketch, gradient, total, numbers)
        anchor = jnp.where(numbers.steps == 1, param, kept.anchor)
        from_anchor = prox.step(
            metric, anchor, numbers.rate * total, *_penalties(numbers, numbers.rate * numbers.steps)
        )
        return anchor - param + from_anchor, Kept(sketch, total, anchor)

    def _absorb(
        self, sketch: jax.Array, gradient: jax.Array, slope: jax.Array, numbers: Numbers
    ) -> tuple[jax.Array, directions.Metric]:
        return directions.absorb(sketch, gradient, slope, numbers.delta, numbers.decay, self.compensate)


def _penalties(numbers: Numbers, weight: Scalar) -> list[Scalar | None]:
    """`l1` and `l2`, each times the weight."""
    return [None if penalty is None else weight * penalty for penalty in (numbers.l1, numbers.l2)]
