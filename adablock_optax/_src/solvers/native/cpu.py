"""The native solver on a CPU, with one block in each SIMD lane."""

import dataclasses
from pathlib import Path

import numpy as np

from adablock_optax._src.solvers import agreement
from adablock_optax._src.solvers.native import library, toolchain
from adablock_optax._src.solvers.native.solver import NativeSolver

PATH = toolchain.library_path("cpu")
TARGET = "adablock_solve"


@dataclasses.dataclass(frozen=True)
class CpuSolver(NativeSolver):
    """Takes float32 and float64 blocks of up to 128."""

    path: Path = PATH
    platform: str = "cpu"
    target: str = TARGET

    def refusal(self, size: int, dtype: np.dtype) -> str | None:
        """Refuses larger blocks."""
        if size <= library.MAX_SIZE and dtype in (np.float32, np.float64):
            return None
        return f"The native solver takes float32 or float64 blocks of up to {library.MAX_SIZE}, got {dtype} of {size}."

    def obstacle(self, size: int) -> str | None:
        """The library may be missing, stale or refused, in any of the job's processes."""
        return agreement.shared_obstacle(self.platform, self.target, self._local_obstacle())

    def _local_obstacle(self) -> str | None:
        fault = library.load(self.path, self.target, self.platform)
        if not isinstance(fault, str):
            return None
        return (
            f"The native CPU solver {fault}. Install a C++17 compiler (g++ or clang++) and run "
            "`python -m adablock_optax.build`."
        )
