import collections
import gc
import os

import jax
import jax.extend.backend
import pytest
from hypothesis import HealthCheck, settings


def pytest_addoption(parser):
    parser.addoption("--as-users", action="store_true", help="one device and optimized code: skips the sharding tests")
    parser.addoption("--each-value", action="store_true", help="of a matrix, only the cases that bring a new value")


def pytest_configure(config):
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle BLAS threads spin, and starve the other workers.
    gc.set_threshold(100_000)  # Tracing makes millions of objects, and few cycles.
    if not config.getoption("--as-users"):
        # Most of the suite's time is LLVM's. XLA's own passes still run.
        flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
        if jax.__version__.startswith("0.10."):  # The older emitters are twice as quick. Later versions drop them.
            flags += " --xla_cpu_use_fusion_emitters=false"
        os.environ.setdefault("XLA_FLAGS", flags)
        # Several devices are present, as on a real accelerator host.
        jax.config.update("jax_num_cpu_devices", 8)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Of a test that is marked as a matrix, every case but the first is exhaustive.

    With `--each-value`, a matrix of 10 optimizers by 2 solvers keeps 11 cases, in which each of those values occurs.
    """
    seen, repeats = collections.defaultdict(set), []
    for item in items:
        if item.get_closest_marker("matrix"):
            values = {(name, repr(value)) for name, value in item.callspec.params.items()}
            if seen[item.function]:
                item.add_marker("exhaustive")
            if config.getoption("--each-value") and values <= seen[item.function]:
                repeats.append(item)
            seen[item.function] |= values
    config.hook.pytest_deselected(items=repeats)
    items[:] = [item for item in items if item not in repeats]


def pytest_runtest_setup(item):
    if item.get_closest_marker("several_devices") and item.config.getoption("--as-users"):
        pytest.skip("needs several devices")
    solver = item.callspec.params.get("solver") if hasattr(item, "callspec") else None
    is_native_float64 = solver == "native" and "x64" in item.fixturenames
    if (is_native_float64 or item.get_closest_marker("cpu_only")) and jax.default_backend() != "cpu":
        pytest.skip("needs the CPU's solver")


settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def drop_compiled_code():
    """Thousands of live executables exhaust the process's memory maps."""
    yield
    if len(jax.extend.backend.get_backend().live_executables()) > 2000:
        jax.clear_caches()


@pytest.fixture
def small_heap():
    """Hides earlier tests' objects from the garbage collector, which JAX's leak checker runs after every trace."""
    gc.freeze()
    yield
    gc.unfreeze()
