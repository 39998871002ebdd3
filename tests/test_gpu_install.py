"""The `cuda` extra, the choice of nvcc and of architectures, and when to build. Compilers are stand-ins."""

import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

from adablock_optax import build
from adablock_optax._src.solvers.native import jax_plugins, toolchain
from tests.helpers import ROOT, python
from tests.test_install import copy_of_the_source

PTXAS_ERROR = "ptxas fatal : Unsupported .version 9.5"
WITHIN = toolchain.HERE.relative_to(ROOT.resolve())


def add_package(site, name, version, *files):
    record = site / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (record / "RECORD").write_text("".join(f"{file},,\n" for file in files))


def add_nvcc(path, release=13, error=None, known=(70, 75, 80, 86, 89, 90, 100, 103, 120)):
    """Its output is its arguments and the stamps. It adds a line to `builds`, beside itself, for each library."""
    path.parent.mkdir(parents=True, exist_ok=True)
    working = f"""for word; do
            case $word in *stamps.cc) read stamps < "$word"; echo >> {path.parent}/builds;; esac
        done
        echo "$* $stamps" > "$word" """
    failing = f"echo 'In file included from here'; echo '{error}'; exit 1"
    path.write_text(f"""#!/bin/sh
        case "$*" in
            *--version) echo "release {release}.0";;
            *--list-gpu-arch) echo {" ".join(f"compute_{number}" for number in known)};;
            *) {failing if error else working};;
        esac
    """)
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only folder of packages, on a machine with no driver and with only `bin` on the PATH."""
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(toolchain, "_ask_driver", lambda *question: None)
    monkeypatch.delenv(toolchain.ARCHITECTURES_VARIABLE, raising=False)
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


@pytest.mark.parametrize(("count", "answers"), [(3, "12 [75, 120]"), (0, "12 []")])
def test_the_drivers_version_and_the_cards_are_read_from_its_library(tmp_path, count, answers):
    source = tmp_path / "driver.cc"
    source.write_text("""
        static int error = 3, cards[][2] = {{7, 5}, {12, 0}, {7, 5}};
        extern "C" {
        int cuInit(unsigned) { return error = COUNT ? 0 : 100; }
        int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
        int cuDeviceGetCount(int* count) { *count = 3; return error; }
        int cuDeviceGet(int* device, int index) { *device = 10 + index; return error; }
        int cuDeviceGetAttribute(int* x, int which, int device) { *x = cards[device - 10][which - 75]; return error; }
        }
    """)
    command = [*toolchain.compiler("cpu"), f"-DCOUNT={count}", "-shared", "-fPIC", source]
    subprocess.run([*command, "-o", tmp_path / "libcuda.so.1"], check=True)
    code = "import runpy, sys; x = runpy.run_path(sys.argv[1]); print(x['_driver_cuda'](), sorted(x['_cards']()))"
    assert python("-c", code, toolchain.__file__, LD_LIBRARY_PATH=str(tmp_path)).strip() == answers


@pytest.mark.parametrize(
    ("cards", "named", "codes"),
    [
        ([], "", "compute_75"),
        ([90], "", "sm_90 compute_90"),
        ([89, 75], "", "sm_75 sm_89 compute_89"),
        ([120], "", "sm_120 compute_120"),
        ([130], "", "compute_120"),  # Newer than nvcc.
        ([70], "", "compute_75"),  # Too old for our kernels.
        ([75], "80 90", "sm_80 sm_90 compute_90"),
        ([75], "all", "sm_75 sm_80 sm_90 sm_100 sm_120 compute_90"),
    ],
)
def test_only_the_architectures_that_are_needed_are_built(site, tmp_path, monkeypatch, cards, named, codes):
    add_nvcc(tmp_path / "bin" / "nvcc")
    monkeypatch.setattr(toolchain, "_cards", lambda: set(cards))
    monkeypatch.setenv(toolchain.ARCHITECTURES_VARIABLE, named)
    expected = [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in codes.split()]
    assert toolchain.cuda_targets() == expected


def test_a_release_has_only_the_architectures_that_its_nvcc_knows(site, tmp_path, monkeypatch):
    add_nvcc(tmp_path / "bin" / "nvcc", known=(75, 80, 90))
    monkeypatch.setenv(toolchain.ARCHITECTURES_VARIABLE, "all")
    assert [flag.split("=")[-1] for flag in toolchain.cuda_targets()] == ["sm_75", "sm_80", "sm_90", "compute_90"]


@pytest.mark.parametrize(("named", "message"), [("sm_90", 'numbers such as "80 90"'), ("9", "no architecture 9 ")])
def test_a_mistyped_architecture_is_refused(site, tmp_path, monkeypatch, capsys, named, message):
    add_nvcc(tmp_path / "bin" / "nvcc")
    monkeypatch.setenv(toolchain.ARCHITECTURES_VARIABLE, named)
    monkeypatch.setattr(sys, "argv", ["build", "--platform", "cuda"])
    with pytest.raises(SystemExit, match="1"):
        build.main()
    assert message in capsys.readouterr().err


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
    ],
)
def test_the_command_fails_if_jax_has_a_stale_plugin(site, monkeypatch, capsys, plugins, remedy):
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


@pytest.fixture
def clone(site, tmp_path, monkeypatch):
    """The folder for the libraries in a clone, on a machine whose nvcc builds ones that pass their check."""
    folder = tmp_path / "clone" / WITHIN
    folder.mkdir(parents=True)
    add_nvcc(tmp_path / "bin" / "nvcc")
    monkeypatch.setattr(build, "__file__", str(tmp_path / "clone" / "adablock_optax" / "build.py"))
    monkeypatch.setattr(build, "_fault_in_new_process", lambda *arguments: None)
    monkeypatch.setattr(toolchain, "HERE", folder)
    return folder


@pytest.mark.parametrize("same_sources", [True, False])
def test_a_build_in_a_clone_reaches_the_installed_package(site, clone, same_sources):
    add_package(site, "adablock-optax", "0.1.0")
    shutil.copytree(toolchain.SOURCES, site / WITHIN / "csrc")
    if not same_sources:
        (site / WITHIN / "csrc" / "older.h").touch()
    build.install("cuda")
    assert "handler.cu" in toolchain.library_path("cuda", clone).read_text()
    assert toolchain.library_path("cuda", site / WITHIN).exists() == same_sources


@pytest.mark.parametrize("change", [None, "found nvcc", "named nvcc", "sources", "card", "fault", "force"])
def test_the_command_builds_again_only_if_the_library_will_not_do(clone, tmp_path, monkeypatch, change):
    build.install("cuda")
    if change == "found nvcc":
        add_nvcc(tmp_path / "bin" / "nvcc", release=12)
    elif change == "named nvcc":
        monkeypatch.setenv("NVCC", "nvcc -w")
    elif change == "sources":
        monkeypatch.setattr(toolchain, "handler_symbol", lambda: "later")
    elif change == "card":
        monkeypatch.setattr(toolchain, "_cards", lambda: {90})
    elif change == "fault":
        monkeypatch.setattr(build, "_fault_in_new_process", lambda _, path: "is bad" if path.parent == clone else None)
    build.install("cuda", force=change == "force")
    assert (tmp_path / "bin" / "builds").read_text().count("\n") == (1 if change in (None, "found nvcc") else 2)


@pytest.mark.toolchain
def test_pip_builds_again_only_if_the_sources_or_the_tools_have_changed(tmp_path):
    source, nvcc = copy_of_the_source(tmp_path), tmp_path / "bin" / "nvcc"

    def builds_after(hook="build_wheel", **env):
        code = f"from setuptools import build_meta; build_meta.{hook}('dist')"
        python("-c", code, cwd=source, **{"PYTHONPATH": "", "CXX": "absent", "NVCC": str(nvcc)} | env)
        return (tmp_path / "bin" / "builds").read_text().count("\n")

    def packaged():
        (wheel,) = (source / "dist").glob("*.whl")
        return f"{WITHIN}/libadablock-cuda.so" in zipfile.ZipFile(wheel).namelist()

    add_nvcc(nvcc)
    assert (builds_after("build_editable"), packaged()) == (1, False)
    shutil.rmtree(source / "dist")
    assert (builds_after(), packaged()) == (1, True)
    add_nvcc(nvcc, release=12)
    assert builds_after() == 2
    (source / WITHIN / "csrc" / "later.h").touch()
    assert builds_after() == 3
    assert (builds_after(NVCC="none"), packaged()) == (3, False)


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
