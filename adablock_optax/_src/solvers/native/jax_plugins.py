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
    """What is wrong with the installed plugins and how to mend it, if anything is."""
    plugins = {cuda: release for cuda in CUDA_VERSIONS if (release := _release(f"jax-cuda{cuda}-plugin"))}
    jaxlib = _release("jaxlib")
    if len(plugins) > 1:
        return (
            "JAX has plugins for both CUDA 12 and CUDA 13, and needs exactly one. To keep that for CUDA 12, run "
            f'`pip uninstall jax-cuda13-plugin jax-cuda13-pjrt && pip install "jax[cuda12]=={jaxlib}"`. '
            "docs/installing.md says how to restore the NVIDIA libraries that the two share."
        )
    for cuda, release in plugins.items():
        if release != jaxlib:
            return (
                f"JAX's CUDA {cuda} plugin is at {release} and jaxlib is at {jaxlib}, so JAX cannot use it. "
                f'Run `pip install "jax[cuda{cuda}]=={jaxlib}"`.'
            )
    return None
