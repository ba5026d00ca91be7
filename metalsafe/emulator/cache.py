"""Keeps the compiler's verdicts on disk, within a bound: those that were used longest ago go first."""

import contextlib
import os
import re
import time
from pathlib import Path

from . import build

LIMIT_BYTES = 256 << 20
_BLOCK = 4096  # what even the smallest file takes on disk
_PRUNES = 16  # how often the folder is looked through while the limit's worth is written
_UNUSED_SECONDS = 30 * 24 * 3600


def read(key: str) -> bytes:
    """What is kept under a SHA-256 in hexadecimal. Raises OSError if nothing is."""
    path = _path(key)
    content = path.read_bytes()
    with contextlib.suppress(OSError):  # a cache that is only readable still serves
        os.utime(path)
    return content


def keep(key: str, content: bytes) -> None:
    """Raises EmulatorError if the cache cannot be written."""
    room = LIMIT_BYTES // _PRUNES
    if len(content) > room:
        return
    build.write(_path(key), content)
    # All processes add a byte to this file for each block that they write, which spares them adding up the folder.
    tally = build.CACHE / "verdicts" / "written"
    with contextlib.suppress(OSError), tally.open("ab") as file:
        is_first = file.tell() == 0
        file.write(b"." * _blocks(len(content)))
        if is_first or file.tell() * _BLOCK > room:
            file.truncate(1)
            _prune(LIMIT_BYTES - room)


def _prune(size: int) -> None:
    """Deletes only names that the emulator gives, since the user may have chosen a folder that holds more."""
    verdicts = []
    for path in build.CACHE.glob("verdicts/??/" + "[0-9a-f]" * 64):
        with contextlib.suppress(OSError):  # another process is pruning too
            status = path.stat()
            verdicts.append((status.st_mtime, _blocks(status.st_size) * _BLOCK, path))
    for _, taken, path in sorted(verdicts, reverse=True):
        size -= taken
        if size < 0:
            path.unlink(missing_ok=True)
    for path in build.CACHE.iterdir():
        built = re.fullmatch(r"(?:host|typical|minimal)-([0-9a-f]{12})", path.name)
        if built and built[1] != build.HOST_VERSION and time.time() - path.stat().st_atime > _UNUSED_SECONDS:
            path.unlink(missing_ok=True)


def _path(key: str) -> Path:
    return build.CACHE / "verdicts" / key[:2] / key


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)
