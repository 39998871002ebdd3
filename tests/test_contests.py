"""The tuner, the record of runs, the runner and the renderer, on made-up tasks. Then the results that we publish."""

import dataclasses
import functools
import json
import math
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from benchmarks import fine_tuning, language, memory, niches, race
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.baselines.soap import soap
from benchmarks.harness import data, ladder, probe, results, tuning
from benchmarks.harness.contest import Contender, Contest
from benchmarks.harness.runner import Runner
from benchmarks.harness.runs import Runs
from benchmarks.harness.training import Setting, Task, Trainer
from benchmarks.paper import __main__ as paper
from benchmarks.paper.terms import MLP
from benchmarks.recipes import __main__ as recipes
from benchmarks.render import overview, tables
from tests.helpers import ROOT, normal, python

SPLIT = {"image": normal(64, 20), "label": np.arange(64, dtype=np.int32) % 3}
TASK = Task(MLP(3), SPLIT, SPLIT, SPLIT, 16)
ADAM = Contender(optax.adam, {"rate": 0.01, "b2": 0.99}, ["rate"])


class Formula:
    """A trainer whose loss is its contender's `optimizer`, called with the knobs, the steps and the seed."""

    def __init__(self, version, contender):
        self.version, self.loss = version, contender.optimizer

    def probe(self, knobs):
        return [self.version]

    def state_bytes(self, knobs):
        return 1000

    def outcome(self, setting, tested):
        return {"loss": self.loss(steps=setting.steps, seed=setting.seed, **setting.knobs)}


def faster(speed, best_rate=0.01):
    """A contender that needs `speed` times fewer steps at its best rate."""

    def loss(steps, seed, rate):
        return 10 - math.log(speed * steps) + math.log(rate / best_rate) ** 2 + 0.3 * seed

    return Contender(loss, {"rate": 0.01}, ["rate"])


def run_formulas(folder, contenders, version=1.0, **options):
    contest = Contest("toy", None, contenders, **{"steps": 400, "timed": False, "trainer": Formula} | options)
    Runner(contest, version, folder).run()
    return results.read(folder / "toy.json")


def recorded(folder):
    return [json.loads(line) for line in (folder / "runs" / "toy.jsonl").read_text("utf-8").splitlines()]


def test_tuning_ends_with_every_knob_inside_what_it_tried():
    tried = []

    def loss(knobs):
        tried.append(knobs)
        return math.log(knobs["rate"] / 0.115) ** 2 + (knobs["b1"] - 0.6) ** 2 + math.log(knobs["decay"]) ** 2

    best, count = tuning.tune(loss, [{"rate": 0.01, "b1": 0.9, "decay": 4.0}], ["rate", "b1", "decay", "fine rate"])
    assert (best, count) == ({"rate": 0.113, "b1": 0.6, "decay": 1.0}, len(tried))
    assert {0.4, 0.7} <= {knobs["b1"] for knobs in tried}
    assert {0.5, 2.0} <= {knobs["decay"] for knobs in tried}


def test_a_second_start_finds_a_deeper_dip_and_divergence_is_passed_over():
    def loss(knobs):
        dips = 1 + abs(knobs["b2"] - 0.999), 9 * abs(knobs["b2"] - 0.5)
        return math.inf if knobs["rate"] > 0.01 else min(dips) + abs(math.log(knobs["rate"] / 0.0025))

    starts = [{"rate": 0.01, "b2": b2} for b2 in (0.999, 0.5)]
    assert tuning.tune(loss, starts[:1], ["rate", "b2"])[0] == {"rate": 0.0025, "b2": 0.999}
    assert tuning.tune(loss, starts, ["rate", "b2"])[0] == {"rate": 0.0025, "b2": 0.5}


@pytest.mark.parametrize(("seeds", "rate"), [((0,), 0.04), ((0, 4, 5), 0.02)])
def test_tuning_on_several_seeds_is_not_misled_by_one_lucky_run(tmp_path, seeds, rate):
    def loss(steps, seed, rate):
        return math.log2(rate / 0.02) ** 2 - 2 * ((rate, seed) == (0.04, 0))

    result = run_formulas(tmp_path, {"Adam": Contender(loss, {"rate": 0.02}, ["rate"])}, tuning_seeds=seeds)
    assert result["entries"]["Adam"]["knobs"] == {"rate": rate}
    assert {run["knobs"]["rate"] for run in recorded(tmp_path) if run["seed"] not in seeds} == {rate}


