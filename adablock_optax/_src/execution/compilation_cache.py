"""Lets JAX's persistent compilation cache hold a step that the compiler splits over an Auto mesh.

`custom_partitioning` puts a Python object's address in the program, in place of the function that it splits. So the
program differs in every run. A JAX option leaves the address out of the cache's key, but then the key says nothing of
the function. That is unsafe for other libraries' uses of `custom_partitioning`, so only the user can turn it on.
"""

import functools
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from adablock_optax._src.basics import messages

OPTION = "jax_remove_custom_partitioning_ptr_from_cache_key"
_warn_once = messages.warn_once()


@functools.cache
def tag(name: str) -> np.uint32:
    """A constant to put in the program, so that the cache's key covers the named function and this library's code."""
    return np.uint32(zlib.crc32(f"{name} {_library_digest()}".encode()))


@functools.cache
def _library_digest() -> int:
    """Of the Python files alone. A cached program calls the native library by name, and so holds none of its code."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


def prepare(on_auto_mesh: bool) -> None:
    """If the cache is on, readies the process for a hit, or warns once that there will be none."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        return
    if jax.config.values[OPTION]:
        _load_lapack()
    elif on_auto_mesh:  # With no mesh, the step is most likely for one device, and is cached as it is.
        _warn_once(
            "On an Auto mesh, a step that holds AdaBlock's solve misses JAX's persistent compilation cache in every "
            f'run. Call jax.config.update("{OPTION}", True), which is safe for this library, or use an Explicit mesh.'
        )


@functools.cache
def _load_lapack() -> None:
    """JAX loads LAPACK when it first lowers a call to it. A hit skips the lowering of our function, and would crash."""
    traced = functools.partial(jax.jit(jax.numpy.linalg.eigh).trace, jax.ShapeDtypeStruct((2, 2), np.float32))
    with ThreadPoolExecutor(1) as thread:  # A new thread is outside the caller's trace and mesh.
        thread.submit(lambda: traced().lower(lowering_platforms=("cpu",))).result()
