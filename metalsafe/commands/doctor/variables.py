"""Whether the environment's variables are valid, and give JAX the GPU."""

import os
import re
import shlex
from collections.abc import Iterator

from metalsafe import settings
from metalsafe.commands.doctor.findings import Finding
from metalsafe.system import installation
from metalsafe.system.plugins import PLUGINS


def check_platforms(plugins: list[str]) -> Finding:
    value = os.environ.get("JAX_PLATFORMS", "")
    gpus = list(dict.fromkeys(PLUGINS[name].platform for name in plugins))
    listed = installation.as_spelt(value.split(","), gpus)
    apple = {plugin.platform.lower() for plugin in PLUGINS.values()}
    missing = [name for name in listed if name not in gpus and (name.lower() in apple or (gpus and name != "cpu"))]
    usable = [name for name in listed if name not in (*missing, "cpu")] or gpus[:1]
    fix = f"export JAX_PLATFORMS={shlex.quote(','.join([*usable, 'cpu']))}"
    if missing:
        detail = f"names {missing[0]!r}, but the installed plugins give {' and '.join(map(repr, gpus)) or 'no GPU'}"
    elif gpus and listed == ["cpu"]:
        detail = "cpu leaves out the GPU"
    elif plugins and not listed and not any(PLUGINS[name].is_default for name in plugins):
        detail = f"not set, and JAX uses {plugins[0]} only when asked to"
    elif gpus and listed[:1] == ["cpu"]:
        return Finding("JAX_PLATFORMS", "note", f"{value} makes the CPU the default", fix)
    else:
        return Finding("JAX_PLATFORMS", "ok", value or "not set")
    return Finding("JAX_PLATFORMS", "problem", detail, fix)


def check_settings() -> Finding:
    variables = sorted(name for name in os.environ if name.startswith("METALSAFE_"))
    try:
        settings.from_environment()
    except ValueError as error:
        named = [name for name in variables if re.search(rf"\b{re.escape(name)}\b", str(error))]
        return Finding("settings", "problem", str(error), shlex.join(["unset", *(named or variables)]))
    return Finding("settings", "ok", f"set: {', '.join(variables)}" if variables else "the defaults")


def platforms_in_use(plugins: list[str]) -> list[str]:
    """The Apple platforms that metalsafe lets JAX start, with the default one first."""
    gpus = {PLUGINS[name].platform for name in plugins}
    listed = installation.as_spelt(os.environ.get("JAX_PLATFORMS", "").split(","), gpus)
    return [name for name in listed if name in gpus] if listed else installation.by_preference(gpus)[:1]


def check_choice(plugins: list[str]) -> Iterator[Finding]:
    used = platforms_in_use(plugins)
    if used and (others := [PLUGINS[name].platform for name in plugins if PLUGINS[name].platform not in used]):
        rule = "JAX_PLATFORMS names it" if os.environ.get("JAX_PLATFORMS") else "it comes first in its order of plugins"
        detail = f"of several, metalsafe uses {used[0]}, since {rule}; JAX_PLATFORMS={others[0]} chooses another"
        yield Finding("plugin", "note", detail)
