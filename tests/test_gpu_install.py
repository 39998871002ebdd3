"""The `cuda` extra, the choice of nvcc, and the build command's care of an install. Compilers are stand-ins."""

import os
import runpy
import shutil
import subprocess
import sys

import pytest

from adablock_optax import build
from adablock_optax._src.solvers.native import jax_plugins, toolchain
from tests.helpers import ROOT

PTXAS_ERROR = "ptxas fatal : Unsupported .version 9.5"


def add_package(site, name, version, *files):
    record = site / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (record / "RECORD").write_text("".join(f"{file},,\n" for file in files))


def add_nvcc(path, release=13, error=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    compiling = f"echo 'In file included from here'; echo '{error}'; exit 1" if error else "exit 0"
    path.write_text(f'#!/bin/sh\ncase "$*" in *--version) echo "release {release}.0";; *) {compiling};; esac\n')
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only folder of packages, on a machine with no driver and with only `bin` on the PATH."""
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(toolchain, "_driver_cuda", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("NVCC", raising=False)
    return tmp_path / "site"


def add_packaged_nvcc(site, **options):
    add_package(site, "nvidia-cuda-nvcc", "13.0.88", "nvidia/cu13/bin/nvcc")
    return add_nvcc(site / "nvidia" / "cu13" / "bin" / "nvcc", **options)


def test_the_packaged_nvcc_comes_first_and_is_told_where_its_runtime_is(site, tmp_path, monkeypatch):
    packaged, runtime = add_packaged_nvcc(site), site / "nvidia" / "cu13" / "lib"
    add_nvcc(tmp_path / "bin" / "nvcc")
    runtime.mkdir()
    (runtime / "libcudart_static.a").touch()
    assert toolchain.compiler("cuda") == [packaged, f"-L{runtime}"]
    monkeypatch.setenv("NVCC", f"{packaged} -w")
    assert toolchain.compiler("cuda") == [packaged, "-w", f"-L{runtime}"]


def test_a_packaged_nvcc_that_fails_gives_way_to_the_one_on_the_path(site, tmp_path, capsys):
    packaged, on_path = add_packaged_nvcc(site, error=PTXAS_ERROR), add_nvcc(tmp_path / "bin" / "nvcc")
    assert toolchain.compiler("cuda") == toolchain.compiler("cuda") == [on_path]
    assert capsys.readouterr().err == f"{packaged} cannot build a trivial kernel:\n    {PTXAS_ERROR}\n"


@pytest.mark.parametrize(("driver", "chosen"), [(12, "on the PATH"), (13, "packaged")])
def test_an_nvcc_newer_than_the_driver_is_passed_over(site, tmp_path, monkeypatch, driver, chosen):
    found = {"packaged": add_packaged_nvcc(site), "on the PATH": add_nvcc(tmp_path / "bin" / "nvcc", release=12)}
    monkeypatch.setattr(toolchain, "_driver_cuda", lambda: driver)
    assert toolchain.compiler("cuda") == [found[chosen]]


def test_the_drivers_version_is_read_from_its_library(tmp_path):
    source = tmp_path / "driver.cc"
    source.write_text('extern "C" int cuDriverGetVersion(int* version) { *version = 12080; return 0; }')
    command = [*toolchain.compiler("cpu"), "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, check=True)
    code = f"import runpy; print(runpy.run_path({toolchain.__file__!r})['_driver_cuda']())"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert int(printed) == 12


def test_if_no_nvcc_works_the_command_says_why_for_each(site, tmp_path, monkeypatch, capsys):
    packaged = add_packaged_nvcc(site, error=PTXAS_ERROR)
    on_path = add_nvcc(tmp_path / "bin" / "nvcc", error="error: unsupported GNU version")
    monkeypatch.setattr(sys, "argv", ["build", "--platform", "cuda"])
    with pytest.raises(SystemExit, match="1"):
        build.main()
    message = " ".join(capsys.readouterr().err.split())
    assert f"{packaged} cannot build a trivial kernel: {PTXAS_ERROR}" in message
    assert f"{on_path} cannot build a trivial kernel: error: unsupported GNU version" in message


def test_a_named_nvcc_is_never_replaced(site, tmp_path, monkeypatch):
    assert not toolchain.has_compiler("cuda")
    add_packaged_nvcc(site)
    assert toolchain.has_compiler("cuda")
    broken = add_nvcc(tmp_path / "mine", error=PTXAS_ERROR)
    monkeypatch.setenv("NVCC", broken)
    assert toolchain.compiler("cuda") == [broken]
    monkeypatch.setenv("NVCC", "none")
    assert not toolchain.has_compiler("cuda")


@pytest.mark.parametrize(
    ("plugins", "remedy"),
    [
        ({}, None),
        ({12: "0.11.1"}, None),
        ({13: "0.11.1.dev20260101+abc"}, None),
        ({12: "0.7.2"}, 'pip install "jax[cuda12]==0.11.1"'),
        ({12: "0.11.1", 13: "0.11.1"}, "pip uninstall jax-cuda13-plugin jax-cuda13-pjrt"),
    ],
)
def test_the_command_fails_if_jax_has_a_stale_or_a_second_plugin(site, monkeypatch, capsys, plugins, remedy):
    add_package(site, "jaxlib", "0.11.1")
    for cuda, version in plugins.items():
        add_package(site, f"jax-cuda{cuda}-plugin", version)
    monkeypatch.setattr(build, "install", lambda *arguments: None)
    monkeypatch.setattr(sys, "argv", ["build"])
    if remedy is None:
        assert jax_plugins.fault() is None
        return
    with pytest.raises(SystemExit, match="1"):
        build.main()
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize("same_sources", [True, False])
def test_a_build_in_a_clone_reaches_the_installed_package(site, tmp_path, monkeypatch, same_sources):
    within = toolchain.HERE.relative_to(ROOT.resolve())
    clone, installed = tmp_path / "clone" / within, site / within
    clone.mkdir(parents=True)
    add_package(site, "adablock-optax", "0.1.0")
    shutil.copytree(toolchain.SOURCES, installed / "csrc")
    if not same_sources:
        (installed / "csrc" / "older.h").touch()

    def compile_library(platform, folder, *arguments):
        toolchain.library_path(platform, folder).write_text("new")
        return ""

    monkeypatch.setattr(build, "__file__", str(tmp_path / "clone" / "adablock_optax" / "build.py"))
    monkeypatch.setattr(build, "_fault_in_new_process", lambda *arguments: None)
    monkeypatch.setattr(toolchain, "HERE", clone)
    monkeypatch.setattr(toolchain, "build", compile_library)
    build.install("cuda")
    assert toolchain.library_path("cuda", clone).read_text() == "new"
    assert toolchain.library_path("cuda", installed).exists() == same_sources


@pytest.mark.parametrize(("present", "extra"), [(None, "cuda13"), (12, "cuda12"), (13, "cuda13")])
def test_the_cuda_extra_keeps_to_the_installed_plugin(tmp_path, monkeypatch, present, extra):
    if present:
        add_package(tmp_path, f"jax-cuda{present}-plugin", "0.7.2")
    arguments = {}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("site.getsitepackages", lambda: [str(tmp_path)])
    monkeypatch.setattr("site.getusersitepackages", lambda: str(tmp_path))
    monkeypatch.setattr("setuptools.setup", arguments.update)
    runpy.run_path("setup.py")
    requirements = arguments["extras_require"]["cuda"]
    assert [line for line in requirements if line.startswith("jax")] == [f"jax[{extra}]"]
    assert any("nvcc" in line for line in requirements) == (extra == "cuda13")
