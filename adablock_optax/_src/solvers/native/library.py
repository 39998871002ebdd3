"""Loads a native library, and registers its entry point with XLA."""

import ctypes
import functools
import re
from pathlib import Path

import jax
import jaxlib

from adablock_optax._src.solvers import platforms
from adablock_optax._src.solvers.native import toolchain

MAX_SIZE = 128


@functools.cache
def load(path: Path, target: str, platform: str) -> ctypes.CDLL | str:
    """The library, with its handler registered under `target`. Or else what is wrong, to end "The solver ..."."""
    if not path.exists():
        return f"is not built in {path.parent}"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"cannot be loaded ({error})"
    if not hasattr(library, toolchain.handler_symbol()):
        return "is stale: it was built from another version of the package"
    # Start the backend first. Until then a registration is only queued, and its failure would take the backend down.
    platforms.local_device(platform)
    handler = jax.ffi.pycapsule(getattr(library, toolchain.handler_symbol()))
    refusal = _register(target, handler, "CUDA" if platform == "cuda" else platform)
    if isinstance(refusal, SystemError):
        # The CUDA plugin can lose XLA's reason on the way to Python. The CPU's XLA is the same version, and gives it.
        refusal = _register(f"{target}_refused", handler, "cpu") or refusal
    return library if refusal is None else _explained(str(refusal))


def _register(target: str, handler: object, platform: str) -> Exception | None:
    """XLA's refusal, if any."""
    try:
        jax.ffi.register_ffi_target(target, handler, platform=platform)
    except (RuntimeError, SystemError) as refusal:
        return refusal
    return None


def _explained(refusal: str) -> str:
    """XLA promises to take a version of its FFI for 12 months, and never takes a later version than its own."""
    versions = re.findall(r"(?:handler|framework)'s API version \((\d+)\.(\d+)\)", refusal)
    if len(versions) != 2:
        return f"was refused by XLA ({refusal})"
    ours, theirs = ([int(number) for number in version] for version in versions)
    return (
        f"was refused by XLA as too {'old' if ours < theirs else 'new'}: it was built for version {ours[0]}.{ours[1]} "
        f"of XLA's FFI, and jaxlib {jaxlib.__version__} has version {theirs[0]}.{theirs[1]}"
    )
