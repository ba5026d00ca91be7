"""What the guard has learned, as small JSON files, for one plugin, JAX and macOS version.

Nothing read here is trusted, and no failure here stops the user's program: it gives one warning.
"""

import contextlib
import json
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from metalsafe.errors import warn
from metalsafe.settings import Settings
from metalsafe.system import installation
from metalsafe.system.plugins import BRIDGE

T = TypeVar("T")
VERSION = 1
MOST_RECORDS = 4000  # of each kind; the oldest go first
MOST_FOLDERS = 8  # one for each combination of versions
MOST_BYTES = 1 << 20  # in a record
_TRIM_EVERY = 200  # writes

_lock = threading.Lock()
_warned: set[Path] = set()


def root_of(settings: Settings) -> Path:
    """Everything that the guard writes is below this, so the rest of the user's folder is never touched."""
    return (settings.cache_dir or installation.cache_folder()) / "metalsafe-guard"


def open_store(plugin: str, settings: Settings) -> "Store":
    versions = [f"{name}-{installation.installed(name) or 'none'}" for name in (plugin, "jax", "jaxlib")]
    if plugin == BRIDGE.plugin.distribution and installation.needs_bridge():  # so that other stores keep their names
        versions.append(f"bridge-{BRIDGE.version}")
    name = "_".join([*versions, f"macos-{installation.macos_text() or 'none'}"])
    return Store(root_of(settings) / re.sub(r"[^\w.+-]", "-", name))


def forget(settings: Settings) -> int:
    """Deletes all that was learned, and says how many files that was."""
    root = root_of(settings)
    count = sum(path.is_file() for path in root.rglob("*"))
    if root.is_dir():
        shutil.rmtree(root)
    else:
        root.unlink(missing_ok=True)
    return count


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writes = 0

    @contextlib.contextmanager
    def tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            with _lock:
                first = self.folder not in _warned
                _warned.add(self.folder)
            if first:
                warn(
                    f"cannot {action} what it has learned in {self.folder} ({error}), and goes on without that. "
                    "Run `metalsafe forget`, or set METALSAFE_CACHE_DIR to another folder."
                )

    def read(self, kind: str, name: str, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """`parse` raises ValueError, TypeError or KeyError for a record that makes no sense."""
        with self.tolerating("read"), contextlib.suppress(FileNotFoundError):
            with open(self._path(kind, f"{name}.json"), "rb") as file:
                record = json.loads(file.read(MOST_BYTES))
            if not isinstance(record, dict) or record.get("version") != VERSION:
                raise ValueError(f"{name}.json is not a record of version {VERSION}")
            return parse(record)
        return None

    def write(self, kind: str, name: str, record: dict[str, Any]) -> bool:
        return self.write_text(kind, f"{name}.json", json.dumps({"version": VERSION, **record})) is not None

    def remove(self, kind: str, name: str) -> None:
        with self.tolerating("write"), contextlib.suppress(FileNotFoundError):
            os.remove(self._path(kind, f"{name}.json"))

    def holds(self, kind: str) -> bool:
        """Whether a record of this kind was ever written."""
        return os.path.isdir(self.folder / kind)

    def write_text(self, kind: str, filename: str, text: str) -> str | None:
        """Readers see the old file or the whole new one, even if this process is killed half-way."""
        path, draft = self._path(kind, filename), self._path(kind, f".{uuid.uuid4().hex}.draft")
        with self.tolerating("write"):
            (self.folder / kind).mkdir(parents=True, exist_ok=True)
            try:
                with open(draft, "w", encoding="utf-8") as file:
                    file.write(text)
                os.replace(draft, path)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(draft)
            if self._writes % _TRIM_EVERY == 0:
                self._trim()
            self._writes += 1
            return path
        return None

    def _path(self, kind: str, filename: str) -> str:
        """Not a `Path`, which interns each name, and Python 3.12 never frees an interned string."""
        return os.path.join(self.folder, kind, filename)

    def _trim(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # another process may be trimming too
            for folder in filter(Path.is_dir, self.folder.iterdir()):
                for path in _oldest(folder, MOST_RECORDS):
                    os.remove(path)
            os.utime(self.folder)
            for other in _oldest(self.folder.parent, MOST_FOLDERS):
                shutil.rmtree(other, ignore_errors=True)


def _oldest(folder: Path, keep: int) -> list[os.DirEntry[str]]:
    entries = list(os.scandir(folder))
    if len(entries) <= keep:
        return []
    return sorted(entries, key=lambda entry: entry.stat(follow_symlinks=False).st_mtime)[:-keep]
