"""`python -m adablock_optax.build`: compiles the native solvers in place, for the installed jaxlib."""

import argparse
import filecmp
import importlib.metadata
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from adablock_optax._src.solvers import platforms
from adablock_optax._src.solvers.native import cpu, cuda, jax_plugins, library, toolchain, trial


def _fault(platform: str, path: Path) -> str | None:
    """Loads a library as the optimizers would, and tries it if there is a device. Says what went wrong, if anything."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Another job may be using the card.
    solver = cpu.CpuSolver(path) if platform == "cpu" else cuda.CudaSolver(path=path)
    loaded = library.load(path, solver.target, platform)
    if isinstance(loaded, str):
        return loaded
    device = platforms.local_device(platform)
    return None if device is None else trial.fault(solver, device, 16)


def _fault_in_new_process(platform: str, path: Path) -> str | None:
    """A library can crash the process that loads it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_fault, platform, path).result()
        except BrokenProcessPool:
            return "crashed the process that loaded it"


def _advice(platform: str, fault: str) -> str:
    variable, compiler = toolchain.COMPILER_VARIABLES[platform], " ".join(toolchain.compiler(platform))
    if platform == "cpu" and ("GLIBCXX" in fault or "CXXABI" in fault):
        return (
            "That compiler's C++ library is newer than the one that Python loads. Use the system's compiler, or link "
            f'the library in: CXX="{compiler} -static-libstdc++" python -m adablock_optax.build'
        )
    needs = " It needs a Turing card or newer, and a driver for that compiler's CUDA." if platform == "cuda" else ""
    return f"It was built by '{compiler}'.{needs} To use another compiler, name it in {variable}."


def _destinations() -> list[Path]:
    """Where the libraries go: beside this code, and into the installed package if it has the same native sources.

    The two differ in a clone that pip has installed, where `python -m` runs the clone's code.
    """
    within = toolchain.HERE.relative_to(Path(__file__).resolve().parents[1])
    packages = importlib.metadata.distributions(name="adablock-optax")
    installed = [Path(str(package.locate_file(within))).resolve() for package in packages]
    digest = toolchain.source_digest(toolchain.SOURCES)
    alike = [folder for folder in installed if toolchain.source_digest(folder / toolchain.SOURCES.name) == digest]
    return list(dict.fromkeys([toolchain.HERE, *alike]))


def _share(platform: str, path: Path) -> None:
    """Copies a library to wherever it is missing or different. A process that has the old one keeps that."""
    for destination in _destinations():
        target = toolchain.library_path(platform, destination)
        if target.exists() and filecmp.cmp(path, target, shallow=False):
            print(f"Kept {target}, which is up to date")
            continue
        with tempfile.TemporaryDirectory(dir=destination) as beside:
            Path(shutil.copy(path, beside)).replace(target)
        print(f"Built {target}")


def install(
    platform: str, flags: tuple[str, ...] = (), architectures: tuple[int, ...] | None = None, force: bool = False
) -> None:
    """Keeps a library that is as requested and works. Else builds one, and puts it in place only once it has loaded.

    So the library that pip built is kept, although pip may have used another nvcc and an older jaxlib's headers.
    """
    stamp = toolchain.request_stamp(platform, flags, architectures)
    present = toolchain.library_path(platform, toolchain.HERE)
    if not force and toolchain.holds(present, stamp) and _fault_in_new_process(platform, present) is None:
        _share(platform, present)
        return
    print(f"Compiling the {platform} solver with {' '.join(toolchain.compiler(platform))}", flush=True)
    with tempfile.TemporaryDirectory(dir=toolchain.HERE) as folder:
        print(toolchain.build(platform, Path(folder), flags, architectures), end="")
        built = toolchain.library_path(platform, Path(folder))
        if fault := _fault_in_new_process(platform, built):
            raise toolchain.BuildError(f"The new {platform} library {fault}. {_advice(platform, fault)}")
        _share(platform, built)


def main() -> None:
    """Builds the CPU library, and the CUDA one if nvcc is found. One that is up to date is only checked."""
    parser = argparse.ArgumentParser(prog="python -m adablock_optax.build", description=main.__doc__)
    parser.add_argument("--platform", choices=toolchain.PLATFORMS, help="build only this library")
    parser.add_argument("--registers", action="store_true", help="print each CUDA kernel's registers and spills")
    parser.add_argument(
        "--architectures", type=int, nargs="+", metavar="SM", help="in place of this machine's GPUs: 90 is an H100"
    )
    parser.add_argument("--force", action="store_true", help="build even if nothing has changed")
    args = parser.parse_args()
    wanted = [args.platform] if args.platform else toolchain.PLATFORMS
    for platform in wanted:
        if platform == "cuda" and not args.platform and not toolchain.has_compiler("cuda"):
            print(
                "There is no nvcc, so no CUDA solver. For a GPU, install the `cuda` extra and run this again. With "
                "JAX's CUDA 12 plugin the extra has no nvcc, so put a CUDA 12 toolkit's on the PATH."
            )
            continue
        flags = ("-Xptxas=-v",) if args.registers and platform == "cuda" else ()
        try:
            install(platform, flags, args.architectures and tuple(args.architectures), args.force or bool(flags))
        except (toolchain.BuildError, OSError, ValueError) as error:
            parser.exit(1, f"{error}\n")
    if "cuda" in wanted and (fault := jax_plugins.fault()):
        parser.exit(1, f"{fault}\n")


if __name__ == "__main__":
    main()
