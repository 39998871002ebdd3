"""Each CPU kernel, and the CUDA kernel on an emulation of CUDA, under sanitizers."""

import functools
import io
import itertools
import shutil
import subprocess

import cpuinfo
import jax.numpy as jnp
import numpy as np
import pytest

from adablock_optax._src.solvers.native import toolchain
from tests import reference
from tests.helpers import NATIVE

SIZES = (1, 2, 3, 4, 7, 8, 9, 10, 16, 25, 32, 33, 64, 65, 128)
FULL_TILES = tuple(
    (size, shape)
    for size, blocks in ((8, 33), (16, 33), (32, 9))
    for shape in ((2, blocks * size + 1, 1), (1, size + 3, blocks))
)
"""Sizes with a leaf's shape, on each axis. It fills some of CUDA's tiles and begins another, with no row aligned."""
RATES = [0.9, 0.1, 1, 0, 0]
TOLERANCES = {"float32": 1e-3, "float64": 1e-9}
MEMORY_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
pytestmark = pytest.mark.toolchain
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


def build_driver(folder, compiler, kernels):
    command = [*compiler, "-std=c++17", "-Wno-psabi", "-I", toolchain.SOURCES]
    units = {name: [*flags, toolchain.SOURCES / "cpu" / "kernel.cc"] for name, flags in kernels.items()}
    objects = toolchain.compile_objects(command, units | {"driver": [NATIVE / "driver.cc"]}, folder)
    quadrature = toolchain.SOURCES / "algorithm" / "quadrature.cc"
    subprocess.run([*command, *objects, quadrature, "-o", folder / "driver"], check=True)
    return folder / "driver"


def with_shapes(sizes):
    """Each size, with the shape that it asks for or else None."""
    return [size if isinstance(size, tuple) else (size, None) for size in sizes]


@functools.cache
def problems(sizes, lifted):
    """For random shapes, the driver's header and arrays, and the expected result and peaks."""
    rng, cases = np.random.default_rng(0), []
    for (size, given), (spectrum, amsgrad) in itertools.product(with_shapes(sizes), ((0, 0), (1, 0), (1, 1))):
        inner = rng.choice([1, 3, 70]) if size <= 16 else rng.integers(1, 4)
        shape = given or (rng.integers(1, 3), rng.integers(size, 3 * size + 1), inner)
        slots = size // 2 + rng.integers(1, 3)
        bounds = ((0.7, 400) if lifted else (0.7, 1.5)) if spectrum else (0, np.inf)
        eps = 1e-5 if lifted else 0.01
        direction, moment = rng.normal(size=np.prod(shape)), np.zeros((np.prod(shape), slots))
        peaks, result, new_peaks = np.zeros((3, np.prod(shape)))
        for block in reference.runs(shape, size, 1):
            matrix = reference.with_spectrum(rng, rng.uniform(*((0.8, 1.25) if lifted else (0.05, 2)), len(block)))
            if lifted:  # One coordinate stays as it is, and the others become too small for float32's floor.
                scales = np.where(np.arange(len(block)) == rng.integers(len(block)), 1, 1e-3)
                matrix, direction[block] = matrix * np.outer(scales, scales), direction[block] * scales
            moment[block] = reference.pack(matrix, slots)
            peaks[block] = amsgrad * np.sort(rng.uniform(0, 4e-7 if lifted else 4, len(block)))
            result[block], new_peaks[block] = reference.solve(2 * matrix, direction[block], eps, bounds, peaks[block])
        header = np.array([*shape, size, slots, spectrum, amsgrad, 0], np.int64)
        arrays = np.concatenate([[2, eps, *bounds, np.inf, 1], moment.ravel(), direction, *[peaks] * amsgrad])
        # Lifted eigenvalues lie around 30 times the floor, where the resolvents begin to round the floor's corner off.
        tolerance = np.abs(result).max() * (1e-3 if spectrum else 1e-2) if lifted else None
        cases.append((header, arrays, np.concatenate([result, *[new_peaks] * amsgrad]), tolerance))
    return cases


