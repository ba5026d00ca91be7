"""Fetches the jax-metal wheel and builds the host program that runs its compiler on Linux."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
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
PLUGIN = CACHE / "plugin.dylib"

_NATIVE = os.uname().machine == "aarch64"
SYSTEM_ROOT = Path("/usr/aarch64-linux-gnu")
QEMU = [] if _NATIVE else ["qemu-aarch64", "-L", str(SYSTEM_ROOT)]
_COMPILER = "gcc" if _NATIVE else "aarch64-linux-gnu-gcc"
_PACKAGES = "gcc libc6-dev" if _NATIVE else "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"


def host_command() -> list[str]:
    """The command that starts the host on the plugin, after fetching and building what is missing."""
    if sys.platform != "linux":
        raise EmulatorError("jax-metal's compiler can be emulated only on Linux; on a Mac, use the plugin itself")
    host = CACHE / f"host-{HOST_VERSION}"
    for program in QEMU[:1] + ([] if host.exists() else [_COMPILER]):
        _require(program)
    make_once(PLUGIN, lambda folder: unpack_wheel(folder) / LIBRARY)
    units = [path for path in SOURCES if path.suffix == ".c"]
    make_once(host, lambda folder: compile_c(units, folder / "host", "-rdynamic"))
    return [*QEMU, str(host), str(PLUGIN)]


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


def make_once(target: Path, make: Callable[[Path], Path]) -> None:
    """Unless the file or folder exists, calls `make` with an empty folder, and moves what it gives into place."""
    if target.exists():
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target.parent / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                    make(Path(folder)).replace(target)
    except OSError as error:
        raise _unwritable(error) from error


def unpack_wheel(folder: Path) -> Path:
    """Fills the folder with the files of the jax-metal wheel."""
    options = ["-q", "--no-deps", "--only-binary=:all:", "--platform=macosx_13_0_arm64"]
    with tempfile.TemporaryDirectory() as downloads:
        run(f"download {WHEEL}", [*pip(), "download", *options, "-d", downloads, WHEEL])
        (wheel,) = Path(downloads).glob("*.whl")
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != WHEEL_SHA256:
            raise EmulatorError(f"{wheel.name} is not the published wheel: its checksum differs")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    return folder


def compile_c(units: Sequence[Path], output: Path, *flags: str) -> Path:
    _require(_COMPILER)
    command = [_COMPILER, *map(str, units), "-O2", "-Wall", *flags, "-Wl,--no-as-needed", "-lm", "-ldl"]
    run(f"build the host, which needs {_PACKAGES}", [*command, "-o", output])
    return output


def pip() -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if program := shutil.which("pip") or shutil.which("pip3"):
        return [program]
    raise EmulatorError(f"pip is needed to download packages. To mend it, run: {sys.executable} -m ensurepip")


def run(purpose: str, command: Sequence[str | Path], folder: Path | None = None) -> None:
    outcome = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if outcome.returncode:
        raise EmulatorError(f"could not {purpose}:\n{outcome.stderr.strip()[-2000:]}")


def _require(program: str) -> None:
    if not shutil.which(program):
        raise EmulatorError(f"{program} is missing. To mend it, run: sudo apt-get install {_PACKAGES}")


def _unwritable(error: OSError) -> EmulatorError:
    return EmulatorError(f"cannot write to {CACHE} ({error}): set METALSAFE_EMULATOR_CACHE to another folder")
