"""Builds the native solver into the package, and chooses the `cuda` extra. The other metadata is in setup.cfg."""

import importlib.metadata
import runpy
import shutil
import site
import sys
from pathlib import Path
from types import SimpleNamespace

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.config.setupcfg import read_configuration

NATIVE = Path("adablock_optax", "_src", "solvers", "native")


class NativeDistribution(Distribution):
    """A distribution that has compiled code, though no Python extension module."""

    def has_ext_modules(self) -> bool:
        """Makes setuptools run `build_ext`."""
        return True


class BuildNative(build_ext):
    """Builds each library that it can. The package works without them."""

    def run(self) -> None:
        """Builds in the source tree, where the next install finds the libraries. A wheel gets copies."""
        toolchain = SimpleNamespace(**runpy.run_path(str(NATIVE / "toolchain.py")))
        for platform in reversed(toolchain.PLATFORMS):  # CUDA first, so that a mistyped architecture shows at once.
            library = toolchain.library_path(platform, NATIVE)
            packaged = self.build_lib / library
            packaged.unlink(missing_ok=True)
            try:
                if not toolchain.holds(library, toolchain.request_stamp(platform), toolchain.tools_stamp(platform)):
                    print(f"Compiling the native {platform} solver", flush=True)
                    toolchain.build(platform, NATIVE)
            except toolchain.BuildError as error:
                print(f"Skipping the native {platform} solver. {error}", file=sys.stderr)
                continue
            if not (self.inplace or self.editable_mode):
                packaged.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(library, packaged)


class AnyPythonWheel(bdist_wheel):
    """The libraries do not use Python's C API, so one wheel serves every Python."""

    def get_tag(self) -> tuple[str, str, str]:
        """Keeps only the platform tag."""
        return "py3", "none", super().get_tag()[2]


def extras() -> dict[str, list[str]]:
    """Adds `cuda`, which keeps to JAX's CUDA 12 plugin where that is installed, since a second plugin breaks JAX.

    No requirement can depend on what is installed, so we look. pip takes the environment's packages off `sys.path`
    while it builds, but `site` still knows where they are.
    """
    declared = read_configuration("setup.cfg")["options"]["extras_require"]
    in_venv = sys.prefix != sys.base_prefix
    folders = site.getsitepackages() + ([] if in_venv else [site.getusersitepackages()])
    has_cuda12 = any(importlib.metadata.distributions(name="jax-cuda12-plugin", path=folders))
    return declared | {"cuda": declared["cuda12" if has_cuda12 else "cuda13"]}


setup(
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel},
    extras_require=extras(),
)
