"""Keeps an installation that cannot work from stopping the program. It starts no backend."""

import os
import threading
import warnings

from metalsafe.system import installation
from metalsafe.system.plugins import APPLE_PLATFORMS, JAX_METAL

_checked = threading.Lock()


def check_installation() -> None:
    """Acts once, after JAX is imported and if possible before it computes anything."""
    if not _checked.acquire(blocking=False):
        return
    import jax

    chosen = [name.strip() for name in (jax.config.jax_platforms or "").split(",") if name.strip()]
    if (not chosen or JAX_METAL.platform in chosen) and (problem := installation.jax_metal_problem()):
        use_cpu(str(problem))
        return
    if installation.installed(JAX_METAL.distribution):
        os.environ.setdefault("ENABLE_PJRT_COMPATIBILITY", "1")  # or jaxlib refuses the plugin's older interface
    if "cpu" not in chosen and not APPLE_PLATFORMS.isdisjoint(chosen) and not _backends_started():
        jax.config.update("jax_platforms", ",".join([*chosen, "cpu"]))


def use_cpu(reason: str) -> None:
    import jax

    if not _backends_started():
        jax.config.update("jax_platforms", "cpu")
    else:
        try:
            jax.config.update("jax_default_device", jax.local_devices(backend="cpu")[0])
        except RuntimeError:
            reason += ". JAX has already started without the CPU, so first run: export JAX_PLATFORMS=cpu"
    warnings.warn(f"metalsafe runs this program on the CPU, because {reason}", RuntimeWarning, stacklevel=2)


def _backends_started() -> bool:
    from metalsafe.compat.names import backends_are_initialized

    return backends_are_initialized is not None and backends_are_initialized()
