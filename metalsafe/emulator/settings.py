"""Which Mac to stand in for, and the parts of the pretence that need no JAX."""

import dataclasses
import importlib
import json
import os
import platform
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, get_args

from metalsafe.system import installation, plugins

from . import build, wheels
from .plugins import STAND_INS, distribution

VARIABLE = "METALSAFE_EMULATOR"
JAX_METAL = "jax-metal"
PLUGINS = (JAX_METAL, *STAND_INS)
OLDEST_MACOS, USUAL_MACOS = 14, 15

Depth = Literal["values", "compile", "nothing", "runtime"]
Fault = Literal["reject", "abort", "abort_running", "hang", "wrong", "reject_running", "hang_running"]

_NEVER_FIRE: dict[Depth, tuple[Fault, ...]] = {
    "values": (),
    "compile": ("wrong",),
    "nothing": get_args(Fault),
    "runtime": ("reject", "reject_running"),  # MPSGraph, whose part the faults take there, can report no error
}
_SITE = Path(__file__).parent / "site"  # holds only the module by which JAX finds the stand-in
_DISTRIBUTIONS = build.CACHE / "distributions"


@dataclasses.dataclass(frozen=True)
class Settings:
    plugin: str
    macos: int
    depth: Depth
    faults: dict[str, Fault]
    chip: int | None = None  # the generation; an unknown chip has the defects of all

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `choose` and of `device.install` that give these settings."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    @property
    def platform(self) -> str:
        return plugins.PLUGINS[distribution(self.plugin)].platform

    @property
    def version(self) -> str:
        return installation.OLDEST_PLUGIN if self.plugin == JAX_METAL else STAND_INS[self.plugin].version

    @property
    def macos_text(self) -> str:
        return f"{self.macos}.5"

    @property
    def needs_host(self) -> bool:
        return self.plugin == JAX_METAL and self.depth != "nothing"


def choose(
    plugin: str | None,
    macos: int | None,
    depth: Depth,
    faults: dict[str, Fault] | None,
    chip: int | str | None = None,
) -> Settings:
    """Fills in the defaults. Raises ValueError, with the good values, for a bad one."""
    plugin = JAX_METAL if plugin is None else plugin
    _require("plugin", plugin, PLUGINS)
    _require("depth", depth, get_args(Depth))
    if macos is None:
        macos = max(USUAL_MACOS, plugins.PLUGINS[distribution(plugin)].macos[0])
    if not isinstance(macos, int) or macos < OLDEST_MACOS:
        raise ValueError(f"macos={macos!r} is not valid: use a major version, {OLDEST_MACOS} or later")
    if depth == "runtime" and plugin != JAX_METAL:
        raise ValueError(f"depth 'runtime' runs Apple's jax-metal, and not {plugin}: use depth 'values'")
    example = "mps.sin" if plugin == JAX_METAL else "stablehlo.sine"
    for op, fault in (faults or {}).items():
        _require(f"the fault for {op}", fault, get_args(Fault))
        if not op.startswith(("mps.", "scf.") if plugin == JAX_METAL else ("stablehlo.", "chlo.")):
            raise ValueError(f"{op!r} is not an operation of {plugin}: use a name such as {example}")
        if fault in _NEVER_FIRE[depth]:
            raise ValueError(f"the fault {op}={fault} would never fire at depth {depth!r}: use depth 'values'")
    return Settings(plugin, macos, depth, dict(faults or {}), _generation(chip))


def _generation(chip: int | str | None) -> int | None:
    text = "" if chip is None else re.sub(r"[\s_-]", "", str(chip)).lower()
    if text in ("", "unknown", "none"):
        return None
    if match := re.fullmatch(r"(?:apple)?m?([1-9]\d?)(?:pro|max|ultra)?", text):
        return int(match[1])
    raise ValueError(f"{chip!r} is not valid as chip: use a name such as M1 or M4, or unknown")


def inherited() -> Settings | None:
    """The settings that this process was started with."""
    text = os.environ.get(VARIABLE)
    return choose(**json.loads(text)) if text else None


def variables(settings: Settings) -> dict[str, str]:
    """The environment variables by which a child process inherits these settings."""
    chip = f"Apple M{settings.chip}" if settings.chip else ""
    return {VARIABLE: json.dumps(dataclasses.asdict(settings)), installation.EMULATED_PROCESSOR: chip}


def announce(settings: Settings) -> None:
    """Makes this process and its children look like that Mac, and lets JAX find the stand-in as it finds a plugin."""
    if settings.depth == "runtime":
        raise ValueError("depth 'runtime' needs an arm64 Python: use `metalsafe run --emulate --depth runtime`")
    folders = [str(_SITE)] if settings.plugin == JAX_METAL else [str(_SITE), str(_distribution(settings))]

    def others(paths: list[str]) -> list[str]:
        return [path for path in paths if path not in folders and Path(path).parent != _DISTRIBUTIONS]

    os.environ.update(variables(settings))
    python_path = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(others(python_path) + folders)
    sys.path[:] = others(sys.path) + folders
    importlib.invalidate_caches()
    installation.installed.cache_clear()
    platform.mac_ver = lambda *_: (settings.macos_text, ("", "", ""), "arm64")  # type: ignore[assignment]


def _distribution(settings: Settings) -> Path:
    """A folder that, once on the path, makes importlib.metadata find the plugin."""
    if folder := wheels.python_side(settings.plugin):
        return folder
    project = distribution(settings.plugin)
    name = f"{project.replace('-', '_')}-{settings.version}"
    metadata = _DISTRIBUTIONS / name / f"{name}.dist-info" / "METADATA"
    if not metadata.exists():
        build.write(metadata, f"Metadata-Version: 2.1\nName: {project}\nVersion: {settings.version}\n".encode())
    return _DISTRIBUTIONS / name


def _require(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{value!r} is not valid as {name}: use one of {', '.join(choices)}")
