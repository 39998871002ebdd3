"""A job of two `jax.distributed` processes, of which one may lack the native library."""

import socket
from concurrent.futures import ThreadPoolExecutor

import chex
import numpy as np
import pytest

from tests.helpers import python, relative


def run_job(scenario, folder):
    """What each process saved, and what it printed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run_process(index):
        printed = python("-m", "tests.two_processes", scenario, address, index, folder / f"{index}.npz")
        return np.load(folder / f"{index}.npz"), printed

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run_process, range(2)))


@pytest.mark.parametrize(("scenario", "solver"), [("one is broken", "eigh"), ("both are whole", "native")])
@pytest.mark.matrix
def test_both_train_with_the_same_solver(scenario, solver, tmp_path):
    for saved, printed in run_job(scenario, tmp_path):
        assert saved["solver"] == solver
        assert ("is not built" in printed) == (solver == "eigh")
        assert saved["last_loss"] < 0.5 * saved["first_loss"]
        chex.assert_trees_all_close(*relative(saved["sharded"], saved["alone"]), rtol=0, atol=1e-4)


def test_one_that_asks_alone_goes_on_and_a_broken_one_that_comes_too_late_says_so(tmp_path):
    (first, _), (second, _) = run_job("one is broken and late", tmp_path)
    assert first["solver"] == "native"
    assert "Process 1 cannot use the native solver" in str(second["solver"])
    assert "python -m adablock_optax.build" in str(second["solver"])
