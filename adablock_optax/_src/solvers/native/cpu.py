"""The native solver on a CPU, with one block in each SIMD lane."""

import dataclasses
from pathlib import Path

import numpy as np

from adablock_optax._src.solvers.interface import CodeSolver
from adablock_optax._src.solvers.native import library, toolchain
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.storage.encoding import Coded, Rates, Sample

PATH = toolchain.library_path("cpu")
TARGET = "adablock_solve"


@dataclasses.dataclass(frozen=True)
class CpuSolver(CodeSolver):
    """Takes float32 and float64 blocks of up to 128."""

    name = "native"
    path: Path = PATH

    def runs_on(self, platform: str) -> bool:
        """Only a CPU."""
        return platform == "cpu"

    def refusal(self, size: int, dtype: np.dtype) -> str | None:
        """Refuses larger blocks."""
        if size <= library.MAX_SIZE and dtype in (np.float32, np.float64):
            return None
        return f"The native solver takes float32 or float64 blocks of up to {library.MAX_SIZE}, got {dtype} of {size}."

    def obstacle(self, size: int) -> str | None:
        """The library may be missing, stale or refused."""
        fault = library.load(self.path, TARGET, "cpu")
        if not isinstance(fault, str):
            return None
        return (
            f"The native CPU solver {fault}. Install a C++17 compiler (g++ or clang++) and run "
            "`python -m adablock_optax.build`."
        )

    def solve_locally(self, operands: Operands, scalars: Scalars, size: int, axis: int) -> Solution:
        """Solves one device's blocks."""
        return library.call(TARGET, operands, scalars, size, axis)

    def solve(self, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str) -> Solution:
        """Solves every device's blocks."""
        return library.on_each_device(self.solve_locally, operands, scalars, size, axis, platform)

    def accumulate(self, sample: Sample, rates: Rates, size: int, axis: int, platform: str) -> Coded:
        """Adds a gradient to every device's codes."""
        return library.accumulate_on_each_device(TARGET, sample, rates, size, axis)
