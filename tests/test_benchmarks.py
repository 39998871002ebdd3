"""The benchmark harness, on made-up data."""

import bz2
import functools
import gzip
import hashlib
import http.server
import json
import math
import shutil
import threading

import chex
import numpy as np
import optax
import pytest
from sklearn.datasets import dump_svmlight_file

import adablock_optax as ab
from benchmarks import accelerator, memory, online, race
from benchmarks.harness import data, report
from benchmarks.harness.study import LIBRARY, SEEDS, Study, search
from benchmarks.harness.training import Contender, Setting, Task, Trainer
from benchmarks.paper.terms import MLP
from tests.helpers import ROOT, normal, python, relative

ADAM = Contender(lambda tuned: optax.adam(tuned.schedule, b2=tuned.knob), 1e-2, (0.99, 0.9))


@pytest.fixture(scope="module")
def task():
    split = {"image": normal(64, 5), "label": np.arange(64, dtype=np.int32) % 3}
    return Task(MLP(3), split, split, split, 16)


@pytest.mark.parametrize("best", [0.011, 1.0, 1.3, 90.0])
def test_the_search_ends_with_its_best_rate_inside(best):
    losses = search(lambda rate: math.inf if rate > 200 else math.log(rate / best) ** 2, 1.0, 5, 2)
    found = min(losses, key=losses.get)
    assert min(losses) < found < max(losses)
    assert abs(math.log(found / best)) < math.log(2) / 2
    assert len(losses) == 5 or not 0.5 < best < 2


@pytest.mark.parametrize(("finalists", "rate", "runs"), [(1, 0.02, 4), (3, 0.01, 10)])
def test_finalists_undo_one_seeds_luck(task, tmp_path, monkeypatch, finalists, rate, runs):
    def loss(self, name, setting):
        assert setting.seed not in SEEDS
        lucky = setting.seed == 0 and setting.rate == 0.02
        return abs(math.log2(setting.rate / 0.01)) - 1.1 * lucky

    monkeypatch.setattr(Study, "loss", loss)
    study = Study(tmp_path / "runs.jsonl", task, {"SGD": Contender(lambda tuned: optax.sgd(tuned.schedule), 0.01)})
    assert study.tune("SGD", 10, 4, 2, finalists) == (Setting(rate, 0.0, 10, 0), runs)


def test_the_crossing_is_interpolated_in_the_log_of_the_length():
    ladder = {100: [2.9, 3.0, 3.1], 400: [0.9, 1.0, 1.1]}
    assert race.crossing(ladder, 2.0) == pytest.approx((200, 0.1 * math.log(4) / 2))
    assert race.crossing(ladder, 0.5) is None


def test_the_race_finds_a_known_gain(task, tmp_path, monkeypatch):
    def loss(self, name, setting):
        speed = {"AdamW": 1, "faster": 3}[name]
        return 10 - math.log(speed * setting.steps) + math.log(setting.rate / 0.01) ** 2 + 0.001 * setting.seed

    monkeypatch.setattr(Study, "loss", loss)
    target, entries = race.compete(Study(tmp_path / "runs.jsonl", task, {"AdamW": ADAM, "faster": ADAM}), 900)
    assert race.steps_needed(entries["faster"].ladder, 900, target)["fewer steps"] == "3.00×"


def test_the_share_of_a_known_gain_that_codes_keep(task, tmp_path, monkeypatch):
    def loss(self, name, setting):
        gain = {"AdamW": 0, "AdaBlock-16": 1, "AdaBlock-16, 16 bits": 1, "AdaBlock-16, 8 bits": 0.8}[name]
        return 5 - gain + math.log(setting.rate / 0.008) ** 2 + 0.1 * setting.seed + (setting.knob != 0.999)

    monkeypatch.setattr(Study, "loss", loss)
    study = Study(tmp_path / "runs.jsonl", task, dict.fromkeys(memory.contenders(task, plotted=False), ADAM))
    row = memory.gain_kept(study, 10, 0.999, 1)
    assert (row["kept at 16"], row["kept at 8"]) == ("100% ± 0%", "80% ± 0%")
    assert float(row["AdamW"]) == pytest.approx(5.2, abs=0.05)


