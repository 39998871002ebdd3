"""Checks JAX's CUDA plugin, which an install can break without a word from pip."""

import importlib.metadata
import re

CUDA_VERSIONS = (12, 13)


def _release(package: str) -> str | None:
    """The installed version, without any suffix such as `.dev20260101`, as jaxlib compares it with a plugin's."""
    for found in importlib.metadata.distributions(name=package):
        return re.split(r"\.?[^\d.]", found.version)[0]
    return None


def fault() -> str | None:
    """What to do if jaxlib was upgraded and its plugin was not."""
    jaxlib = _release("jaxlib")
    for cuda in CUDA_VERSIONS:
        if (release := _release(f"jax-cuda{cuda}-plugin")) not in (None, jaxlib):
            return (
                f"JAX's CUDA {cuda} plugin is at {release} and jaxlib is at {jaxlib}, so JAX cannot use it. "
                f'Run `pip install "jax[cuda{cuda}]=={jaxlib}"`.'
            )
    return None