def test_the_crossing_is_interpolated_in_the_log_of_the_length():
    rungs = {100: [2.9, 3.0, 3.1], 400: [0.9, 1.0, 1.1]}
    assert ladder.crossing(rungs, [2.0] * 3) == pytest.approx((200, 0.1 / 3**0.5 * math.log(4) / 2))
    assert ladder.crossing(rungs, [1.9, 2.0, 2.1]) == pytest.approx((200, 0))  # What a seed does to both sides cancels.
    assert ladder.crossing(rungs, [0.5] * 3) is None


@pytest.mark.parametrize("options", [{}, {"rival_steps": 800}, {"rival_climbs": True}])
def test_known_gains_are_found_whoever_climbs(tmp_path, options):
    field = {"rival": faster(1), "fast": faster(3, best_rate=0.04), "slow": faster(0.7), "hopeless": faster(0.01)}
    result = run_formulas(tmp_path, field, lengths=(1 / 8, 1 / 4, 1 / 2, 1, 2, 4), **options)
    rows = tables.of(result)["toy"]
    assert [row["steps ÷ rival's"] for row in rows] == ["1", "0.333 ± 0.000", "1.429 ± 0.000", "not bracketed"]
    assert [row["seeds ahead"] for row in rows[1:]] == ["3/3", "0/3", "0/3"]


def test_the_share_of_a_known_gain_that_a_follower_keeps(tmp_path):
    follower = faster(math.exp(0.8), best_rate=0.04)._replace(tunes=(), follows="floats")
    result = run_formulas(tmp_path, {"rival": faster(1), "floats": faster(math.e, best_rate=0.04), "codes": follower})
    assert tables.of(result)["toy"][2]["gain kept"] == "80% ± 0%"


def test_a_changed_optimizer_is_tuned_again_from_where_it_was_and_an_unchanged_one_is_not(tmp_path):
    field = {"far": faster(1, best_rate=0.64)}
    first = run_formulas(tmp_path, field)
    count = len(recorded(tmp_path))
    assert run_formulas(tmp_path, field, version=1.001)["entries"]["far"]["losses"] == first["entries"]["far"]["losses"]
    assert len(recorded(tmp_path)) == count
    for _ in range(2):
        run_formulas(tmp_path, field, version=1.1)
        assert [run["knobs"]["rate"] for run in recorded(tmp_path)[count:]] == [1.28, 0.64, 0.32, 0.64, 0.64, 0.64]


def test_contenders_that_are_not_named_keep_their_results_and_one_seed_has_no_error(tmp_path):
    options = {"steps": 400, "timed": False, "trainer": Formula, "lengths": (1 / 4, 1 / 2, 2), "seeds": (1,)}
    run_formulas(tmp_path, {"rival": faster(1), "kept": faster(3), "changed": faster(1)}, **options)
    field = {"rival": faster(5), "kept": faster(5), "changed": faster(1.5)}
    Runner(Contest("toy", None, field, **options), 2.0, tmp_path).run(only=["changed"])
    rows = tables.of(results.read(tmp_path / "toy.json"))["toy"]
    assert [row["steps ÷ rival's"] for row in rows] == ["1", "0.33", "0.67"]


def test_a_contest_that_follows_another_needs_its_results(tmp_path):
    with pytest.raises(SystemExit, match="results of first"):
        run_formulas(tmp_path, {"own": faster(1)}, follows="first")
    results.write(tmp_path / "first.json", entries={"own": {"knobs": {"rate": 0.5}}})
    result = run_formulas(tmp_path, {"own": faster(1)._replace(tunes=())}, follows="first")
    assert result["entries"]["own"]["knobs"] == {"rate": 0.5}


