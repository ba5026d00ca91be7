"""Decides which Apple plugin JAX starts with, and keeps an installation that cannot work from stopping the program.

It starts no backend.
"""

import contextlib
import functools
import os
import warnings

import jax

import _metalsafe_boot
from metalsafe.compat import backends, patches
from metalsafe.errors import warn
from metalsafe.system import installation
from metalsafe.system.plugins import APPLE_PLATFORMS, JAX_METAL

_METAL = JAX_METAL.platform
_ON_TIME = "Import metalsafe before the first use of JAX, or start the script with `metalsafe run`"
_UNREAD = (
    "JAX began to compute before metalsafe was on. Either macOS has hidden the file metalsafe.pth, which `metalsafe "
    f"doctor` tells, or METALSAFE was set after Python had started. {_ON_TIME}"
)


def prepare() -> None:
    # JAX lowers the case of this older setting, and then finds no such backend. The plugin is the default anyway.
    is_lowered = jax.config.values.get("jax_platform_name") == _METAL.lower()
    if is_lowered and not installation.installed("metaljax") and backends.chosen_platforms()[:1] != ["cpu"]:
        jax.config.update("jax_platform_name", "")
    if backends.plugins_are_loaded():
        _mend_started_jax()
        return
    if installation.needs_bridge():
        from metalsafe.bridge import loading

        loading.hold_back()
    # The program that has made JAX load its plugins is already past the hook.
    is_late = backends.plugins_are_loading() and not _metalsafe_boot.switch_is_off()
    patches.apply("plugins_found", functools.partial(_choose_plugin, is_late))


def _mend_started_jax() -> None:
    gpus, chosen = APPLE_PLATFORMS.intersection(backends.started()), backends.chosen_platforms()
    if gpus:
        backends.start_cpu()
    if (gpus and jax.default_backend() != _METAL) or (chosen and _METAL not in chosen):
        return
    if problem := installation.jax_metal_problem():
        use_cpu(str(problem))
    elif installation.needs_bridge():
        use_cpu(f"{_need_of_bridge()}, and had started its backends before metalsafe was imported. {_ON_TIME}")


def _choose_plugin(is_late: bool) -> None:
    has_jax_metal = installation.installed(JAX_METAL.distribution)
    found = APPLE_PLATFORMS.intersection([*backends.registered(), *([_METAL] if has_jax_metal else [])])
    chosen = installation.as_spelt(backends.chosen_platforms(), found)
    old_choice = jax.config.values.get("jax_platform_name")
    rivals = [] if chosen else sorted(installation.by_preference(found), key=lambda name: name != old_choice)
    wanted, unwanted = rivals[:1] or [name for name in chosen if name in found], rivals[1:]
    reason = None
    if is_late and wanted:
        reason, unwanted = _UNREAD, list(found)
    elif _METAL in wanted and (reason := _load_jax_metal()):
        unwanted.append(_METAL)
    for name in unwanted:
        backends.unregister(name)
    if chosen:
        jax.config.update("jax_platforms", ",".join(name for name in chosen if name not in unwanted) or "cpu")
    if reason and set(wanted) <= set(unwanted):
        _warn_of_cpu(reason)
    elif reason:
        warn(f"jax-metal is left out, because {reason}")


def _load_jax_metal() -> str | None:
    """Gives the reason if it cannot be used."""
    if problem := installation.jax_metal_problem():
        return str(problem)
    if installation.installed(JAX_METAL.distribution):
        os.environ.setdefault("ENABLE_PJRT_COMPATIBILITY", "1")  # or jaxlib refuses the plugin's older interface
    if not installation.needs_bridge():
        return None
    from metalsafe.bridge import loading

    cause, advice = loading.load(), "To try it again and get advice, run: metalsafe doctor"
    return cause and f"{_need_of_bridge()}, and that does not work here: {cause}. {advice}"


def _need_of_bridge() -> str:
    return f"JAX {installation.installed('jax')} needs metalsafe's bridge to use jax-metal"


def use_cpu(reason: str) -> None:
    """It needs no private name, since it is also the answer to one that has moved."""
    with contextlib.suppress(AttributeError):  # the older way to choose a platform, which JAX means to drop
        jax.config.update("jax_platform_name", "")
    jax.config.update("jax_platforms", "cpu")
    if backends.may_have_started():
        try:
            jax.config.update("jax_default_device", jax.local_devices(backend="cpu")[0])
        except RuntimeError:
            reason += ". JAX has already started without the CPU, so first run: export JAX_PLATFORMS=cpu"
    _warn_of_cpu(reason)


def _warn_of_cpu(reason: str) -> None:
    warnings.warn(f"metalsafe runs this program on the CPU, because {reason}", RuntimeWarning, stacklevel=3)
