"""What is installed on this machine, and whether it can work. Imports no JAX, which may be what is broken."""

import ctypes
import dataclasses
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from packaging.version import InvalidVersion, Version

from metalsafe.system.plugins import BRIDGE, JAX_METAL, PLUGINS

assert JAX_METAL.jax and JAX_METAL.version
OLDEST_JAX, LAST_UNBRIDGED_JAX = JAX_METAL.jax
OLDEST_PLUGIN = JAX_METAL.version
EMULATED_PROCESSOR = "METALSAFE_EMULATOR_PROCESSOR"  # the variable by which the emulator names its chip
UPDATE_MACOS = "softwareupdate --fetch-full-installer"

_WORKING_SET = ("--upgrade", f"jax<={BRIDGE.newest_jax}", f"jaxlib<={BRIDGE.newest_jax}", f"jax-metal=={OLDEST_PLUGIN}")
_OLDEST_USED = {"jax-mps": "0.10", "metaljax": "0.11.8", "jax-metallib": None}
_LAST_UNBRIDGED_PYTHON = (3, 13)  # the last for which that jaxlib was built
_SHARED_JAXLIB: dict[tuple[int, ...], tuple[int, ...]] = {(0, 4, 37): (0, 4, 36)}  # a jax that came without a jaxlib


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
    """The first three numbers of a version: (0, 5, 0) for "0.5" and for "0.5.0.dev20250117". Zeros if it is none."""
    try:
        return (*Version(version).release, 0, 0)[:3]
    except InvalidVersion:
        return (0, 0, 0)


def needs_bridge() -> bool:
    """Whether jax-metal is installed with a jaxlib that cannot drive it unaided."""
    return bool(installed(JAX_METAL.distribution)) and is_past_jax_metal()


def is_past_jax_metal() -> bool:
    return release(installed("jaxlib") or "") > release(LAST_UNBRIDGED_JAX)


def has_real_plugin() -> bool:
    """The emulator's stand-ins install the maintained plugins too, but must be able to show them bare."""
    return any(map(installed, [JAX_METAL.distribution] if EMULATED_PROCESSOR in os.environ else PLUGINS))


def gets_no_work(plugin: str, version: str | None) -> bool:
    """rewrites/support.py says why, but cannot be read without JAX."""
    oldest = _OLDEST_USED.get(plugin, "0")
    return version is not None and (oldest is None or release(version) < release(oldest))


def as_spelt(typed: Iterable[str], platforms: Collection[str]) -> list[str]:
    """The names in JAX_PLATFORMS, with those of these platforms and of the CPU in the case that JAX insists on."""
    spellings = {name.lower(): name for name in ("cpu", *sorted(platforms))}
    names = filter(None, map(str.strip, typed))
    return [name if name in platforms else spellings.get(name.lower(), name) for name in names]


def by_preference(platforms: Collection[str]) -> list[str]:
    """Those that JAX might choose unasked, with the one to use first. A maintained plugin comes before jax-metal."""
    idle = {PLUGINS[name].platform for name in PLUGINS if gets_no_work(name, installed(name))}
    plugins = sorted(PLUGINS.values(), key=lambda plugin: (plugin.platform in idle, not plugin.is_maintained))
    return list(dict.fromkeys(x.platform for x in plugins if x.is_default and x.platform in platforms))


def macos_version() -> tuple[int, int] | None:
    """The major and minor version of macOS, or None if unknown."""
    major, minor, _ = release(macos_text())
    return (major, minor) if major else None


def macos_text() -> str:
    """As in "15.5". It is empty if unknown."""
    told = platform.mac_ver()[0]
    # A Python built with an older SDK is told 10.16 from macOS 11 on, or 16 from macOS 26 on. The kernel tells no lie.
    if not (10, 16) <= release(told)[:2] < (11, 0) and not 16 <= release(told)[0] < 26:
        return told
    kernel, minor, _ = release(platform.release()) if platform.system() == "Darwin" else (0, 0, 0)
    if kernel < 20:
        return "" if told.startswith("10.") else "26.0"
    return f"{kernel - 9 if kernel < 25 else 26 if kernel == 25 else max(kernel, 27)}.{minor}"


def chip() -> int | None:
    """The generation of the Apple chip, such as 2 for an M2 Pro, or None if unknown."""
    match = re.fullmatch(r"Apple M(\d+)( \w+)?", processor_name())  # a virtual machine adds "(Virtual)"
    return int(match[1]) if match else None


