"""Ways in which `adablock_muon` might get further ahead. Each is tried at its tuned setting."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

import adablock_optax as ab
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.baselines.normuon import scale_by_neuron
from benchmarks.baselines.soap import scale_by_soap
from benchmarks.harness.training import Knobs
from benchmarks.language.field import from_alias, from_stages

POLAR_EXPRESS = (
    (8.156555, -22.483293, 15.878770),
    (4.042930, -2.808917, 0.500018),
    (3.891668, -2.772484, 0.506065),
    (3.285754, -2.368129, 0.464490),
    (2.346541, -1.709783, 0.423236),
)
"""The coefficients of Amsel et al. (2025) for five steps, with their margin of safety."""


def _preconditioned(knobs: Knobs) -> optax.GradientTransformation:
    return ab.scale_by_adablock(knobs.b1, knobs.b2, block_size=32, nesterov=True)


def _with_rms(update: jax.Array, rms: float = 0.2) -> jax.Array:
    return rms * update / (jnp.sqrt(jnp.mean(update**2)) + 1e-20)


def _polar_express(knobs: Knobs) -> list[optax.GradientTransformation]:
    polar = optax.contrib.scale_by_muon(
        POLAR_EXPRESS, beta=0.0, nesterov=False, weight_dimension_numbers=hidden_kernels
    )
    return [_preconditioned(knobs), polar, optax.stateless_with_tree_map(lambda update, _: _with_rms(update))]


def _preconditioned_again(knobs: Knobs, share: float) -> optax.GradientTransformation:
    """After Mousse: V's inverse root is applied again after the orthogonalization, to this share of the update."""
    moments = ab.block_moments(knobs.b1, knobs.b2, block_size=32, nesterov=True)

    def solved(pending: Any) -> Any:
        return ab.precondition().update(pending, ab.PreconditionState(None))[0]

    def blend(once: jax.Array, twice: jax.Array) -> jax.Array:
        return _with_rms((1 - share) * _with_rms(once) + share * _with_rms(twice))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        pending, state = moments.update(gradients, state)
        once, _ = ab.orthogonalize().update(solved(pending), optax.EmptyState())
        twice = solved(jax.tree.map(lambda old, new: dataclasses.replace(old, direction=new), pending, once))
        return jax.tree.map(blend, once, twice), state

    return optax.GradientTransformation(moments.init, update)


LEADS = {
    "With `exact_rms`": from_alias(ab.adablock_muon, block_size=32, exact_rms=True),
    "With `slow_decay=0.985`": from_alias(ab.adablock_muon, block_size=32, slow_decay=0.985),
    "Blocks of 64": from_alias(ab.adablock_muon, block_size=64),
    "Then each neuron normalized": from_stages(
        lambda k: [_preconditioned(k), ab.orthogonalize(), scale_by_neuron(0.95)]
    ),
    "Then half preconditioned again": from_stages(lambda k: [_preconditioned_again(k, 0.5)]),
    "Polar Express coefficients": from_stages(_polar_express),
    "SOAP in AdaBlock's place": from_stages(lambda k: [scale_by_soap(k.b1, k.b2), ab.orthogonalize()]),
}
