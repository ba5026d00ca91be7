"""Fetches the Python side of a maintained plugin's wheel: its lowerings, its fused primitives and its patches."""

import functools
import hashlib
import importlib.metadata
import zipfile
from pathlib import Path

from packaging.specifiers import SpecifierSet

from . import build
from .errors import EmulatorError
from .plugins import STAND_INS, distribution

# JAX finds a plugin by its place on the path and would start it, which cannot work without a Mac's library.
_DISARM = b"""

# Added by metalsafe's emulator, which makes this call itself.
real_initialize, initialize = initialize, lambda: None
"""


def accepts_this_jax(plugin: str) -> bool:
    return SpecifierSet(STAND_INS[plugin].wheel.jax).contains(importlib.metadata.version("jax"), prereleases=True)


def python_side(plugin: str) -> Path | None:
    """A folder for the path that holds the wheel's Python files and metadata; None on a JAX that the wheel refuses."""
    if not accepts_this_jax(plugin):
        return None
    folder = build.CACHE / "distributions" / f"{distribution(plugin)}-{STAND_INS[plugin].version}-python"
    build.make_once(folder, functools.partial(_fetch, plugin))
    return folder


def _fetch(plugin: str, draft: Path) -> Path:
    wheel, unpacked = STAND_INS[plugin].wheel, draft / "unpacked"
    requirement = f"{distribution(plugin)}=={STAND_INS[plugin].version}"
    options = ["-q", "--no-deps", "--only-binary=:all:", "--platform=macosx_26_0_arm64", "--python-version=3.13"]
    build.run(f"download {requirement}", [*build.pip(), "download", *options, "-d", draft, requirement])
    (file,) = draft.glob("*.whl")
    if hashlib.sha256(file.read_bytes()).hexdigest() != wheel.sha256:
        raise EmulatorError(f"{file.name} is not the published wheel: its checksum differs")
    with zipfile.ZipFile(file) as archive:
        archive.extractall(unpacked, [name for name in archive.namelist() if name.endswith((".py", "/METADATA"))])
    with unpacked.joinpath(*wheel.module.split("."), "__init__.py").open("ab") as source:
        source.write(_DISARM)
    return unpacked