@functools.cache
def coded_problems(sizes):
    """For random shapes, the driver's header, floats and integers, and the expected result and codes."""
    rng, cases = np.random.default_rng(0), []
    for (size, given), code_type in itertools.product(with_shapes(sizes), (np.int8, np.int16)):
        inner = 35 if size in (8, 16) else rng.integers(1, 3)  # With 8 bytes a coordinate, a wide tile moves at once.
        shape = given or (rng.integers(1, 3) if size < 8 else 1, rng.integers(size, 2 * size + 1), inner)
        slots = 12 if size == 7 else max(1, size // 2)  # A small group has as many slots as its leaf's largest.
        levels, count = np.iinfo(code_type).max + 1, np.prod(shape)
        variance, direction, gradient = rng.uniform(0.5, 2, count), *rng.normal(size=(2, count))
        seeds = rng.integers(2**32, size=count, dtype=np.uint32)
        codes, new_codes = np.zeros((2, count, slots), code_type)
        result = np.zeros(count)
        for block in reference.runs(shape, size, 1):
            used = np.arange(len(block) * slots).reshape(-1, slots) < len(block) * (len(block) - 1) // 2
            codes[block] = used * rng.uniform(-1, 1, used.shape) * levels * (0.6 if size <= 4 else 0.6 / size**0.5)
            own, new_codes[block] = reference.next_codes(
                variance[block], codes[block], gradient[block], seeds[block], 0.9
            )
            result[block], _ = reference.solve(2 * reference.decode(own, new_codes[block]), direction[block], 0.01)
        header = np.array([*shape, size, slots, 0, 0, codes.itemsize], np.int64)
        scalars = [2, 0.01, 0, np.inf, np.inf, 1 - 2 * slots / levels**2]
        floats = np.concatenate([scalars, variance, direction, RATES, gradient])
        cases.append((header, floats, seeds.tobytes() + codes.tobytes(), result, new_codes.ravel()))
    return cases


@functools.cache
def guarded_problems():
    """In the form of `problems`. Each leaf has a step to cut back, an indefinite V, an overflow and a new leaf's V."""
    rng, cases, reach, kept = np.random.default_rng(0), [], 2, 0.99
    for size, amsgrad in itertools.product((3, 8, 16, 32, 33), (0, 1)):
        variances, ones, identity = rng.uniform(1, 2, size), np.ones((size, size)), np.eye(size)
        overflowed = np.diag([np.inf, *variances[1:]])
        matrices = [0.98 * ones + 0.02 * identity, 2 * ones - identity, overflowed, -np.diag(variances)]
        directions, peaks = rng.normal(size=(4, size)), np.full((4, size), 1e-3)
        results = directions / (np.sqrt(2 * np.abs([np.diag(matrix) for matrix in matrices])) + 0.01)
        lowered = matrices[0] * (kept + (1 - kept) * identity)
        free, solved_peaks = reference.solve(2 * lowered, directions[0], 0.01, peaks=peaks[0])
        results[0] = free * min(1, max(reach, np.linalg.norm(results[0])) / np.linalg.norm(free))
        moment = np.ravel([reference.pack(matrix, size // 2 + 1) for matrix in matrices])
        header = np.array([4, size, 1, size, size // 2 + 1, amsgrad, amsgrad, 0], np.int64)
        arrays = [[2, 0.01, 0, np.inf, reach, kept], moment, directions.ravel(), *[peaks.ravel()] * amsgrad]
        expected = [results.ravel(), *[solved_peaks, peaks[1:].ravel()] * amsgrad]
        cases.append((header, np.concatenate(arrays), np.concatenate(expected), None))
    return cases


@functools.cache
def additions(sizes, wide):
    """Updates of V in floats, in the form of `problems`. Wide leaves have more blocks than the CPU has rings.

    In turn, V is sound, has weights that were reset, is rounded, is of another partition, and is a new leaf's.
    """
    rng, cases = np.random.default_rng(0), []
    for index, ((size, given), inner) in enumerate(itertools.product(with_shapes(sizes), (1, 3, None)[: 2 + wide])):
        shape = (2, rng.integers(size, 3 * size + 1), inner) if inner else (1, size + size // 3, 3000 // size)
        shape = given or shape
        gradients, blocks = rng.normal(size=(2, *shape)), reference.runs(shape, size, 1)
        old, product = (reference.packed_sums(gradient[None], blocks) for gradient in gradients)
        kept, rates, is_variance = old, list(RATES), np.arange(old.shape[-1]) == 0
        match index % 5:
            case 1:
                alive = rng.random(shape) < 0.8
                old, kept = old * alive[..., None], reference.packed_sums(gradients[:1] * alive, blocks)
            case 2:
                old = old.astype(jnp.bfloat16).astype(float)
                kept = old * np.where(is_variance, 1, 1 - size**0.5 / 256)
            case 3:
                kept, rates[2:4] = old * is_variance, (0, 0.25)
            case 4:
                old, rates[4] = -old, -0.5
                kept = (old - 0.6 / 0.9 * product) * is_variance
        header = np.array([*shape, size, 0, 0, 0, 0], np.int64)
        arrays = np.concatenate([rates, old.ravel(), gradients[1].ravel()])
        cases.append((header, arrays, np.ravel(0.9 * kept + 0.1 * product), 1e-5 if index % 5 == 2 else None))
    return cases


def check_codes(command, dtype, sizes):
    cases = coded_problems(sizes)
    stream = b"".join(header.tobytes() + floats.astype(dtype).tobytes() + rest for header, floats, rest, _, _ in cases)
    done = subprocess.run([*command, dtype], input=stream, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    output = io.BytesIO(done.stdout)
    for *_, result, codes in cases:
        found = np.frombuffer(output.read(result.astype(dtype).nbytes), dtype)
        apart = np.abs(np.frombuffer(output.read(codes.nbytes), codes.dtype).astype(int) - codes)
        assert apart.max() <= 1 and apart.sum() <= 1 + 0.01 * len(apart)  # At a boundary it may round the other way.
        one_code = 5 * apart.max() / np.iinfo(codes.dtype).max
        np.testing.assert_allclose(found, result, rtol=0, atol=TOLERANCES[dtype] + one_code)


def check(command, dtype="float32", sizes=SIZES, wide=True):
    check_codes(command, dtype, sizes)
    cases = additions(sizes, wide) + problems(sizes, False) + guarded_problems()
    if dtype == "float32":
        cases += problems((3, 16, 33, 32), True)
    stream = b"".join(header.tobytes() + arrays.astype(dtype).tobytes() for header, arrays, _, _ in cases)
    done = subprocess.run([*command, dtype], input=stream, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    found = np.split(np.frombuffer(done.stdout, dtype), np.cumsum([len(answers) for _, _, answers, _ in cases])[:-1])
    for own, (_, _, expected, tolerance) in zip(found, cases, strict=True):
        np.testing.assert_allclose(own, expected, rtol=0, atol=tolerance or TOLERANCES[dtype])


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """A kernel whose instructions this processor lacks is built at its width from ordinary ones."""
    kernels, supported = toolchain.cpu_kernels(), cpuinfo.get_cpu_info().get("flags", [])
    for name, flag, width in (("avx2", "avx2", 32), ("avx512", "avx512dq", 64)):
        if name in kernels and flag not in supported:
            kernels[name] = (f"-DADABLOCK_KERNEL=solve_{name}", f"-DADABLOCK_REGISTER_BYTES={width}")
    # Without the forced inlining, it compiles in a fraction of the time.
    compiler = [*toolchain.compiler("cpu"), "-Og", "-Dalways_inline=unused", *MEMORY_SANITIZERS]
    return build_driver(tmp_path_factory.mktemp("driver"), compiler, kernels)


@both_dtypes
@pytest.mark.parametrize("kernel", toolchain.cpu_kernels())
@pytest.mark.matrix
def test_cpu_kernels_on_random_shapes(sanitized, kernel, dtype):
    check([sanitized, kernel], dtype)


@pytest.mark.parametrize(
    ("sanitizers", "sizes"),
    [
        (MEMORY_SANITIZERS, (1, 3, 4, 7, 9, 16, 25, 33, (64, (2, 70, 1)), (128, (1, 137, 2)))),
        (("-fsanitize=thread",), (3, 8, 16, 25, 33, (65, (1, 70, 2)))),
    ],
    ids=["memory", "races"],
)
@pytest.mark.exhaustive
def test_the_cuda_kernel_on_random_shapes(tmp_path, sanitizers, sizes):
    compiler = [*toolchain.compiler("cpu"), "-Og", "-Dalways_inline=unused", *sanitizers]
    driver = build_driver(tmp_path, [*compiler, "-DEMULATE_CUDA", "-I", NATIVE / "emulated"], {})
    check([driver, "cuda"], sizes=sizes + FULL_TILES, wide=False)


@pytest.mark.skipif(
    not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])), reason="needs an Arm emulator"
)
def test_arm(tmp_path):
    driver = build_driver(tmp_path, ["aarch64-linux-gnu-g++", "-O1", "-static"], toolchain.cpu_kernels("aarch64"))
    for dtype in TOLERANCES:
        check(["qemu-aarch64", driver, "best"], dtype)


@pytest.mark.skipif(
    "avx2" not in toolchain.cpu_kernels() or not shutil.which("qemu-x86_64"), reason="needs an x86 emulator"
)
def test_a_processor_with_no_avx(tmp_path):
    driver = build_driver(tmp_path, [*toolchain.compiler("cpu"), "-O1"], toolchain.cpu_kernels())
    for dtype in TOLERANCES:
        check(["qemu-x86_64", "-cpu", "Nehalem", driver, "best"], dtype)
