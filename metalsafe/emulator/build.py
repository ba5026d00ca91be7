"""Fetches the jax-metal wheel and builds the host program that runs its compiler on Linux."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

from metalsafe.system.installation import OLDEST_PLUGIN, cache_folder

from .errors import EmulatorError

WHEEL = f"jax-metal=={OLDEST_PLUGIN}"
WHEEL_SHA256 = "f1dbfecb298cdd3ba6da3ad6dc9a2adb63d71741f8b8ece28c296b32d608b6c8"
LIBRARY = "jax_plugins/metal_plugin/pjrt_plugin_metal_14.dylib"
SOURCES = sorted((Path(__file__).parent / "host").glob("*.[ch]"))
CACHE = Path(os.environ.get("METALSAFE_EMULATOR_CACHE") or cache_folder() / "emulator").expanduser().absolute()
HOST_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:12]

_NATIVE = platform.machine() == "aarch64"
_COMPILER = "gcc" if _NATIVE else "aarch64-linux-gnu-gcc"
_EMULATOR = [] if _NATIVE else ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
_PACKAGES = "gcc libc6-dev" if _NATIVE else "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"


def host_command() -> list[str]:
    """The command that starts the host on the plugin, after fetching and building what is missing."""
    if sys.platform != "linux":
        raise EmulatorError("jax-metal's compiler can be emulated only on Linux; on a Mac, use the plugin itself")
    library, host = CACHE / "plugin.dylib", CACHE / f"host-{HOST_VERSION}"
    for program in _EMULATOR[:1] + ([] if host.exists() else [_COMPILER]):
        if not shutil.which(program):
            raise EmulatorError(f"{program} is missing. To mend it, run: sudo apt-get install {_PACKAGES}")
    if not (library.exists() and host.exists()):
        try:
            _make_missing(library, host)
        except OSError as error:
            raise _unwritable(error) from error
    return [*_EMULATOR, str(host), str(library)]


def write(path: Path, content: bytes) -> None:
    """Writes a file of the cache so that no other process can see a part of it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(content)
            draft.replace(path)
    except OSError as error:
        raise _unwritable(error) from error


def _make_missing(library: Path, host: Path) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for target, make in [(library, _fetch), (host, _compile)]:
            if not target.exists():
                with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                    make(Path(folder)).replace(target)


def _fetch(folder: Path) -> Path:
    pip = [sys.executable, "-m", "pip"] if find_spec("pip") else [shutil.which("pip") or shutil.which("pip3") or ""]
    if not pip[0]:
        raise EmulatorError(f"pip is needed to download {WHEEL}. To mend it, run: {sys.executable} -m ensurepip")
    options = ["-q", "--no-deps", "--only-binary=:all:", "--platform=macosx_13_0_arm64"]
    _run(f"download {WHEEL}", [*pip, "download", *options, "-d", str(folder), WHEEL])
    (wheel,) = folder.glob("*.whl")
    if hashlib.sha256(wheel.read_bytes()).hexdigest() != WHEEL_SHA256:
        raise EmulatorError(f"{wheel.name} is not the published wheel: its checksum differs")
    with zipfile.ZipFile(wheel) as archive:
        return Path(archive.extract(LIBRARY, folder))


def _compile(folder: Path) -> Path:
    units = [str(path) for path in SOURCES if path.suffix == ".c"]
    flags = ["-O2", "-Wall", "-rdynamic", "-Wl,--no-as-needed", "-lm", "-ldl"]
    _run(f"build the host, which needs {_PACKAGES}", [_COMPILER, *units, *flags, "-o", str(folder / "host")])
    return folder / "host"


def _run(purpose: str, command: list[str]) -> None:
    outcome = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if outcome.returncode:
        raise EmulatorError(f"could not {purpose}:\n{outcome.stderr.strip()[-2000:]}")


def _unwritable(error: OSError) -> EmulatorError:
    return EmulatorError(f"cannot write to {CACHE} ({error}): set METALSAFE_EMULATOR_CACHE to another folder")
