"""Wheels, with and without a compiler, the demo outside the checkout, and which of the slow tests CI repeats."""

import re
import runpy
import shlex
import shutil
import subprocess
import zipfile

import pytest

from adablock_optax._src.solvers.native import toolchain
from tests.helpers import ROOT, python
from tools import digests

QUICK_COMPILER = shlex.join([*toolchain.compiler("cpu"), "-Dalways_inline=unused", "-fno-inline"])
"""It builds without the forced inlining, which is most of the compiler's time."""
STEP = """
import jax.numpy as jnp, adablock_optax as ab
print(ab.__file__, ab.solver_in_use())
for solver in ("auto", "auto", "native"):
    tx, params = ab.adablock(-1.0, solver=solver), jnp.ones((4, 3))
    try:
        print(f"{solver} gave {tx.update(params, tx.init(params))[0].mean():.2f}")
    except RuntimeError as error:
        print("raised", error)
"""


def copy_of_the_source(folder):
    source = folder / "source"
    shutil.copytree(ROOT / "adablock_optax", source / "adablock_optax", ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return source


def installed(folder, **compilers):
    """Builds a source archive and a wheel from that, and unpacks the wheel."""
    source = copy_of_the_source(folder)
    python(
        "-m",
        "build",
        "--no-isolation",
        "--skip-dependency-check",
        cwd=source,
        PYTHONPATH="",
        NVCC="absent",
        **compilers,
    )
    (wheel,) = (source / "dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("wheel"), CXX=QUICK_COMPILER)


@pytest.mark.exhaustive
@pytest.mark.toolchain
def test_a_wheel_has_the_native_solver_and_runs_the_demo(site, tmp_path):
    assert (site / "adablock_optax" / "py.typed").exists()
    assert f"{site}/adablock_optax/__init__.py native" in python("-c", STEP, cwd=tmp_path, PYTHONPATH=str(site))
    output = python("-m", "adablock_optax.demo", "--steps", 200, cwd=tmp_path, PYTHONPATH=str(site))
    rows = (re.split(r"  +", line) for line in output.splitlines() if line.startswith(("Ada", "Rotated")))
    losses = {name: float(loss) for name, _, loss, *_ in rows}
    assert "Solver: native" in output
    assert max(losses["AdaBlock"], losses["Rotated Adam"]) < losses["Adam"]
    assert (tmp_path / "adablock_demo.png").read_bytes().startswith(b"\x89PNG")


def test_with_no_compiler_auto_warns_once_and_native_says_how_to_build(tmp_path):
    site = installed(tmp_path, CXX="absent")
    output = python("-W", "always", "-c", STEP, cwd=tmp_path, PYTHONPATH=str(site))
    assert f"{site}/adablock_optax/__init__.py eigh" in output
    assert output.count("auto gave 0.50") == 2
    assert output.count("UserWarning") == 1
    assert "python -m adablock_optax.build" in output.split("raised")[1].splitlines()[0]


@pytest.mark.exhaustive
@pytest.mark.toolchain
def test_the_build_command_keeps_what_pip_built(site, tmp_path):
    arguments = "-m", "adablock_optax.build", "--platform", "cpu"
    assert python(*arguments, cwd=tmp_path, PYTHONPATH=str(site), CXX=QUICK_COMPILER).startswith(f"Kept {site}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('extern "C" void GLIBCXX_9_9(); extern "C" void f() { GLIBCXX_9_9(); }', "cannot be loaded.*-static-libstdc"),
        ("struct Crash { Crash() { __builtin_trap(); } } crash;", "crashed.*name it in CXX"),
    ],
    ids=["newer C++ library", "crash"],
)
@pytest.mark.exhaustive
@pytest.mark.toolchain
def test_the_build_command_keeps_the_old_library_if_the_new_one_does_not_load(site, tmp_path, source, message):
    (tmp_path / "wrong.cc").write_text(source)
    script = 'for last; do :; done; case $last in *.so) c++ -shared -fPIC wrong.cc -o "$last";; esac'
    (tmp_path / "compiler.sh").write_text(script)
    library = site / "adablock_optax" / "_src" / "solvers" / "native" / "libadablock-cpu.so"
    before = library.read_bytes()
    with pytest.raises(AssertionError, match=message) as failure:
        python("-m", "adablock_optax.build", cwd=tmp_path, PYTHONPATH=str(site), CXX="sh compiler.sh", NVCC="none")
    assert "Built" not in str(failure.value)
    assert library.read_bytes() == before


@pytest.mark.exhaustive
@pytest.mark.toolchain
def test_a_release_refuses_a_missing_compiler_and_a_wheel_that_lacks_a_library(site, monkeypatch):
    release = runpy.run_path(str(ROOT / "tools" / "release.py"))
    (wheel,) = (site.parent / "source" / "dist").glob("*.whl")
    with pytest.raises(SystemExit, match="lacks the cuda library"):
        release["check_libraries"](wheel)
    monkeypatch.setenv("NVCC", "absent")
    with pytest.raises(SystemExit, match="needs absent"):
        release["check_tools"]()


SLOW_TESTS = """
import os, pytest
pytestmark = pytest.mark.toolchain
def test_always(): pass
@pytest.mark.skipif("QEMU" not in os.environ, reason="needs qemu")
def test_emulated(): pass
"""


def test_ci_leaves_out_only_the_tests_that_ran_and_passed_on_the_same_files(tmp_path):
    for name, text in {"tests/test_slow.py": SLOW_TESTS, "tests/helpers.py": "", "pytest.ini": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / ".ci").mkdir()
    subprocess.run("git init -q && git add .", shell=True, cwd=tmp_path, check=True)

    def passed(*options, **env):
        env |= {"PYTEST_ADDOPTS": "-rp -p tools.digests -p xdist.plugin", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return re.findall(r"PASSED \S+::test_(\w+)", python("-m", "pytest", *options, cwd=tmp_path, **env))

    assert passed("-n", 1) == ["always"]
    assert passed(QEMU="yes") == ["emulated"]
    (tmp_path / "tests" / "helpers.py").write_text("changed = True")
    assert passed(QEMU="yes") == ["always", "emulated"]


def test_the_examples_digest_follows_the_whole_library(tmp_path):
    source = copy_of_the_source(tmp_path)
    subprocess.run("git init -q && git add .", shell=True, cwd=source, check=True)
    seen = {digests.digest(source, "examples")}
    packages = sorted(source.glob("adablock_optax/_src/*/__init__.py"))
    for path in packages:
        path.write_text("changed = True")
        seen.add(digests.digest(source, "examples"))
    assert len(seen) == 1 + len(packages) > 5