def processor_name() -> str:
    """What a Mac calls its processor, such as "Apple M2 Pro". It is empty on other machines."""
    if EMULATED_PROCESSOR in os.environ or sys.platform != "darwin":
        return os.environ.get(EMULATED_PROCESSOR, "")
    name, size = ctypes.create_string_buffer(256), ctypes.c_size_t(255)
    ctypes.CDLL(None).sysctlbyname(b"machdep.cpu.brand_string", name, ctypes.byref(size), None, ctypes.c_size_t(0))
    return name.value.decode(errors="replace")


def cache_folder() -> Path:
    """The platform's cache folder for metalsafe. It may not exist yet."""
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "metalsafe"
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "metalsafe"


def pip_command(verb: str, *arguments: str) -> str:
    """A pip command line for this very Python, to which the `pip` on the path may not belong."""
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        return shlex.join(["uv", "pip", verb, "--python", sys.executable, *arguments])
    return shlex.join([sys.executable, "-m", "pip", verb, *arguments])


def jax_metal_command() -> str:
    """The command that installs jax-metal with a JAX that it can run."""
    return pip_command("install", *_WORKING_SET)


def unbridged_command() -> str:
    """The command that installs jax-metal with the last JAX that needs no bridge."""
    pins = (f"jax=={LAST_UNBRIDGED_JAX}", f"jaxlib=={LAST_UNBRIDGED_JAX}", f"jax-metal=={OLDEST_PLUGIN}")
    return new_python_command(pins) if sys.version_info[:2] > _LAST_UNBRIDGED_PYTHON else pip_command("install", *pins)


def new_python_command(packages: tuple[str, ...] = _WORKING_SET) -> str:
    """The command that makes a virtual environment, .venv-metal, with an arm64 Python and a working jax-metal."""
    venv = [sys.executable, "-m", "uv", "venv", "--seed", "--python", "cpython-3.12-macos-aarch64-none", ".venv-metal"]
    install = [".venv-metal/bin/python", "-m", "pip", "install", *packages]
    return " && ".join([pip_command("install", "uv"), shlex.join(venv), shlex.join(install)])


def jax_metal_problem() -> Problem | None:
    """Why the installed jax-metal cannot work. None if it can, or if it is not installed."""
    plugin = installed(JAX_METAL.distribution)
    if plugin is None:
        return None
    return architecture_problem() or macos_problem(JAX_METAL.distribution) or _version_problem(plugin)


def architecture_problem() -> Problem | None:
    """Whether this is an x86 Python on a Mac."""
    if platform.system() != "Darwin" or platform.machine() != "x86_64":
        return None
    # Rosetta hides the processor, but not the name of the kernel's build.
    if "X86_64" in platform.version():
        return Problem("this Mac has an Intel processor, and the GPU needs Apple silicon", "export JAX_PLATFORMS=cpu")
    return Problem("this is an x86 Python under Rosetta, and the GPU needs an arm64 one", new_python_command())


def macos_problem(plugin: str) -> Problem | None:
    """Whether macOS is known to be too old for the plugin."""
    macos, oldest = macos_version(), PLUGINS[plugin].macos
    if macos is None or macos >= oldest:
        return None
    return Problem("{} needs macOS {}.{} or later, and this is {}.{}".format(plugin, *oldest, *macos), UPDATE_MACOS)


def _version_problem(plugin: str) -> Problem | None:
    jax, jaxlib = installed("jax"), installed("jaxlib")
    if release(plugin) < release(OLDEST_PLUGIN):
        return Problem(f"jax-metal {plugin} is too old: metalsafe needs {OLDEST_PLUGIN}", jax_metal_command())
    if jax is None or jaxlib is None:
        return Problem(f"{'jaxlib' if jax else 'jax'} is not installed", jax_metal_command())
    for name, version in [("jax", jax), ("jaxlib", jaxlib)]:
        if release(version) < release(OLDEST_JAX):
            cause = f"jax-metal {plugin} needs {name} {OLDEST_JAX} or later, and {version} is installed"
            return Problem(cause, jax_metal_command())
    if not _match(release(jax), release(jaxlib)):
        return Problem(f"jax {jax} and jaxlib {jaxlib} do not match", jax_metal_command())
    return None


def _match(jax: tuple[int, ...], jaxlib: tuple[int, ...]) -> bool:
    if needs_bridge():  # whose trial judges the pair
        return jaxlib <= jax
    return jaxlib in (jax, _SHARED_JAXLIB.get(jax))  # Apple asks for equal versions, though pip allows some others
