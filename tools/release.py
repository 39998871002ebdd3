"""Builds an sdist, and from it a manylinux wheel that holds the CPU and CUDA libraries. Then it tries the wheel.

It needs the `dev` extra, a C++17 compiler, and nvcc from the `cuda` extra or on the PATH. It uploads nothing.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from adablock_optax._src.solvers.native import toolchain

ROOT = Path(__file__).resolve().parents[1]

TRIAL = """
import ctypes, jax.numpy as jnp, adablock_optax as ab
from adablock_optax._src.solvers.native import toolchain

tx, gradient = ab.adablock(1.0, partition=ab.Full(), solver="native"), jnp.array([3.0, 4.0])
update, _ = tx.update(gradient, tx.init(gradient))
assert jnp.allclose(update, -gradient / 5, atol=1e-2), update
getattr(ctypes.CDLL(toolchain.library_path("cuda")), toolchain.handler_symbol())
print("With no compiler, the native solver works, and the CUDA library loads:", ab.__file__)
"""


def run(*command: str | Path, **options: object) -> None:
    """Runs a command, and stops with a plain message if it fails."""
    if subprocess.run(command, check=False, **options).returncode:
        raise SystemExit(f"This failed: {shlex.join(map(str, command))}")


def check_tools() -> None:
    """Says what is missing before minutes have been spent."""
    missing = [shlex.join(toolchain.compiler(name)) for name in toolchain.PLATFORMS if not toolchain.has_compiler(name)]
    if missing:
        raise SystemExit(f"A release needs {' and '.join(missing)}, which could not be found.")
    try:
        toolchain.compiler("cuda")
    except toolchain.BuildError as error:
        raise SystemExit(str(error)) from None


def check_libraries(wheel: Path) -> None:
    """An ordinary install goes on without a library that fails to build. A release must not."""
    with zipfile.ZipFile(wheel) as archive:
        present = {Path(name).name for name in archive.namelist()}
    for platform in toolchain.PLATFORMS:
        if toolchain.library_path(platform).name not in present:
            raise SystemExit(f"{wheel.name} lacks the {platform} library. The build's output above says why.")


def try_without_compiler(wheel: Path, folder: Path) -> None:
    """Installs the wheel into a new environment and uses it, with only that environment on the PATH."""
    venv.create(folder, with_pip=True)
    bare = {name: value for name, value in os.environ.items() if name not in ("CXX", "NVCC", "PYTHONPATH")}
    bare["PATH"] = str(folder / "bin")
    run(folder / "bin" / "pip", "install", "--quiet", "--only-binary=:all:", wheel, env=bare)
    run(folder / "bin" / "python", "-c", TRIAL, env=bare, cwd=folder)


def main() -> None:
    """Leaves the two files in the output folder, but only once every check has passed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="where to put the two files")
    args = parser.parse_args()
    check_tools()
    with tempfile.TemporaryDirectory() as temporary:
        built, repaired, environment = (Path(temporary, name) for name in ("built", "repaired", "environment"))
        nvcc = shlex.join(toolchain.compiler("cuda"))  # The isolated build cannot see the `cuda` extra by itself.
        settings = {"NVCC": nvcc, toolchain.ARCHITECTURES_VARIABLE: "all"}
        run(sys.executable, "-m", "build", "--outdir", built, ROOT, env=os.environ | settings)
        (sdist,), (plain_wheel,) = built.glob("*.tar.gz"), built.glob("*.whl")
        check_libraries(plain_wheel)

        # The libraries link only to what every manylinux system has, so nothing needs patching.
        run(sys.executable, "-m", "auditwheel", "repair", "--patcher=none", "--wheel-dir", repaired, plain_wheel)
        (wheel,) = repaired.glob("*manylinux*.whl")
        run(sys.executable, "-m", "auditwheel", "show", wheel)
        try_without_compiler(wheel, environment)

        args.output.mkdir(parents=True, exist_ok=True)
        for path in (sdist, wheel):
            print("Built", shutil.copy(path, args.output))


if __name__ == "__main__":
    main()
