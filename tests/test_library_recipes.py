"""The programs of docs/recipes.md, run as they stand against the real libraries."""

import ast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from benchmarks.baselines.soap import soap
from benchmarks.harness import results
from benchmarks.recipes import programs
from benchmarks.recipes.__main__ import CONTESTS, PPO
from tests import reference
from tests.helpers import correlated, correlated_inputs, normal, run, size_ratios, step_errors

pytestmark = pytest.mark.filterwarnings("error::UserWarning:__main__")
ON_THE_PAGE = {own.name.removeprefix("recipe-"): own.task(None) for own in CONTESTS if own.task(None) is not PPO}


def measured(name):
    """The entries of tuned Adam and of the best of the others."""
    adam, *ours = results.read(results.FOLDER / f"recipe-{name}.json")["entries"].values()
    return adam, min(ours, key=lambda entry: np.mean(entry["losses"]["0"]))


@pytest.mark.parametrize("name", ON_THE_PAGE)
def test_a_recipe_shows_the_setting_that_won(name):
    text, (_, ours) = ON_THE_PAGE[name].text, measured(name)
    assert ast.unparse(ast.parse(text)) == programs.with_optimizer(text, ours["call"], ours["knobs"], seed=0)


@pytest.mark.parametrize("name", ON_THE_PAGE)
@pytest.mark.exhaustive
@pytest.mark.examples
def test_a_recipe_keeps_its_gain_over_tuned_adam(name):
    """On the first seed that was measured, it must end nearer to its own recorded loss than to Adam's, by their ratios.

    The 0.01% is for the job on which both reach the optimum.
    """
    done = programs.run(ON_THE_PAGE[name].text.replace("seed, steps = 0,", "seed, steps = 1,"))
    adams, ours = (entry["losses"]["0"][0] for entry in measured(name))
    assert done.seed == 1
    assert ON_THE_PAGE[name].loss(done) < 1.0001 * (adams * ours) ** 0.5
    if name == "pruning":
        assert [float(jnp.mean(weights == 0)) for weights in done.params.values()] == [0.5] * 3
    if name == "keras":
        with pytest.raises(ValueError, match="Could not interpret optimizer"):
            done.model.compile(optimizer=done.tx)


def test_a_masked_gradient_alone_does_not_hold_a_weight_still():
    """After 100 steps, Adam's momentum is spent."""
    gradients = correlated_inputs(200, 8, 3)
    gradients[100:, 0] = 0
    ours, adams = (np.abs(run(tx, gradients)[0][-20:, 0]).mean() for tx in (ab.adablock(1.0), optax.adam(1.0)))
    assert adams < 1e-3 < 0.03 < ours


def test_both_ways_to_accumulate_take_the_steps_of_the_whole_batch():
    page = programs.run(programs.on_the_page("Gradient accumulation"))
    batches, params = normal(12, 8, 4, 6), {"kernel": normal(6, 3, seed=1) / 3}
    state, gradient, seen, steps = page.tx.init(params), jax.grad(page.loss), [], []
    for micro_batches in batches:
        seen.append(jax.vmap(gradient, (None, 0))(params, micro_batches)["kernel"])
        moved, state = page.step(params, state, micro_batches)
        steps.append(moved["kernel"] - params["kernel"])
    expected = -1e-3 * reference.directions(np.mean(seen, axis=1), reference.runs((6, 3), 16, 0))
    assert step_errors(steps, expected)[8:].max() < 2e-3
    updates = run(page.accumulating, {"kernel": np.concatenate(seen)})[0]["kernel"].reshape(12, 8, 6, 3)
    assert step_errors(updates[:, -1], expected)[8:].max() < 2e-3
    assert not updates[:, :-1].any()


def test_the_chain_runs_its_optimizer_only_at_real_steps():
    calls = []
    counting = optax.stateless(lambda updates, _: jax.debug.callback(lambda: calls.append(1)) or updates)
    program = programs.on_the_page("Gradient accumulation").replace("tx = ab.adablock(1e-3)", "")
    exec(program, page := {"tx": counting})
    run(page["accumulating"], normal(24, 2))
    jax.effects_barrier()
    assert len(calls) == 3


def test_soaps_rate_carries_over():
    ours = programs.run(programs.on_the_page("Coming from SOAP")).tx
    theirs = soap(3e-3, b1=0.95, b2=0.95, every=10)
    gradients, zeros = {"kernel": correlated(150)}, {"kernel": np.zeros((8, 6), np.float32)}
    found, expected = (run(tx, gradients, params=zeros)[0]["kernel"] for tx in (ours, theirs))
    assert size_ratios(found[50:], expected[50:]).mean() == pytest.approx(1, abs=0.1)


def test_muons_settings_carry_over():
    ours = programs.run(programs.on_the_page("Coming from Muon").replace("width = 768", "width = 48")).tx
    theirs = optax.contrib.muon(0.02, weight_decay=0.1)
    gradients = {"up": {"kernel": normal(30, 48, 96), "bias": normal(30, 96)}, "down": {"kernel": normal(30, 192, 48)}}
    zeros = jax.tree.map(lambda x: np.zeros_like(x[0]), gradients)
    found, expected = (run(tx, gradients, params=zeros)[0] for tx in (ours, theirs))
    for name, ratio in (("up", 1), ("down", 2)):
        np.testing.assert_allclose(size_ratios(found[name]["kernel"], expected[name]["kernel"])[20:], ratio, rtol=0.1)
    decays = (run(tx, optax.tree.zeros_like(gradients))[0] for tx in (ours, theirs))
    chex.assert_trees_all_close(*decays)


@pytest.mark.exhaustive
@pytest.mark.examples
def test_ppo_learns_to_balance_the_pole():
    program = PPO.text.replace("LONGEST_EPISODE = 16,", "LONGEST_EPISODE = 1,")
    (returns,) = programs.run(program.replace("0, 1024", "0, 512")).returns
    assert returns[0] < 50 < 150 < returns[-1]
