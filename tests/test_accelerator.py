"""The check of a GPU or a TPU: every row at a tiny size, and the care that it takes of a short visit."""

import functools
import json
import os
import pickle
import sys
import time

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import adablock_optax as ab
from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import accuracy, processes, rows
from benchmarks.accelerator.processes import FAILED, LATE
from benchmarks.tasks import modern

TINY = rows.Machine("cpu", "cpu", small=True)


@pytest.fixture
def visit(tmp_path, monkeypatch):
    """Runs the command with its jobs in this process, where equal ones run once. Returns its status and its rows."""
    outcome = functools.cache(lambda pickled: pickle.loads(pickled)()())

    def run(jobs, width, deadline):
        return [(key, outcome(pickle.dumps(job))) for key, job in jobs.items()]

    def visit(*options):
        monkeypatch.setattr(sys, "argv", ["accelerator", "--results", str(tmp_path), *options])
        with pytest.raises(SystemExit) as stop:
            command.main()
        tables = (json.loads(path.read_text("utf-8"))["tables"] for path in tmp_path.glob("*.json"))
        found = {(title, row.pop("row")): row for each in tables for title, table in each.items() for row in table}
        return stop.value.code, found

    monkeypatch.setattr(processes, "run", run)
    monkeypatch.setattr("cpuinfo.get_cpu_info", dict)  # It takes a second.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return visit


@pytest.fixture
def shared_programs(tmp_path):
    """Many rows compile the same tiny programs."""

    def use_cache(folder, least_seconds):
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)
        compilation_cache.reset_cache()

    before = jax.config.jax_compilation_cache_dir, jax.config.jax_persistent_cache_min_compile_time_secs
    use_cache(str(tmp_path / "cache"), 0)
    yield
    use_cache(*before)


@pytest.mark.exhaustive
@pytest.mark.examples
@pytest.mark.parametrize(("options", "parts"), [((), rows.check), (("--language",), rows.language_contest)])
def test_every_row_gives_figures_at_a_tiny_size(visit, shared_programs, options, parts):
    status, found = visit(*options)
    on_a_card = [key for part in parts(TINY._replace(small=False)) for key in part.rows]
    assert (status, list(found)) == (False, on_a_card)
    assert all(row and all(0 < figure < np.inf for figure in row.values()) for row in found.values())
    assert all("÷ AdamW" in row for row in found.values() if "ms" in row)
    assert all(row["loss"] < np.log(128) for row in found.values() if "loss" in row)


@pytest.mark.parametrize("platform", ["cuda", "tpu", "other"])
def test_each_kind_of_device_has_rows_that_can_be_sent_to_a_process(platform):
    machine = rows.Machine(platform, "a card", small=False)
    parts = pickle.loads(pickle.dumps(rows.check(machine) + rows.language_contest(machine)))
    titles = {title for part in parts for title, _ in part.rows}
    assert ("The native solver against float64" in titles) == (platform == "cuda")
    assert all(len(part.rows) <= 16 for part in parts if any("float64" not in title for title, _ in part.rows))


def test_the_language_model_has_its_size_and_enough_text():
    task = modern.six_layers()
    variables = jax.eval_shape(lambda: task.model.init(jax.random.key(0), next(task.batches(0)), False))
    assert sum(x.size for x in jax.tree.leaves(variables)) == 6 * 12 * 384**2 + 2 * 128 * 384
    assert task.epoch >= rows.LANGUAGE_STEPS


@pytest.mark.parametrize("method", ["plain", "bounds", "amsgrad"])
def test_a_right_solver_passes_and_a_wrong_one_fails(method, monkeypatch):
    assert accuracy.check("native", 4, 0, method, [(67, 11)])()["error"] < accuracy.TOLERANCE
    monkeypatch.setattr(ab, "precondition", functools.partial(ab.precondition, 0.1))
    with pytest.raises(ArithmeticError, match="an error of"):
        accuracy.check("native", 4, 1, method, [(67, 11)])


def test_a_second_visit_does_only_what_the_first_left(visit, monkeypatch):
    asked, answers = [], {"AdamW": {"ms": 2.0}, "Muon": {"problem": FAILED}, "adablockw": {"problem": LATE}}

    def run(jobs, width, deadline):
        if "device" in jobs:
            return [("device", {"platform": "tpu", "card": "TPU v6"})]
        asked.append((width, [name for _, name in jobs]))
        return [(key, answers[key[1]]) for key in jobs]

    monkeypatch.setattr(processes, "run", run)
    options = "--only", "GPT-2 small: the update . (AdamW|Muon|adablockw)$"
    assert visit(*options)[0] == 1
    answers |= {"Muon": {"ms": 6.0}, "adablockw": {"ms": 10.0}}
    status, found = visit(*options)
    assert (status, [row["÷ AdamW"] for row in found.values()]) == (0, [1, 3, 5])
    assert asked == [(1, ["AdamW", "Muon", "adablockw"]), (1, ["adablockw"]), (1, ["Muon", "adablockw"])]
    monkeypatch.setattr(jax, "__version__", "another")
    visit(*options)
    assert asked[3:] == asked[:1]


@pytest.mark.parametrize("options", [("--only", "("), ("--only", "absent"), ("--workers", "0"), ("--minutes", "0")])
def test_a_bad_option_is_refused(visit, capsys, options):
    status, found = visit(*options)
    assert not found
    assert options[0] in capsys.readouterr().err or status == "No row matches 'absent'."


def logged(log, name, fault=None):
    """A job that logs its phases. It goes on from compiling only once every job of its wave has begun."""

    def note(phase):
        with log.open("a") as file:
            print(phase, name, file=file)

    def measure():
        note("measure")
        if fault == "crash":
            os._exit(1)
        note("done")
        return {"name": name}

    note("compile")
    while log.read_text().count("compile") < 4:
        time.sleep(0.01)
    if fault == "raise":
        raise ValueError("a typo\nand more")
    return measure


def test_jobs_compile_together_and_measure_alone_and_a_failure_costs_one_row(tmp_path):
    log, faults = tmp_path / "log", {"a": None, "b": "raise", "c": "crash", "d": None, "e": None}
    jobs = {name: functools.partial(logged, log, name, fault) for name, fault in faults.items()}
    assert dict(processes.run(jobs, 4, time.monotonic() + 500)) == {
        **{name: {"name": name} for name in "ade"},
        "b": {"problem": "FAILED: ValueError: a typo"},
        "c": {"problem": "FAILED: its process crashed"},
    }
    later = "measure a, done a, measure c, measure d, done d, compile e, measure e, done e"
    assert log.read_text().splitlines()[4:] == later.split(", ")


def test_a_job_that_hangs_is_ended_and_no_wave_starts_late():
    jobs = {"hangs": functools.partial(time.sleep, 500)}
    assert list(processes.run(jobs, 1, time.monotonic() + 1)) == [("hangs", {"problem": LATE})]
    assert not processes.CONTEXT.active_children()
    assert list(processes.run(jobs, 1, time.monotonic())) == []


def test_a_build_that_hangs_is_ended(tmp_path, monkeypatch, capsys):
    (tmp_path / "python").write_text("#!/bin/sh\nsleep 500\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    command.build_solver("cuda", 0.1)
    assert "did not build" in capsys.readouterr().out
