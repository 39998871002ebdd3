"""Reads the kernels out of a CUDA library, and launches one warp of each as `csrc/cuda/launch.h` would."""

import importlib.metadata
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adablock_optax._src.solvers import quadrature
from benchmarks.kernels import warp

TOOLS = ("cuobjdump", "nvdisasm")


class Kernel(NamedTuple):
    """A kernel's symbol, and what the compiler gave it. Local memory is where registers spill."""

    symbol: str
    registers: int
    local_bytes: int
    shared_bytes: int


def tool(name: str) -> str | None:
    """The program from NVIDIA's wheel, or else from the PATH."""
    wheels = importlib.metadata.distributions(name=f"nvidia-cuda-{name}")
    packaged = (str(file.locate()) for wheel in wheels for file in wheel.files or () if file.name == name)
    return next(packaged, None) or shutil.which(name)


def _dumped(library: Path, *options: str) -> str:
    cuobjdump, nvdisasm = map(tool, TOOLS)
    if not cuobjdump or not nvdisasm:
        raise SystemExit("This needs `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`.")
    environment = os.environ | {"NVDISASM_PATH": str(Path(nvdisasm).parent)}
    command = [cuobjdump, "-arch", "sm_90", *options, str(library)]
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout


def kernels(library: Path) -> list[Kernel]:
    """All of a library's kernels for sm_90."""
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", _dumped(library, "-res-usage"))
    return [Kernel(symbol, *map(int, numbers)) for symbol, *numbers in found]


def machine_code(library: Path, wanted: list[Kernel]) -> dict[Kernel, list[warp.Instruction]]:
    """The instructions of these kernels."""
    text = _dumped(library, "-sass", "-fun", ",".join(kernel.symbol for kernel in wanted))
    listings = dict(re.findall(r"Function : (\w+)(.*?)(?=Function :|\Z)", text, re.S))
    return {kernel: warp.parsed(listings[kernel.symbol]) for kernel in wanted}


class Leaf:
    """A leaf's arrays in a simulated card's memory, and the kernels' parameters for its whole blocks.

    The parameters are the bytes of the structs in `csrc/problem.h`.

    Attributes:
        arrays: Views of that memory, by name: moment, gradient, direction, result, rates and scalars, and perhaps
            codes and seeds. Those in the leaf's shape are `[outer, run, inner, ...]`.
    """

    def __init__(self, size: int, **arrays: np.ndarray) -> None:
        starts = np.cumsum([256, *(array.nbytes + -array.nbytes % 256 for array in arrays.values())]).tolist()
        self.memory, self._at = np.zeros(starts[-1], np.uint8), dict(zip(arrays, starts, strict=False))
        self.arrays = {name: np.ndarray(x.shape, x.dtype, self.memory, self._at[name]) for name, x in arrays.items()}
        for name, array in arrays.items():
            self.arrays[name][...] = array

        outer, run, inner = arrays["gradient"].shape
        self._geometry, self._blocks = struct.pack("3qi4x", outer, run, inner, size), outer * (run // size) * inner
        self._segment = struct.pack("i4x2q", size, 0, self._blocks) + _divisor(run // size) + _divisor(inner)
        self._codes, self._layout = bytes(16), struct.pack("i4x", arrays["moment"].shape[-1])
        if (codes := arrays.get("codes")) is not None:
            self._codes = struct.pack("q2i", self._at["codes"], codes.itemsize, codes.shape[-1])
            in_words = (width := codes[0, 0, 0].nbytes) % 4 == 0
            self._layout = self._codes + struct.pack("?7x", in_words) + _divisor(width // 4 if in_words else width)

    def for_update(self) -> bytes:
        """The parameters of `accumulate_floats` or `accumulate_codes`."""
        if "codes" in self.arrays:
            task = self._pointers("moment") + self._codes + self._pointers("gradient", "seeds", "rates")
            return self._geometry + task + self._segment + self._layout
        task = self._pointers("moment", "gradient", "rates") + struct.pack("q", 1)
        return self._geometry + task + self._segment + _divisor(self._blocks)

    def for_solve(self) -> bytes:
        """The parameters of `solve_blocks`, for the resolvents."""
        task = self._pointers("moment", "direction", "peaks", "scalars", "result", "new_peaks")
        task += struct.pack("2i", self.arrays["moment"].shape[-1], 0) + self._codes
        nodes, weights, _ = quadrature.rule(np.dtype(np.float32))
        no_records, first_pass = bytes(24), bytes(4)
        return (
            self._geometry
            + task
            + self._segment
            + self._layout
            + no_records
            + first_pass
            + nodes.tobytes()
            + weights.tobytes()
        )

    def _pointers(self, *names: str) -> bytes:
        return struct.pack(f"{len(names)}q", *(self._at.get(name, 0) for name in names))


def _divisor(value: int) -> bytes:
    shift = (value - 1).bit_length()
    return struct.pack("qQi4x", value, -(-(2 ** (63 + shift)) // value), shift)
