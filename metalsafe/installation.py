"""What is installed on this machine, and whether it can work. Imports no JAX, which may be what is broken."""

import dataclasses
import functools
import importlib.metadata
import os
import platform
import re
import shlex
import sys
from pathlib import Path

JAX_METAL = "0.1.1"
OLDEST_JAX, NEWEST_JAX = "0.4.34", "0.5.0"  # those that can drive that plugin
OLDEST_MACOS = (14, 4)
UPDATE_MACOS = "softwareupdate --fetch-full-installer"

_WORKING_SET = (f"jax=={NEWEST_JAX}", f"jaxlib=={NEWEST_JAX}", f"jax-metal=={JAX_METAL}")
_USE_THE_CPU = "export JAX_PLATFORMS=cpu"


@dataclasses.dataclass(frozen=True)
class Problem:
    """Why something cannot work, and the shell command that mends it."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}. To mend it, run: {self.fix}"


@functools.cache
def installed(name: str) -> str | None:
    """The version of a distribution, or None if it is not installed."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version, at least three: (0, 5, 0) for "0.5" and for "0.5.0.dev20250117"."""
    match = re.match(r"\d+(\.\d+)*", version)
    numbers = tuple(map(int, match[0].split("."))) if match else ()
    return numbers + (0,) * (3 - len(numbers))


def macos_version() -> tuple[int, int] | None:
    """The major and minor version of macOS, or None if unknown."""
    major, minor = release(platform.mac_ver()[0])[:2]
    # A Python built with an old SDK is told 10.16 on every macOS from 11 on.
    return None if not major or (major, minor) == (10, 16) else (major, minor)


def cache_folder() -> Path:
    """The platform's cache folder for metalsafe. It may not exist yet."""
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "metalsafe"
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "metalsafe"


def pip_command(*arguments: str) -> str:
    """A pip command line for this very Python, which the `pip` on the path may not belong to."""
    return shlex.join([sys.executable or "python", "-m", "pip", *arguments])


def jax_metal_command() -> str:
    """The command that installs jax-metal with a JAX that it can run."""
    return pip_command("install", *_WORKING_SET)


def jax_metal_problem() -> Problem | None:
    """Why the installed jax-metal cannot work. None if it can, or if it is not installed."""
    plugin = installed("jax-metal")
    if plugin is None:
        return None
    return architecture_problem() or macos_problem() or _version_problem(plugin)


def architecture_problem() -> Problem | None:
    """Whether this is an x86 Python on a Mac."""
    if platform.system() != "Darwin" or platform.machine() != "x86_64":
        return None
    # Rosetta hides the processor, but not the name of the kernel's build.
    if "ARM64" not in platform.version():
        return Problem("this Mac has an Intel processor, and the GPU plugins need Apple silicon", _USE_THE_CPU)
    return Problem(
        "this Python is an x86 one, running under Rosetta, and the GPU needs an arm64 one",
        "arch -arm64 /opt/homebrew/bin/brew install python@3.12 && /opt/homebrew/bin/python3.12 -m venv .venv-arm64"
        f" && .venv-arm64/bin/python -m pip install {' '.join(_WORKING_SET)}",
    )


def macos_problem() -> Problem | None:
    """Whether macOS is known to be too old for jax-metal."""
    macos = macos_version()
    if macos is None or macos >= OLDEST_MACOS:
        return None
    cause = "jax-metal needs macOS {}.{} or later, and this is {}.{}".format(*OLDEST_MACOS, *macos)
    return Problem(cause, UPDATE_MACOS)


def _version_problem(plugin: str) -> Problem | None:
    jax, jaxlib = installed("jax"), installed("jaxlib")
    if release(plugin) < release(JAX_METAL):
        return Problem(f"jax-metal {plugin} is too old: metalsafe needs {JAX_METAL}", jax_metal_command())
    if jax is None or jaxlib is None:
        return Problem(f"{'jaxlib' if jax else 'jax'} is not installed", jax_metal_command())
    for name, version in [("jax", jax), ("jaxlib", jaxlib)]:
        if not release(OLDEST_JAX) <= release(version)[:3] <= release(NEWEST_JAX):
            cause = f"jax-metal {plugin} works with {name} {OLDEST_JAX} to {NEWEST_JAX}, and {version} is installed"
            return Problem(cause, jax_metal_command())
    # Apple asks for equal versions, though pip allows some others.
    if release(jax)[:3] != release(jaxlib)[:3]:
        return Problem(f"jax {jax} and jaxlib {jaxlib} do not match", jax_metal_command())
    return None
