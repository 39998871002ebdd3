"""The programs of docs/recipes.md, run as they stand against the real libraries, and the tuner that measures them."""

import ast
import json
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from benchmarks.harness import report
from benchmarks.recipes import jobs
from benchmarks.recipes.__main__ import Runs, rows_of
from benchmarks.recipes.jobs import JOBS, Job, Setting
from tests import reference
from tests.helpers import correlated_inputs, normal, run, size_ratios, step_errors

pytestmark = pytest.mark.filterwarnings("error::UserWarning:__main__")
ON_THE_PAGE = [name for name, job in JOBS.items() if isinstance(job.source, str)]


def measured(name):
    """The rows of tuned Adam and of the recipe."""
    rows = json.loads((report.RESULTS / f"recipe-{name}.json").read_text("utf-8"))["tables"][f"recipe-{name}"]
    return rows[0], rows[-1]


@pytest.mark.parametrize("name", ON_THE_PAGE)
def test_a_recipe_shows_the_setting_that_was_measured(name):
    program, (_, ours) = jobs.program_of(JOBS[name].source), measured(name)
    tuned = jobs.with_optimizer(program, JOBS[name].calls[-1], Setting(ours["rate"], ours["b1"], ours["b2"]), seed=0)
    assert ast.unparse(ast.parse(program)) == tuned


@pytest.mark.parametrize("name", ON_THE_PAGE)
@pytest.mark.exhaustive
def test_a_recipe_does_as_well_as_tuned_adam(name):
    """The margin is two of Adam's standard errors, and a little for a job on which both reach the optimum."""
    job = JOBS[name]
    done = jobs.run(jobs.program_of(job.source))
    adams, error = map(float, measured(name)[0][job.measure].split("±"))
    assert job.score(done) < 1.0001 * adams + 2 * error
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
    page = jobs.run(jobs.program_of("Gradient accumulation"))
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
    program = jobs.program_of("Gradient accumulation").replace("tx = ab.adablock(1e-3)", "")
    exec(program, page := {"tx": counting})
    run(page["accumulating"], normal(24, 2))
    jax.effects_barrier()
    assert len(calls) == 3


def test_muons_settings_carry_over():
    ours = jobs.run(jobs.program_of("Coming from Muon").replace("width = 768", "width = 48")).tx
    theirs = optax.contrib.muon(0.02, weight_decay=0.1)
    gradients = {"up": {"kernel": normal(30, 48, 96), "bias": normal(30, 96)}, "down": {"kernel": normal(30, 192, 48)}}
    zeros = jax.tree.map(lambda x: np.zeros_like(x[0]), gradients)
    found, expected = (run(tx, gradients, params=zeros)[0] for tx in (ours, theirs))
    for name, ratio in (("up", 1), ("down", 2)):
        np.testing.assert_allclose(size_ratios(found[name]["kernel"], expected[name]["kernel"])[20:], ratio, rtol=0.1)
    decays = (run(tx, optax.tree.zeros_like(gradients))[0] for tx in (ours, theirs))
    chex.assert_trees_all_close(*decays)


def test_tuning_finds_a_best_setting_that_lies_far_from_the_defaults(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import optax\nseed, steps = 0, 100\nschedule = None\ntx = None\n")

    def score(done):
        """A shallow dip near the defaults, and a deep one at a short memory. High rates diverge."""
        rate, b1, b2 = float(done.schedule(5)), done.tx["b1"], done.tx["b2"]
        dips = 1 + abs(b1 - 0.9) + abs(b2 - 0.999), 9 * (abs(b1 - 0.7) + abs(b2 - 0.8))
        return math.nan if rate > 0.1 else min(dips) + abs(math.log(rate / 0.002)) + done.seed

    job = Job(script, ("(lambda _, **decays: decays)({})",), "score", score, 0.05, tuning_seeds=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optax, "adam", lambda _, **decays: decays)
        patch.setattr(jax, "clear_caches", lambda: None)
        rows = rows_of(Runs(tmp_path / "runs.jsonl", job))
    settings = [(row["rate"], row["b1"], row["b2"], row["score"]) for row in rows]
    assert settings == [(0.002, 0.7, 0.8, "3.00 ± 0.71"), (0.002, 0.9, 0.999, "4.00 ± 0.71"), settings[0]]
    assert rows_of(Runs(tmp_path / "runs.jsonl", job._replace(score=None))) == rows  # Nothing is run again.


@pytest.mark.exhaustive
def test_ppo_learns_to_balance_the_pole():
    program = jobs.program_of(JOBS["ppo"].source).replace("LONGEST_EPISODE = 16,", "LONGEST_EPISODE = 1,")
    (returns,) = jobs.run(program.replace("0, 1024", "0, 512")).returns
    assert returns[0] < 50 < 150 < returns[-1]
