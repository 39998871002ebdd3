"""Counts each CUDA kernel's instructions, bytes and registers, with no card. It needs nvcc, cuobjdump and nvdisasm.

One warp of the H100's machine code is run in a simulator, on a sound state, and its result is checked against float64.
The method is the resolvents, and no row is aligned. Instructions are counted for blocks on an earlier axis, and then on
the last. The times that follow from the counts are a model, and not a measurement. It ignores the slower instructions,
and latency, which at sizes 16 and 32 the solve's registers leave only eight warps on a processor to hide.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from adablock_optax._src.solvers.native import cuda, toolchain
from adablock_optax._src.storage import encoding, packing
from benchmarks.harness import cli, results
from benchmarks.kernels import library, warp

SIZES, BITS = (8, 10, 16, 32), (32, 8)
INSTRUCTIONS_A_SECOND, BYTES_A_SECOND = 33e12, 3e12
"""About an H100's: 132 processors with 128 lanes at 1.9 GHz, and nine tenths of its memory's peak."""
ADAMW_BYTES = 28
"""It reads g, m, v and the weight, and writes m, v and the update."""
OTHER_BYTES = {32: 24, 8: 28}
"""XLA's passes read g and m and write m, then read the step and the weight and write the update. Codes add seeds."""
TOLERANCE = 2e-3
DECAY, EPS = 0.9, 0.01


class Cost(NamedTuple):
    """A kernel's instructions and bytes for each weight. An instruction counts once for each thread of its warp."""

    kernel: library.Kernel
    instructions: float
    bytes: float

    @property
    def seconds(self) -> float:
        """In the model, the slower of the two hides the other entirely."""
        return max(self.instructions / INSTRUCTIONS_A_SECOND, self.bytes / BYTES_A_SECOND)


def kernels_for(every: list[library.Kernel], size: int, bits: int) -> list[library.Kernel]:
    """V's update and the solve."""
    team = f"TeamILi{next(n for n in cuda.KERNEL_SIZES if n >= size)}E"
    update, moment = ("floats", "Float") if bits == 32 else ("codes", "Coded")
    patterns = f"accumulate_{update}.*{team}", f"solve_blocks.*{team}.*{moment}Moment"
    return [next(kernel for kernel in every if re.search(pattern, kernel.symbol)) for pattern in patterns]


@jax.jit
def decoded_after(sample: encoding.Sample, rates: encoding.Rates) -> jax.Array:
    """V, once plain JAX has added the gradient to its codes."""
    return encoding.decode(encoding.accumulate(sample, rates))


def sound_leaf(size: int, bits: int, along_last_axis: bool) -> tuple[library.Leaf, np.ndarray]:
    """A leaf of 33 blocks whose rows are not aligned, and their steps after one more gradient, in the leaf's shape."""
    rng = np.random.default_rng(0)
    past = rng.normal(size=(33, 4 * size, size))
    matrix, (gradient, direction) = past.swapaxes(1, 2) @ past / (4 * size), rng.normal(size=(2, 33, size))
    rates = encoding.Rates(DECAY, 1 - DECAY, dither=0.0)
    if bits == 32:
        row = np.arange(size)[:, None]
        arrays = {"moment": matrix[:, row, (row + np.arange(packing.slots_for(size))) % size]}
        matrix = DECAY * matrix + (1 - DECAY) * gradient[:, :, None] * gradient[:, None, :]
    else:
        variance, seeds = matrix.diagonal(0, 1, 2), rng.integers(2**32, size=(33, size), dtype=np.uint32)
        codes = rng.integers(-12, 12, (33, size, encoding.slots(size)), np.int8)
        arrays = {"moment": variance[..., None], "codes": codes, "seeds": seeds}
        matrix = np.array(
            decoded_after(encoding.Sample(gradient, encoding.Coded(variance, codes), seeds), rates), float
        )
    values, vectors = np.linalg.eigh(matrix)
    step = np.einsum("nij,nj,nkj,nk->ni", vectors, 1 / (np.sqrt(values) + EPS), vectors, direction)

    def placed(blocks: Any) -> np.ndarray:
        """Along the last axis they lie end to end, and one more coordinate makes a short block."""
        blocks = np.asarray(blocks, np.float32 if blocks.dtype == float else None)
        if along_last_axis:
            return np.concatenate([*blocks, blocks[0, :1]])[None, :, None]
        return blocks.swapaxes(0, 1)[None]

    kept = 1 if bits == 32 else 1 - encoding.shrinkage(arrays["codes"])
    numbers = {"rates": np.float32(rates), "scalars": np.float32([1, EPS, 0, 1e30, 1e3, kept])}
    arrays |= {"gradient": gradient, "direction": direction, "result": np.nan * step}
    return library.Leaf(size, **numbers, **{name: placed(x) for name, x in arrays.items()}), placed(step)


