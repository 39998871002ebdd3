"""The kinds of device that solvers tell apart."""

import jax

PLATFORMS = ("cpu", "cuda", "tpu", "other")
"""GPUs that are not NVIDIA's count as "other"."""


def platform_of(device: jax.Device) -> str:
    """Which of `PLATFORMS` the device belongs to."""
    if device.platform in PLATFORMS:
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "other"


def backend_platform() -> str:
    """The platform of JAX's default backend, which is the accelerator if there is one."""
    return platform_of(jax.local_devices()[0])


def default_platform() -> str:
    """The platform on which new arrays are made: the default backend's, unless `jax.default_device` names another."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None:
        return backend_platform()
    return platform_of(jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen)


def local_device(platform: str) -> jax.Device | None:
    """One of this process's devices on the platform, if it has any."""
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None
