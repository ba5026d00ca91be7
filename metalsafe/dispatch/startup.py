"""Sets up the bridge where it is needed, and keeps an installation that cannot work from stopping the program.

It starts no backend.
"""

import contextlib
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

    chosen = _chosen_platforms()
    if _wants_jax_metal() and (problem := installation.jax_metal_problem()):
        use_cpu(str(problem))
        return
    if jax.config.values.get("jax_platform_name") == JAX_METAL.platform.lower() and chosen[:1] != ["cpu"]:
        # JAX lowers the case of this older setting, and then finds no such backend. The plugin is the default anyway.
        jax.config.update("jax_platform_name", "")
    if installation.installed(JAX_METAL.distribution):
        os.environ.setdefault("ENABLE_PJRT_COMPATIBILITY", "1")  # or jaxlib refuses the plugin's older interface
    if "cpu" not in chosen and not APPLE_PLATFORMS.isdisjoint(chosen) and not _backends_started():
        jax.config.update("jax_platforms", ",".join([*chosen, "cpu"]))
    if installation.needs_bridge():
        _set_up_bridge()


def _chosen_platforms() -> list[str]:
    import jax

    return [name.strip() for name in (jax.config.jax_platforms or "").split(",") if name.strip()]


def _wants_jax_metal() -> bool:
    chosen = _chosen_platforms()
    return not chosen or JAX_METAL.platform in chosen


def _set_up_bridge() -> None:
    from metalsafe.bridge import loading
    from metalsafe.compat.bridging import plugins_are_loaded

    needs = f"JAX {installation.installed('jax')} needs metalsafe's bridge to use jax-metal"

    def on_failure(cause: str) -> None:
        use_cpu(f"{needs}, and that does not work here: {cause}. To try it again and get advice, run: metalsafe doctor")

    if not plugins_are_loaded():
        loading.install(_wants_jax_metal, on_failure)
    elif _wants_jax_metal():
        use_cpu(
            f"{needs}, and had started its backends before metalsafe was imported. "
            "Import metalsafe before the first use of JAX, or start Python with METALSAFE=1"
        )


def use_cpu(reason: str) -> None:
    import jax

    with contextlib.suppress(AttributeError):  # the older way to choose a platform, which JAX means to drop
        jax.config.update("jax_platform_name", "")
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
