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
"""A release's: Turing, Ampere (whose code Ada runs too), Hopper, and Blackwell's data-centre and desktop cards."""
ARCHITECTURES_VARIABLE = "ADABLOCK_ARCHITECTURES"
NEWEST_PTX = 90
"""Of several architectures, the last whose PTX is kept. It serves the cards numbered between Blackwell's two."""
CAPABILITY_ATTRIBUTES = (75, 76)
"""What the driver calls the major and the minor part of a card's compute capability."""
TRIVIAL_KERNEL = "__global__ void fill(float* x) { *x = 1; }\nvoid launch(float* x) { fill<<<1, 1>>>(x); }\n"


class BuildError(RuntimeError):
    """A compiler is missing, or it failed."""


def library_path(platform: str, folder: Path = HERE) -> Path:
    """Where the platform's library goes."""
    return folder / f"libadablock-{platform}.so"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def source_digest(folder: Path) -> str:
    """A short hash of the Python, C++ and CUDA files in a folder."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".h", ".cc", ".cu"))
    return _digest([(path.relative_to(folder).as_posix(), path.read_text("utf-8")) for path in files])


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


def _ask_driver(function: str, *arguments: int) -> int | None:
    """The number that one of the NVIDIA driver's functions writes to its first argument. None if there is no answer."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    driver.cuInit(0)  # With no card this fails, and so does every later question but that of the version.
    answer = ctypes.c_int()
    return None if getattr(driver, function)(ctypes.byref(answer), *arguments) else answer.value


def _driver_cuda() -> int | None:
    """The newest major version of CUDA that this machine's driver runs, if it has a driver."""
    version = _ask_driver("cuDriverGetVersion")
    return version // 1000 if version else None


def _cards() -> set[int]:
    """The architectures of this machine's GPUs, such as 90 for an H100."""
    found = set()
    for index in range(_ask_driver("cuDeviceGetCount") or 0):
        device = _ask_driver("cuDeviceGet", index) or 0
        major, minor = (_ask_driver("cuDeviceGetAttribute", part, device) or 0 for part in CAPABILITY_ATTRIBUTES)
        found.add(10 * major + minor)
    return found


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


def _xla_headers() -> Path:
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise BuildError("jaxlib, which has XLA's headers, is not installed.")
    return Path(jaxlib.origin).parent / "include"


def source_flags() -> list[str]:
    """Where our headers and XLA's are, and what to name the entry point."""
    return ["-I", str(SOURCES), "-isystem", str(_xla_headers()), f"-DADABLOCK_HANDLER={handler_symbol()}"]


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode:
        raise BuildError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}")
    return done.stdout


def _named_architectures() -> tuple[int, ...] | None:
    """Those that the environment asks for, if it asks."""
    text = os.environ.get(ARCHITECTURES_VARIABLE, "").strip()
    if text == "all":
        return tuple(number for number in ARCHITECTURES if number in _known_architectures())
    if not all(word.isdecimal() for word in text.split()):
        raise ValueError(f'{ARCHITECTURES_VARIABLE} must be "all" or numbers such as "80 90", got "{text}".')
    return tuple(map(int, text.split())) or None


def _known_architectures() -> list[int]:
    """Those that nvcc can compile for, from the oldest that our kernels run on."""
    listed = map(int, re.findall(r"compute_(\d+)", _run(*compiler("cuda"), "--list-gpu-arch")))
    return sorted({number for number in listed if number >= ARCHITECTURES[0]})


def cuda_targets(architectures: tuple[int, ...] | None = None) -> list[str]:
    """The flags for these architectures, or else for those in the environment, or else for this machine's cards.

    Each gets machine code. There is also PTX, which a later card's driver compiles when it loads the library. So with
    no card, or one that is newer than nvcc, PTX is all that gets built.

    Raises:
        ValueError: If an architecture that was asked for cannot be built.
    """
    known, named = _known_architectures(), architectures or _named_architectures()
    if unknown := set(named or ()).difference(known):
        raise ValueError(f"There is no architecture {min(unknown)} to build for. This nvcc offers {known}.")
    wanted = named or _cards()
    exact = sorted(set(known).intersection(wanted))
    older = [max(number for number in known if number <= card) for card in wanted if card >= ARCHITECTURES[0]]
    ptx = max((number for number in older if number <= NEWEST_PTX), default=min(older, default=ARCHITECTURES[0]))
    machine_code = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in exact]
    return [*machine_code, f"-gencode=arch=compute_{ptx},code=compute_{ptx}"]


def _own_flags(platform: str, architectures: tuple[int, ...] | None) -> list[str]:
    return [*NVCC_FLAGS, *cuda_targets(architectures)] if platform == "cuda" else [*CXX_FLAGS]


def request_stamp(platform: str, flags: tuple[str, ...] = (), architectures: tuple[int, ...] | None = None) -> str:
    """Text that a library holds if it was built from today's sources, with these flags and any named compiler.

    Raises:
        BuildError: If there is no compiler.
    """
    if not has_compiler(platform):
        raise BuildError(f"The {platform} compiler, '{shlex.join(compiler(platform))}', was not found.")
    every_flag = _own_flags(platform, architectures), flags, cpu_kernels()
    return f"adablock request {_digest((handler_symbol(), every_flag, _named_compiler(platform), host.machine()))}"


def tools_stamp(platform: str) -> str:
    """Text that a library holds if it was built by today's compiler, with the installed jaxlib's headers."""
    version = _run(*compiler(platform), "--version")
    return f"adablock tools {_digest((version, source_digest(_xla_headers() / 'xla' / 'ffi')))}"


def holds(library: Path, *stamps: str) -> bool:
    """Whether the library exists and has all these stamps. It is not loaded."""
    return library.exists() and all(stamp.encode() in library.read_bytes() for stamp in stamps)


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
    stamps = f"{request_stamp(platform, flags, architectures)}, {tools_stamp(platform)}"
    command = [*compiler(platform), *_own_flags(platform, architectures), *source_flags(), *flags]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        inputs = [SOURCES / "cuda" / "handler.cu"]
        if platform == "cpu":
            kernel, handler = SOURCES / "cpu" / "kernel.cc", SOURCES / "cpu" / "handler.cc"
            units: dict[str, list[str | Path]] = {name: [*extra, kernel] for name, extra in cpu_kernels().items()}
            inputs = compile_objects(command, units | {"handler": [handler]}, Path(temporary))
        library, label = library_path(platform, Path(temporary)), Path(temporary, "stamps.cc")
        label.write_text(f'__attribute__((visibility("default"))) char adablock_stamps[] = "{stamps}";\n', "utf-8")
        output = _run(*command, "-shared", *inputs, SOURCES / "algorithm" / "quadrature.cc", label, "-o", library)
        library.replace(library_path(platform, folder))  # A process that has the old one loaded keeps it.
    return output