def test_an_interrupted_run_goes_on_exactly(task, tmp_path, monkeypatch):
    trainer, setting, checkpoint = Trainer(task, ADAM), Setting(1e-2, 0.99, 10, 1), tmp_path / "run.checkpoint"
    expected, batches = trainer.run(setting, None), Task.batches

    def interrupted(self, seed, start):
        yield from (batch for _, batch in zip(range(6), batches(self, seed, start), strict=False))
        raise KeyboardInterrupt

    monkeypatch.setattr(Task, "batches", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.run(setting, checkpoint, save_every=0)
    chex.assert_trees_all_equal(*relative(trainer.run(setting, checkpoint), expected))  # Four steps are left.
    assert not checkpoint.exists()


def test_a_race_is_recorded_and_never_run_twice(task, tmp_path, monkeypatch):
    contenders = {"AdamW": ADAM, "SGD": Contender(lambda tuned: optax.sgd(tuned.schedule), 0.1)}
    study = Study(tmp_path / "runs.jsonl", task, contenders)
    target, entries = race.compete(study, 40)
    race.summarize(tmp_path / "race-toy.json", study, 40, target, entries)
    rows = json.loads((tmp_path / "race-toy.json").read_text("utf-8"))["tables"]["race-toy"]
    assert rows[0]["fewer steps"] == "1.00×"
    assert all("test" not in record for record in study.records.values() if record["seed"] == 0)
    # SGD at a far too low rate must come out behind.
    tuned = entries["AdamW"].setting
    repeated = race.repeat(study, 40, [("SGD", tuned._replace(rate=tuned.rate / 100)), ("AdamW", tuned)], (6, 7))[::-1]
    assert [row["steps to target"] == "not bracketed" for row in repeated] == [False, True]
    assert repeated[0]["fewer steps"] == "1.00×"
    assert repeated[0]["loss at 20 steps"] != rows[0]["loss at 20 steps"]
    monkeypatch.delattr(Trainer, "run")
    assert race.compete(Study(tmp_path / "runs.jsonl", task, contenders), 40) == (target, entries)


@pytest.mark.parametrize("changed", ["_src/stages/moments.py", "_src/solvers/native/csrc/algorithm/resolvents.h"])
def test_a_change_to_the_library_repeats_its_runs_and_not_the_baselines(task, tmp_path, monkeypatch, changed):
    contenders = {"AdamW": ADAM, "AdaBlock": Contender(lambda tuned: ab.adablock(tuned.schedule), 0.01)}

    def optimizers_recorded_after_a_study_with(library):
        monkeypatch.setattr("benchmarks.harness.study.LIBRARY", library)
        study = Study(tmp_path / "runs.jsonl", task, contenders)
        for name in contenders:
            study.run(name, Setting(0.01, 0.9, 2, 0))
        return [json.loads(line)["optimizer"] for line in study.path.read_text("utf-8").splitlines()]

    same, edited = (shutil.copytree(LIBRARY, tmp_path / name) for name in ("same", "edited"))
    (edited / changed).write_text("")
    assert optimizers_recorded_after_a_study_with(LIBRARY) == ["AdamW", "AdaBlock"]
    assert optimizers_recorded_after_a_study_with(same) == ["AdamW", "AdaBlock"]
    assert optimizers_recorded_after_a_study_with(edited) == ["AdamW", "AdaBlock", "AdaBlock"]


def test_loaders_check_their_files(tmp_path, monkeypatch):
    with pytest.raises(data.DataError, match=r"Neither train\.lc\.norm\.tok\.en nor"):
        data.multi30k(tmp_path, "en")
    for split in ("train", "val", "test_2016_flickr"):
        (tmp_path / f"{split}.lc.norm.tok.en.gz").write_bytes(gzip.compress(b"a dog .\n"))
    with pytest.raises(data.DataError, match=r"train\.lc.*SHA-256"):
        data.multi30k(tmp_path, "en")
    monkeypatch.setattr(data, "SHA256", dict.fromkeys(data.SHA256, hashlib.sha256(b"a dog .\n").hexdigest()))
    assert data.multi30k(tmp_path, "en") == [["a dog ."]] * 3
    (tmp_path / "val.lc.norm.tok.en.gz").write_bytes(gzip.compress(b"a dog .\n")[:-6])
    with pytest.raises(data.DataError, match=r"val\.lc.*damaged"):
        data.multi30k(tmp_path, "en")
    (tmp_path / "train.bin").write_bytes(bytes(data.CIFAR_RECORD + 1))
    with pytest.raises(data.DataError, match="within a record"):
        data.cifar100(tmp_path)


def test_a_download_is_fetched_once_and_checked(tmp_path, monkeypatch):
    for split in ("train", "val", "test_2016_flickr"):
        (tmp_path / f"{split}.lc.norm.tok.en").write_bytes(b"a dog .\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(data, "SHA256", dict.fromkeys(data.SHA256, hashlib.sha256(b"a dog .\n").hexdigest()))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(data, "MULTI30K_URL", f"http://127.0.0.1:{server.server_port}/")
        assert data.multi30k(None, "en") == [["a dog ."]] * 3
        with pytest.raises(data.DataError, match=r"Could not download.*--data"):
            data.multi30k(None, "de")
        server.shutdown()
    assert data.multi30k(None, "en") == [["a dog ."]] * 3


@pytest.mark.parametrize("method", ["plain", "bounds", "amsgrad"])
def test_the_accelerator_check_passes_a_right_solver_and_fails_a_wrong_one(method, monkeypatch):
    assert accelerator.error_against_float64("native", 4, 0, method) < accelerator.TOLERANCE
    monkeypatch.setattr(ab, "precondition", functools.partial(ab.precondition, 0.1))
    assert accelerator.error_against_float64("native", 4, 1, method) > accelerator.TOLERANCE


def test_online_learning_reads_libsvm_files(tmp_path):
    features = normal(300, 6)
    dump_svmlight_file(features, features[:, 0] > 0, str(tmp_path / "toy"))
    stream = online.libsvm(tmp_path / "toy", tmp_path / "toy")
    method = online.methods("dual averaging", 6)["ADA-FD"]
    weights, mistakes = online.play(method, True, 1.0, 0.1, stream.features, stream.labels)
    assert mistakes.sum() < 40
    assert np.mean(features @ weights * stream.labels > 0) > 0.95
    with pytest.raises(data.DataError, match="absent"):
        online.libsvm(tmp_path / "absent", tmp_path / "toy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty", b"", "empty has no examples"),
        ("recoded", b"1 1:1\n2 1:2\n", r"recoded has the labels \[2.0\]"),
        ("cut.gz", gzip.compress(b"1 1:1\n" * 99)[:-9], "Could not read.*cut.gz"),
        ("cut.bz2", bz2.compress(b"1 1:1\n" * 99)[:-9], "Could not read.*cut.bz2"),
    ],
    ids=["empty", "recoded", "gzip", "bzip2"],
)
def test_a_bad_libsvm_test_file_is_named(tmp_path, name, content, message):
    (tmp_path / "train").write_text("-1 1:1\n1 1:2\n")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(data.DataError, match=message):
        online.libsvm(tmp_path / "train", tmp_path / name)


def test_the_manuals_tables_are_those_of_the_result_files(tmp_path):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("*.png"))
    shutil.copy(ROOT / "README.md", tmp_path)
    python("-m", "benchmarks.redraw", "--results", report.RESULTS, "--docs", docs)
    for page in tmp_path.rglob("*.md"):
        assert page.read_bytes() == (ROOT / page.relative_to(tmp_path)).read_bytes()
    assert {x.name for x in docs.rglob("*.png")} == {x.name for x in (ROOT / "docs").rglob("*.png")}
