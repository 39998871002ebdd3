"""The native solver on an NVIDIA GPU, with a team of threads on each block. It has never run on one.

V's triangle is in registers for blocks of up to 64, and in local memory above that. Every kernel fits the shared memory
of a T4.
"""

import ctypes
import dataclasses
from pathlib import Path

import jax
import numpy as np

from adablock_optax._src.solvers import agreement, platforms
from adablock_optax._src.solvers.native import library, toolchain, trial
from adablock_optax._src.solvers.native.solver import NativeSolver

PATH = toolchain.library_path("cuda")
KERNEL_SIZES = (4, 8, 16, 32, 64, library.MAX_SIZE)
"""A leaf takes the first kernel that is large enough for its blocks, as in `with_team` of cuda/team.h."""

_faults: dict[tuple[str, int, bool], str | None] = {}
"""The outcome of each kernel's one trial in this process, and of its one trial with codes."""


@dataclasses.dataclass(frozen=True)
class CudaSolver(NativeSolver):
    """Takes float32 blocks of up to 128, with each kernel that has solved known problems on this machine.

    The tests give it a library that emulates CUDA, with a `platform` of "cpu" and its own `target`.

    Attributes:
        needs_device: If false, a machine with no GPU can still lower the unchecked call for one.
        scratch_share: The share of a leaf's blocks that get scratch at once. QL sweeps take the rest in further
            turns, as they do on any large leaf. The trial lowers this to try that on a small one.
    """

    path: Path = PATH
    platform: str = "cuda"
    target: str = "adablock_solve_cuda"
    needs_device: bool = True
    scratch_share: float = 1.0

    def refusal(self, size: int, dtype: np.dtype) -> str | None:
        """Refuses larger blocks, and float64."""
        if size <= library.MAX_SIZE and dtype == np.float32:
            return None
        return f"On a GPU the native solver takes float32 blocks of up to {library.MAX_SIZE}, got {dtype} of {size}."

    def obstacle(self, size: int) -> str | None:
        """The library may be missing, stale or refused, and its kernel may fail, in any of the job's processes."""
        return self._shared_obstacle(size, coded=False)

    def obstacle_to_codes(self, size: int) -> str | None:
        """Reading and updating codes may fail too."""
        return self._shared_obstacle(size, coded=True)

    def scratch(self, size: int, swept_blocks: int) -> list[jax.ShapeDtypeStruct]:
        """The library says how much it needs."""
        floats = 1  # An empty buffer may have no address.
        if swept_blocks:
            scratch_floats = self._library().adablock_scratch_floats  # type: ignore[union-attr]
            scratch_floats.argtypes, scratch_floats.restype = (ctypes.c_int, ctypes.c_int64), ctypes.c_int64
            floats = scratch_floats(size, max(1, round(self.scratch_share * swept_blocks)))
        return [jax.ShapeDtypeStruct((floats,), np.float32)]

    def _shared_obstacle(self, size: int, coded: bool) -> str | None:
        kernel_size = next(n for n in KERNEL_SIZES if n >= size)
        question = f"{self.target}/{kernel_size}-{'codes' if coded else 'floats'}"
        return agreement.shared_obstacle(self.platform, question, self._local_obstacle(kernel_size, coded))

    def _local_obstacle(self, kernel_size: int, coded: bool) -> str | None:
        device = platforms.local_device(self.platform)
        if device is None and self.needs_device:
            return "There is no local GPU on which to check the CUDA solver."
        if isinstance(loaded := self._library(), str):
            return (
                f"The CUDA solver {loaded}. Install this package with its `cuda` extra, and run "
                "`python -m adablock_optax.build`. With CUDA 12, that needs a toolkit's nvcc on the PATH."
            )
        if device is None:
            return None
        if (key := (self.target, kernel_size, coded)) not in _faults:
            _faults[key] = trial.fault(dataclasses.replace(self, scratch_share=0.25), device, kernel_size, coded)
        if _faults[key] is None:
            return None
        return (
            f"On this {device.device_kind}, the CUDA solver {_faults[key]}. It needs a Turing card (T4) or newer, and "
            "a driver for the CUDA version that built it. Update the driver, or set NVCC to a compiler that suits "
            "it and run `python -m adablock_optax.build`."
        )

    def _library(self) -> ctypes.CDLL | str:
        return library.load(self.path, self.target, self.platform)
