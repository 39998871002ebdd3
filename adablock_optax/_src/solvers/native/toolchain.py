"""Compiles the native libraries. `setup.py` runs this file on its own, so it imports nothing from the package."""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform as host
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PLATFORMS = ("cpu", "cuda")
COMPILER_VARIABLES = {"cpu": "CXX", "cuda": "NVCC"}
HERE = Path(__file__).resolve().parent
SOURCES = HERE / "csrc"

CXX_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno")
# Division and square roots to within two units in the last place are enough, and take far fewer instructions.
NVCC_FLAGS = (
    *("-std=c++17", "-O3", "-ftz=true", "-prec-div=false", "-prec-sqrt=false", "--threads=0"),
    "-Xcompiler=-fPIC,-fvisibility=hidden",
)
ARCHITECTURES = (75, 80, 90, 100, 120)
"""Turing, Ampere (whose code Ada runs too), Hopper, and Blackwell's data-centre and desktop cards."""
NEWEST_PTX = 90
"""Every later card can compile this one's PTX, also those that are numbered between Blackwell's two."""
TRIVIAL_KERNEL = "__global__ void fill(float* x) { *x = 1; }\nvoid launch(float* x) { fill<<<1, 1>>>(x); }\n"


class BuildError(RuntimeError):
    """A compiler is missing, or it failed."""


def library_path(platform: str, folder: Path = HERE) -> Path:
    """Where the platform's library goes."""
    return folder / f"libadablock-{platform}.so"


def source_digest(folder: Path) -> str:
    """A short hash of the Python, C++ and CUDA files in a folder."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".h", ".cc", ".cu"))
    contents = [(path.relative_to(folder).as_posix(), path.read_text("utf-8")) for path in files]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:12]


@functools.cache
def handler_symbol() -> str:
    """The name of a library's entry point. It changes with the sources, so a stale library lacks it."""
    return f"adablock_solve_{source_digest(SOURCES)}"


def _found_nvccs() -> tuple[str, ...]:
    """The compiler that the `cuda` extra installs, which is not on the PATH, and then the one that is."""
    packages = importlib.metadata.distributions(name="nvidia-cuda-nvcc")
    packaged = [str(file.locate()) for package in packages for file in package.files or () if file.name == "nvcc"]
    return tuple(dict.fromkeys(filter(None, map(shutil.which, [*packaged, "nvcc"]))))


def _with_runtime(nvcc: list[str]) -> list[str]:
    """NVIDIA's wheels keep CUDA's runtime in `lib`, but their nvcc looks for it in `lib64`."""
    if nvcc and (program := shutil.which(nvcc[0])):
        folder = Path(program).resolve().parent.parent / "lib"
        if (folder / "libcudart_static.a").exists() and f"-L{folder}" not in nvcc:
            return [*nvcc, f"-L{folder}"]
    return nvcc


def _driver_cuda() -> int | None:
    """The newest major version of CUDA that this machine's driver runs, if it has a driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else version.value // 1000


def _nvcc_fault(nvcc: list[str]) -> str | None:
    """Why this compiler is of no use here, if it is not."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trivial.cu")
        source.write_text(TRIVIAL_KERNEL, "utf-8")
        try:
            release, driver = re.search(r"release (\d+)", _run(*nvcc, "--version")), _driver_cuda()
            if release and driver and int(release[1]) > driver:
                return f"is for CUDA {release[1]}, and this machine's driver runs only CUDA {driver}."
            _run(*nvcc, *NVCC_FLAGS, "-shared", source, "-o", source.with_suffix(".so"))
        except (BuildError, OSError) as error:
            printed = str(error).split(" failed:\n", 1)[-1].splitlines()
            errors = [line for line in printed if re.search("error|fatal|cannot", line)] or printed
            return "\n    ".join(["cannot build a trivial kernel:", *errors[:3]])
    return None


@functools.cache
def _working_nvcc(programs: tuple[str, ...]) -> str:
    """The first that can build for this machine. NVIDIA's wheels do not pin one another, so theirs may not."""
    faults = ""
    for program in programs:
        if (fault := _nvcc_fault(_with_runtime([program]))) is None:
            print(faults, end="", file=sys.stderr)
            return program
        faults += f"{program} {fault}\n"
    raise BuildError(
        f"No CUDA compiler works. These were tried:\n{faults}For CUDA 13, this package's `cuda` extra brings a "
        "compiler whose parts match. Otherwise put a CUDA toolkit's nvcc on the PATH, or name it in NVCC."
    )