def costs(path: Path, sizes: tuple[int, ...] = SIZES) -> dict[tuple[int, int, bool], list[Cost]]:
    """Those of V's update and of the solve, by the blocks' size, V's bits, and whether they lie along the last axis."""
    every = library.kernels(path)
    chosen = {(size, bits): kernels_for(every, size, bits) for bits in BITS for size in sizes}
    code, found = library.machine_code(path, sorted({k for pair in chosen.values() for k in pair})), {}
    for (size, bits), kernels in chosen.items():
        for along_last_axis in (False, True):
            leaf, expected = sound_leaf(size, bits, along_last_axis)
            warps = [warp.Warp(parameters, leaf.memory) for parameters in (leaf.for_update(), leaf.for_solve())]
            for own, kernel in zip(warps, kernels, strict=True):
                own.run(code[kernel])
            is_done = ~np.isnan(result := leaf.arrays["result"])
            if not is_done.any() or np.abs(result - expected)[is_done].max() > TOLERANCE * np.abs(expected).max():
                raise RuntimeError(f"For blocks of {size} in {bits} bits, the kernels or the simulator are wrong.")
            weights = is_done.sum()
            found[size, bits, along_last_axis] = [
                Cost(kernel, 32 * own.issued / weights, own.touched.sum() / weights)
                for own, kernel in zip(warps, kernels, strict=True)
            ]
    return found


def tables(found: dict[tuple[int, int, bool], list[Cost]]) -> dict[str, list[dict[str, Any]]]:
    """A row for each kernel, and one for each whole update. The model takes the dearer of the two axes."""
    counts, model = [], []
    for size, bits in dict.fromkeys(key[:2] for key in found):
        seconds, row = [], {"b": size, "nu_bits": bits}
        for name, *both in zip(
            ("update of V", "solve"), found[size, bits, False], found[size, bits, True], strict=True
        ):
            _, registers, local_bytes, shared_bytes = both[0].kernel
            instructions = [round(cost.instructions) for cost in both]
            counts.append(
                {"kernel": name, **row, "instructions": instructions, "bytes": round(both[0].bytes)}
                | {"registers": registers, "spilled": local_bytes, "shared, kB": round(shared_bytes / 1e3, 1)}
            )
            seconds.append(max(cost.seconds for cost in both))
        rest, adamw = OTHER_BYTES[bits] / BYTES_A_SECOND, ADAMW_BYTES / BYTES_A_SECOND
        times = {"update of V": seconds[0], "solve": seconds[1], "the rest": rest, "AdamW": adamw}
        model.append(
            row | {name: 1e12 * time for name, time in times.items()} | {"all ÷ AdamW": (sum(seconds) + rest) / adamw}
        )
    return {"kernel counts": sorted(counts, key=lambda row: row["kernel"], reverse=True), "kernel model": model}


if __name__ == "__main__":
    args = cli.parser(__doc__, reads_data=False).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        toolchain.build("cuda", Path(folder), architectures=(90,))
        counted = tables(costs(toolchain.library_path("cuda", Path(folder))))
    version = subprocess.run([*toolchain.compiler("cuda"), "--version"], capture_output=True, text=True, check=True)
    results.save(args.results / "kernels.json", nvcc=re.findall(r"V([\d.]+)", version.stdout)[0], tables=counted)