@pytest.mark.parametrize(
    ("options", "repeated"),
    [({"solver": "eigh"}, False), ({"nesterov": True}, True), ({"partition": ab.Blocks(16, axis=-1)}, True)],
    ids=["other rounding", "other momentum", "other blocks"],
)
def test_a_run_is_repeated_only_if_the_updates_have_changed(tmp_path, options, repeated):
    for changes in ({}, options):
        trainer = Trainer(TASK, lambda setting, changes=changes: ab.adablock(setting.knobs["rate"], **changes))
        trainer.outcome = lambda *args: {"loss": 1.0}
        Runs(tmp_path / "runs" / "toy.jsonl", {"ours": trainer}).record("ours", Setting({"rate": 0.01}, 5))
    assert len(recorded(tmp_path)) == 1 + repeated


def test_a_real_contest_is_recorded_and_never_run_twice(tmp_path, monkeypatch):
    field = {"Adam": ADAM, "SGD": Contender(functools.partial(optax.sgd, momentum=0.9), {"rate": 1e-6})}
    contest = Contest("toy", None, field, 20, lengths=(0.5, 2), test_metric="accuracy")
    Runner(contest, TASK, tmp_path).run()
    result = results.read(tmp_path / "toy.json")
    adam, sgd = tables.of(result)["toy"]
    assert (sgd["steps ÷ Adam's"], sgd["seeds ahead"]) == ("not bracketed", "0/3")
    assert adam["time ÷ Adam's"] == "1"
    assert result["entries"]["SGD"]["step seconds"] > 0
    assert result["entries"]["Adam"]["state bytes"] == 4 * (2 * (21 * 100 + 101 * 3) + 2)
    assert overview.whole_call(result, "SGD") == "optax.sgd(schedule, momentum=0.9)"
    assert all("test" not in run for run in recorded(tmp_path) if run["seed"] == 0)

    monkeypatch.delattr(Trainer, "train")
    Runner(dataclasses.replace(contest, timed=False), TASK, tmp_path).run()
    assert results.read(tmp_path / "toy.json")["entries"]["Adam"]["losses"] == result["entries"]["Adam"]["losses"]


def test_numbers_are_formatted_only_in_the_table():
    rows = [{"a | b": "x | y", "big": 12345.6, "a ÷ b": 1.2345, "list": [0.0, 4.4], "blank": None}]
    assert re.split(r" *(?<!\\)\| *", tables.markdown(rows).splitlines()[-1])[1:-1] == [
        *(r"x \| y", "12,346", "1.23×", "0 / 4.4")
    ]
    assert tables.over_seeds([-1.0, -2.0, -3.0], "negative") == "2.00 ± 0.58"
    assert tables.over_seeds([-2.0, -4.0], "log10") == "1.0e-03 (1.0e-04 to 1.0e-02)"
    assert tables.over_seeds([1.0, None]) == "diverged"


def test_the_overview_divides_the_chosen_optimizers_costs_by_its_rivals(tmp_path):
    result = run_formulas(tmp_path, {"Adam": faster(1), overview.WIDE: faster(4)}, lengths=(1 / 2, 1 / 8))
    result["entries"]["Adam"]["step seconds"] = 0.01
    result["entries"][overview.WIDE] |= {"step seconds": 0.02, "state bytes": 9000, "call": "f({})"}
    (row,) = overview.tables({"lora": result})["headline"]
    assert [row["Steps to the same loss"], row["Time to it"], row["State"]] == ["0.25×", "0.50×", "9×"]


@pytest.mark.parametrize(
    ("rival", "seconds", "ratio"),
    [("Adam", 0.5, "0.25"), ("Muon", 0.9, "0.25"), ("Muon", 0.6, "0.15"), ("Adam", 1.2, "0.30")],
    ids=["under Adam's", "within the noise", "clearly cheaper", "dearer"],
)
def test_noise_never_makes_a_step_cheaper(tmp_path, rival, seconds, ratio):
    result = run_formulas(tmp_path, {rival: faster(1), "ours": faster(4)}, lengths=(1 / 2, 1 / 8))
    result["entries"][rival]["step seconds"], result["entries"]["ours"]["step seconds"] = 1.0, seconds
    assert tables.of(result)["toy"][1][f"time ÷ {rival}'s"] == ratio


# The published results.

CONTESTS = {own.name: own for module in (race, memory, language, niches, recipes) for own in module.CONTESTS}
CONTESTS |= {own.name: own for own in (*paper.SMALL, paper.IN_FULL, *fine_tuning.CONTESTS)}


def published(name):
    return results.read(results.FOLDER / f"{name}.json")