def _named_compiler(platform: str) -> list[str] | None:
    command = os.environ.get(COMPILER_VARIABLES[platform])
    return None if command is None else shlex.split(command)


def compiler(platform: str) -> list[str]:
    """The command in `CXX` or `NVCC`. Without that, `c++`, or the first nvcc that works.

    Raises:
        BuildError: If there are nvccs, and none of them works.
    """
    command = _named_compiler(platform)
    if platform == "cpu":
        return ["c++"] if command is None else command
    if command is None:
        command = [_working_nvcc(found) if (found := _found_nvccs()) else "nvcc"]
    return _with_runtime(command)


def has_compiler(platform: str) -> bool:
    """Whether there is a compiler to try. This runs none."""
    if platform == "cuda" and _named_compiler(platform) is None:
        return bool(_found_nvccs())
    return bool(compiler(platform) and shutil.which(compiler(platform)[0]))


def cpu_kernels(machine: str = host.machine()) -> dict[str, tuple[str, ...]]:
    """The flags for each build of the CPU kernel. Only these may use newer instructions."""
    kernels: dict[str, tuple[str, ...]] = {"baseline": ("-DADABLOCK_KERNEL=solve_baseline",)}
    if machine.lower() in ("x86_64", "amd64"):
        kernels["avx2"] = ("-DADABLOCK_KERNEL=solve_avx2", "-mavx2", "-mfma")
        kernels["avx512"] = ("-DADABLOCK_KERNEL=solve_avx512", "-mavx512f", "-mavx512dq", "-mfma")
    return kernels


def source_flags() -> list[str]:
    """Where our headers and XLA's are, and what to name the entry point."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise BuildError("jaxlib, which has XLA's headers, is not installed.")
    headers = Path(jaxlib.origin).parent / "include"
    return ["-I", str(SOURCES), "-isystem", str(headers), f"-DADABLOCK_HANDLER={handler_symbol()}"]


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode:
        raise BuildError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}")
    return done.stdout


def cuda_targets(architectures: tuple[int, ...] | None = None) -> list[str]:
    """The flags that compile each architecture from its own PTX. By default, all of ours that this nvcc knows."""
    if architectures is None:
        known = _run(*compiler("cuda"), "--list-gpu-arch").split()
        architectures = tuple(number for number in ARCHITECTURES if f"compute_{number}" in known)
    ptx = max((number for number in architectures if number <= NEWEST_PTX), default=None)
    codes = {n: f"[sm_{n},compute_{n}]" if n == ptx else f"sm_{n}" for n in architectures}
    return [f"-gencode=arch=compute_{number},code={code}" for number, code in codes.items()]


def compile_objects(command: list[str], units: dict[str, list[str | Path]], folder: Path) -> list[Path]:
    """Compiles each unit, given as its own arguments by name, to an object file. They run side by side."""
    objects = [folder / f"{name}.o" for name in units]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda arguments, path: _run(*command, "-c", *arguments, "-o", path), units.values(), objects))
    return objects


def build(
    platform: str, folder: Path, flags: tuple[str, ...] = (), architectures: tuple[int, ...] | None = None
) -> str:
    """Builds the platform's library into `folder`, and returns what the compiler printed."""
    if not has_compiler(platform):
        raise BuildError(f"The {platform} compiler, '{shlex.join(compiler(platform))}', was not found.")
    own_flags = [*NVCC_FLAGS, *cuda_targets(architectures)] if platform == "cuda" else CXX_FLAGS
    command = [*compiler(platform), *own_flags, *source_flags(), *flags]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        inputs = [SOURCES / "cuda" / "handler.cu"]
        if platform == "cpu":
            kernel, handler = SOURCES / "cpu" / "kernel.cc", SOURCES / "cpu" / "handler.cc"
            units: dict[str, list[str | Path]] = {name: [*extra, kernel] for name, extra in cpu_kernels().items()}
            inputs = compile_objects(command, units | {"handler": [handler]}, Path(temporary))
        library = library_path(platform, Path(temporary))
        output = _run(*command, "-shared", *inputs, SOURCES / "algorithm" / "quadrature.cc", "-o", library)
        library.replace(library_path(platform, folder))  # A process that has the old one loaded keeps it.
    return output
