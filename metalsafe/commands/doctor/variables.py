"""Whether the environment's variables are valid, and give JAX both the GPU and the CPU."""

import os
import re
import shlex

from metalsafe import settings
from metalsafe.commands.doctor.findings import Finding
from metalsafe.system.plugins import PLUGINS


def check_platforms(plugins: list[str]) -> Finding:
    value = os.environ.get("JAX_PLATFORMS", "")
    listed = value.split(",") if value else []
    gpus = list(dict.fromkeys(PLUGINS[name].platform for name in plugins))
    apple = {plugin.platform.lower() for plugin in PLUGINS.values()}
    missing = [name for name in listed if name not in gpus and (name.lower() in apple or (gpus and name != "cpu"))]
    usable = [name for name in listed if name not in (*missing, "cpu")] or gpus[:1]
    fix = f"export JAX_PLATFORMS={shlex.quote(','.join([*usable, 'cpu']))}"
    if missing:
        detail = f"names {missing[0]!r}, but the installed plugins give {' and '.join(map(repr, gpus)) or 'no GPU'}"
    elif listed and "cpu" not in listed:
        detail = f"{value} leaves out the CPU, to which metalsafe falls back"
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