@pytest.mark.parametrize("name", CONTESTS)
def test_a_result_is_of_todays_contest(name):
    entries, contenders = published(name)["entries"], CONTESTS[name].contenders
    assert list(entries) == list(contenders)
    for optimizer, contender in contenders.items():
        assert "{}" in contender.call()
        assert entries[optimizer]["call"] == contender.call()
        assert entries[optimizer]["knobs"].keys() >= contender.knobs.keys()


def test_a_call_shows_a_baselines_options_too():
    baseline = functools.partial(soap, weight_decay=0.01)
    assert Contender(baseline, {}).call() == "soap({}, weight_decay=0.01)"
    assert "partial(soap, weight_decay=0.01), {}" in Contender(paper.chained(baseline), {}).call()


PROBED = [
    *(("burgers", own) for own in (*niches.DEFAULT, *niches.WIDE, "Rotated Adam", "Rotated AdaBlock-32")),
    ("race-autoencoder", "AdaBlock-32 + Muon"),
    ("memory-autoencoder", "AdaBlock-16, 8 bits"),
    ("densenet-small", "AdaBlock-Clip"),
    ("recipe-fourier", "Rotated Adam"),
    ("recipe-jinns", "Rotated AdaBlock-32, untuned"),
    ("recipe-curve", "AdaBlock, one block"),
]


@pytest.mark.parametrize(("name", "optimizer"), PROBED)
def test_the_published_runs_are_of_todays_algorithm(name, optimizer, monkeypatch):
    """If this fails, run again every benchmark that has the optimizer. A probe sees only the shapes of the data."""
    for loader, shape in (("mnist", (28, 28, 1)), ("cifar100", (32, 32, 3))):
        blank = {"image": np.zeros((256, *shape), np.float32), "label": np.arange(256, dtype=np.int32) % 20}
        monkeypatch.setattr(data, loader, lambda *_, blank=blank, **__: [blank] * 3)
    contest, entry = CONTESTS[name], published(name)["entries"][optimizer]
    today = contest.trainers(contest.task(None))[optimizer].probe(entry["knobs"])
    # Where two eigenvalues are close, rounding steers a basis. So only a rotation's first 18 steps are repeatable.
    stretches = slice(3 if "Rotated" in optimizer else None)
    assert probe.agree(entry["probe"][stretches], today[stretches])


@pytest.mark.parametrize("advice", overview.HEADLINES + overview.OTHERS, ids=lambda advice: advice.contest)
def test_a_call_in_the_overview_runs_and_takes_the_steps_that_were_measured(advice):
    page = "docs/choosing.md"
    (row,) = (line for line in (ROOT / page).read_text("utf-8").splitlines() if advice.job in line)
    call, peak = re.search(r"`(.*)` *\| *(\S+)", row).groups()
    names = {"ab": ab, "jax": jax, "optax": optax, "schedule": optax.constant_schedule(float(peak))}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/choosing.md").read_text("utf-8"), re.S)[1],
        helpers := dict(names),
    )

    contest = dataclasses.replace(CONTESTS[advice.contest], shape=lambda *_: 1.0, wrap=lambda tx, *_, **__: tx)
    knobs = published(advice.contest)["entries"][advice.chosen]["knobs"]
    measured = contest.optimizer(contest.contenders[advice.chosen], Setting(knobs, 1))
    params = {name: {"kernel": jnp.ones((5, 3)), "bias": jnp.ones(3)} for name in ("hidden", "head")}
    assert helpers["hidden_kernels"](params) == hidden_kernels(params)
    summaries = jax.jit(lambda: [probe.summary(tx, params) for tx in (eval(call, helpers | names), measured)])()
    np.testing.assert_allclose(*summaries, rtol=1e-3)


def test_the_manuals_tables_are_those_of_the_result_files(tmp_path):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("*.png"))
    shutil.copy(ROOT / "README.md", tmp_path)
    python("-m", "benchmarks.redraw", "--docs", docs)
    for page in tmp_path.rglob("*.md"):
        assert page.read_bytes() == (ROOT / page.relative_to(tmp_path)).read_bytes()
    assert {x.name for x in docs.rglob("*.png")} == {x.name for x in (ROOT / "docs").rglob("*.png")}
