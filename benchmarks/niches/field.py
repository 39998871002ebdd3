"""The optimizers for each job. None has weight decay."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

import adablock_optax as ab
from benchmarks.baselines.soap import scale_by_soap
from benchmarks.harness.training import Contender, Knobs, Tuned

Build = Callable[[Tuned], optax.GradientTransformation]
LBFGS_MEMORY = 100


def _like_adam(alias: Callable[..., optax.GradientTransformation], **options: Any) -> Build:
    return lambda tuned: alias(tuned.schedule, tuned.knob.b1, tuned.knob.b2, **options)


def _soap(tuned: Tuned) -> optax.GradientTransformation:
    return optax.chain(scale_by_soap(tuned.knob.b1, tuned.knob.b2), optax.scale_by_learning_rate(tuned.schedule))


def _hidden_matrices(params: Any) -> Any:
    """Passes over a physics network's first and last layers, which have two inputs and one output."""
    return jax.tree.map(lambda x: MuonDimensionNumbers() if x.ndim == 2 and min(x.shape) > 2 else None, params)


def _muon(tuned: Tuned) -> optax.GradientTransformation:
    return optax.contrib.muon(
        tuned.schedule,
        beta=tuned.knob.b1,
        adam_b2=tuned.knob.b2,
        adam_learning_rate=tuned.peaking_at(tuned.knob.second_rate),
        muon_weight_dimension_numbers=_hidden_matrices,
        consistent_rms=0.2,
    )


def _lbfgs(tuned: Tuned) -> optax.GradientTransformationExtraArgs:
    """It takes its gradient from its last line search, so the compiler drops the one that the trainer computes."""
    lbfgs = optax.lbfgs(memory_size=LBFGS_MEMORY)

    def update(unused: Any, state: Any, params: Any, value_fn: Callable[[Any], jax.Array]) -> tuple[Any, Any]:
        value, gradients = optax.value_and_grad_from_state(value_fn)(params, state=state)
        return lbfgs.update(gradients, state, params, value=value, grad=gradients, value_fn=value_fn)

    return optax.GradientTransformationExtraArgs(lbfgs.init, update)


def _loss_function(model: Any, variables: Any, batch: Any, key: jax.Array) -> dict[str, Any]:
    return {"value_fn": lambda params: model.apply({"params": params}, batch, True)["loss"]}


BASELINES = {"Adam": _like_adam(optax.adam), "NAdam": _like_adam(optax.nadam), "Muon": _muon, "SOAP": _soap}
DEFAULT = {"AdaBlock-16": _like_adam(ab.adablock)}
WIDE = {"AdaBlock-32, Nesterov": _like_adam(ab.adablock, block_size=32, nesterov=True)}


def physics(full_batch: bool) -> dict[str, Contender]:
    """L-BFGS takes part where every step sees the same points."""
    start = (Knobs(b1=0.95, b2=0.99, second_rate=0.02),)
    field = {name: Contender(build, 0.02, start) for name, build in (BASELINES | DEFAULT | WIDE).items()}
    return field | ({"L-BFGS": Contender(_lbfgs, 1.0, start, _loss_function)} if full_batch else {})


def lora() -> dict[str, Contender]:
    """An adapter is two kernels, `[inputs, rank]` and `[rank, outputs]`."""

    def along_rank(tuned: Tuned) -> optax.GradientTransformation:
        rules = ab.by_path({"narrow": ab.Blocks(None, axis=1), "widen": ab.Blocks(None, axis=0)})
        return _like_adam(ab.adablock, partition=rules, nesterov=True)(tuned)

    builds = BASELINES | WIDE | {"AdaBlock along the rank, Nesterov": along_rank}
    return {name: Contender(build, 0.02, (Knobs(b1=0.8, b2=0.99),)) for name, build in builds.items()}


def splats() -> dict[str, Contender]:
    """As is usual for splats, centres (the second rate) and colours (the third) have rates of their own."""

    def with_column_rates(build: Build) -> Build:
        def whole(tuned: Tuned) -> optax.GradientTransformation:
            rates = jnp.array([tuned.knob.second_rate] * 2 + [tuned.peak] * 3 + [tuned.knob.third_rate] * 3)
            return optax.chain(build(tuned), optax.stateless_with_tree_map(lambda x, _: x * rates / tuned.peak))

        return whole

    rows = _like_adam(ab.adablock, partition=ab.Blocks(None, axis=-1), nesterov=True)
    builds = BASELINES | DEFAULT | {"AdaBlock by rows, Nesterov": rows}
    start = (Knobs(b1=0.9, b2=0.99, second_rate=0.005, third_rate=0.04),)
    return {name: Contender(with_column_rates(build), 0.08, start) for name, build in builds.items()}
