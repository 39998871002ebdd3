"""Compiles the native libraries. `setup.py` runs this file on its own, so it imports nothing from the package."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform as host
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PLATFORMS = ("cpu", "cuda")
COMPILER_VARIABLES = {"cpu": "CXX", "cuda": "NVCC"}
HERE = Path(__file__).resolve().parent
SOURCES = HERE / "csrc"
ACCUMULATE = "_accumulate"
"""Added to the solver's name, it names the entry point that adds a gradient to V's codes."""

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


def _packaged_nvcc() -> str | None:
    """The compiler that the `cuda` extra installs, which is not on the PATH."""
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        for file in package.files or ():
            if file.name == "nvcc":
                return str(file.locate())
    return None


def compiler(platform: str) -> list[str]:
    """The command in `CXX` or `NVCC`. Without that, the `cuda` extra's compiler, or else the one on the PATH."""
    if (command := os.environ.get(COMPILER_VARIABLES[platform])) is not None:
        return shlex.split(command)
    return [_packaged_nvcc() or "nvcc"] if platform == "cuda" else ["c++"]


def has_compiler(platform: str) -> bool:
    """Whether that command exists."""
    return bool(compiler(platform) and shutil.which(compiler(platform)[0]))


def cpu_kernels(machine: str = host.machine()) -> dict[str, tuple[str, ...]]:
    """The flags for each build of the CPU kernel. Only these may use newer instructions."""
    kernels: dict[str, tuple[str, ...]] = {"baseline": ("-DADABLOCK_KERNEL=solve_baseline",)}
    if machine.lower() in ("x86_64", "amd64"):
        kernels["avx2"] = ("-DADABLOCK_KERNEL=solve_avx2", "-mavx2", "-mfma")
        kernels["avx512"] = ("-DADABLOCK_KERNEL=solve_avx512", "-mavx512f", "-mavx512dq", "-mfma")
    return kernels


def source_flags() -> list[str]:
    """Where our headers and XLA's are, and what to name the entry points."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise BuildError("jaxlib, which has XLA's headers, is not installed.")
    headers = Path(jaxlib.origin).parent / "include"
    names = f"-DADABLOCK_HANDLER={handler_symbol()}", f"-DADABLOCK_ACCUMULATOR={handler_symbol()}{ACCUMULATE}"
    return ["-I", str(SOURCES), "-isystem", str(headers), *names]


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
