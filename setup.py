"""Builds the native solver into the package. The metadata is in setup.cfg."""

import runpy
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

NATIVE = Path("adablock_optax", "_src", "solvers", "native")


class NativeDistribution(Distribution):
    """A distribution that has compiled code, though no Python extension module."""

    def has_ext_modules(self) -> bool:
        """Makes setuptools run `build_ext`."""
        return True


class BuildNative(build_ext):
    """Builds each library that it can. The package works without them."""

    def run(self) -> None:
        """Builds in the source tree for an editable install, and else into the wheel."""
        toolchain = runpy.run_path(str(NATIVE / "toolchain.py"))
        folder = NATIVE if self.inplace or self.editable_mode else self.build_lib / NATIVE
        for platform in toolchain["PLATFORMS"]:
            try:
                toolchain["build"](platform, folder)
            except toolchain["BuildError"] as error:
                print(f"Skipping the native {platform} solver. {error}", file=sys.stderr)


class AnyPythonWheel(bdist_wheel):
    """The libraries do not use Python's C API, so one wheel serves every Python."""

    def get_tag(self) -> tuple[str, str, str]:
        """Keeps only the platform tag."""
        return "py3", "none", super().get_tag()[2]


setup(distclass=NativeDistribution, cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel})
