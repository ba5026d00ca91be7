"""Fetches the jax-metal wheel and builds the host program that runs its compiler on Linux."""

import fcntl
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from metalsafe.installation import cache_folder

WHEEL = "jax-metal==0.1.1"
WHEEL_SHA256 = "f1dbfecb298cdd3ba6da3ad6dc9a2adb63d71741f8b8ece28c296b32d608b6c8"
LIBRARY = "jax_plugins/metal_plugin/pjrt_plugin_metal_14.dylib"
SOURCES = sorted((Path(__file__).parent / "host").glob("*.[ch]"))
CACHE = Path(os.environ.get("METALSAFE_EMULATOR_CACHE") or cache_folder() / "emulator")
HOST_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:12]

_NATIVE = platform.machine() == "aarch64"
_COMPILER = "gcc" if _NATIVE else "aarch64-linux-gnu-gcc"
_EMULATOR = [] if _NATIVE else ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def host_command() -> list[str]:
    """The command that starts the host on the plugin, after fetching and building what is missing."""
    for program in [_COMPILER, *_EMULATOR[:1]]:
        if not shutil.which(program):
            raise RuntimeError(
                f"{program} is missing: apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
            )
    CACHE.mkdir(parents=True, exist_ok=True)
    library, host = CACHE / "plugin.dylib", CACHE / f"host-{HOST_VERSION}"
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _fetch(library)
        if not host.exists():
            units = [str(path) for path in SOURCES if path.suffix == ".c"]
            flags = ["-O2", "-Wall", "-rdynamic", "-Wl,--no-as-needed", "-lm", "-ldl"]
            subprocess.run([_COMPILER, *units, *flags, "-o", host], check=True)
    return [*_EMULATOR, str(host), str(library)]


def _fetch(library: Path) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        options = ["-q", "--no-deps", "--only-binary=:all:", "--platform=macosx_13_0_arm64"]
        pip = [sys.executable, "-m", "pip"] if importlib.util.find_spec("pip") else ["pip"]
        subprocess.run([*pip, "download", *options, "-d", folder, WHEEL], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != WHEEL_SHA256:
            raise RuntimeError(f"{wheel.name} is not the published wheel: its checksum differs")
        with zipfile.ZipFile(wheel) as archive:
            os.replace(archive.extract(LIBRARY, folder), library)
