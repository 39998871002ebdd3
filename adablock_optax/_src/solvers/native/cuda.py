"""The native solver on an NVIDIA GPU, with a team of threads on each block. It has never run on one."""

import ctypes
import dataclasses
import functools
import math
from pathlib import Path

import jax
import numpy as np

from adablock_optax._src.solvers import platforms
from adablock_optax._src.solvers.interface import CodeSolver
from adablock_optax._src.solvers.native import library, toolchain, trial
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.storage.encoding import Coded, Rates, Sample

PATH = toolchain.library_path("cuda")
KERNEL_SIZES = (4, 8, 16, 32, 64, library.MAX_SIZE)
"""A leaf takes the first kernel that is large enough for its blocks, as in `with_team` of cuda/team.h."""

_faults: dict[tuple[str, int, bool], str | None] = {}
"""The outcome of each kernel's one trial in this process, and of its one trial with codes."""


@dataclasses.dataclass(frozen=True)
class CudaSolver(CodeSolver):
    """Takes float32 blocks of up to 128, with each kernel that has solved a known problem on this machine.

    Attributes:
        needs_device: If false, a machine with no GPU can still lower the unchecked call for one.
        path: The library. The tests give one that emulates CUDA, with a `platform` of "cpu" and its own `target`.
    """

    name = "native"
    needs_device: bool = True
    path: Path = PATH
    platform: str = "cuda"
    target: str = "adablock_solve_cuda"

    def runs_on(self, platform: str) -> bool:
        """Only CUDA."""
        return platform == self.platform

    def refusal(self, size: int, dtype: np.dtype) -> str | None:
        """Refuses larger blocks, and float64."""
        if size <= library.MAX_SIZE and dtype == np.float32:
            return None
        return f"On a GPU the native solver takes float32 blocks of up to {library.MAX_SIZE}, got {dtype} of {size}."

    def obstacle(self, size: int) -> str | None:
        """The library may be missing, stale or refused, and its kernel may fail on this card."""
        if platforms.local_device(self.platform) is None and self.needs_device:
            return "There is no local GPU on which to check the CUDA solver."
        if isinstance(loaded := self._library(), str):
            return (
                f"The CUDA solver {loaded}. Install this package with its `cuda` extra, which brings a compiler, and "
                "run `python -m adablock_optax.build`."
            )
        return self._trial(size, coded=False)

    def obstacle_to_codes(self, size: int) -> str | None:
        """Reading and updating codes may fail on this card too."""
        return self._trial(size, coded=True)

    def solve_locally(self, operands: Operands, scalars: Scalars, size: int, axis: int) -> Solution:
        """Solves one device's blocks. XLA allocates the scratch, as one more result."""
        floats = 1  # An empty buffer may have no address.
        if library.needs_spectrum(operands, scalars):
            run = operands.direction.shape[axis]
            blocks = operands.direction.size // run * math.ceil(run / size)
            scratch_floats = self._library().adablock_scratch_floats  # type: ignore[union-attr]
            scratch_floats.argtypes, scratch_floats.restype = (ctypes.c_int, ctypes.c_int64), ctypes.c_int64
            floats = scratch_floats(size, blocks)
        return library.call(self.target, operands, scalars, size, axis, jax.ShapeDtypeStruct((floats,), np.float32))

    def solve(self, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str) -> Solution:
        """Solves every device's blocks."""
        return library.on_each_device(self.solve_locally, operands, scalars, size, axis, platform)

    def accumulate(self, sample: Sample, rates: Rates, size: int, axis: int, platform: str) -> Coded:
        """Adds a gradient to every device's codes."""
        return library.accumulate_on_each_device(self.target, sample, rates, size, axis)

    def _trial(self, size: int, coded: bool) -> str | None:
        if (device := platforms.local_device(self.platform)) is None:
            return None
        kernel_size = next(n for n in KERNEL_SIZES if n >= size)
        if (key := (self.target, kernel_size, coded)) not in _faults:
            accumulate = [functools.partial(library.accumulate_locally, self.target)] if coded else []
            _faults[key] = trial.fault(self.solve_locally, device, kernel_size, *accumulate)
        if _faults[key] is None:
            return None
        return (
            f"On this {device.device_kind}, the CUDA solver {_faults[key]}. It needs a Turing card (T4) or newer, and "
            "a driver for the CUDA version that built it. Update the driver, or set NVCC to a compiler that suits "
            "it and run `python -m adablock_optax.build`."
        )

    def _library(self) -> ctypes.CDLL | str:
        return library.load(self.path, self.target, self.platform)
