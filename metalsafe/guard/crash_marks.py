"""Marks that outlive a process only if it dies while a program compiles or first runs.

The process holds a lock on its mark, which the system releases when it ends, however it ends. So a mark that can be
locked is a dead one's, whatever has become of its process id.
"""

import atexit
import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator

from metalsafe.system.store import Store

_own: dict[str, int] = {}  # the path of each, and the process that made it


@contextlib.contextmanager
def marked(store: Store, program: str, activity: str) -> Iterator[None]:
    folder, token = os.path.join(store.folder, "marks"), uuid.uuid4().hex
    draft, path, descriptor = (
        os.path.join(folder, f".{token}"),
        os.path.join(folder, f"{program}.{activity}.{token}"),
        -1,
    )
    _own[path] = os.getpid()
    try:
        with store.tolerating("write"):
            os.makedirs(folder, exist_ok=True)
            descriptor = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rename(draft, path)  # only now, so that nobody finds it unlocked
        yield
    finally:
        _remove(path)
        if descriptor >= 0:
            _remove(draft)
            os.close(descriptor)
        del _own[path]


def take_dead(store: Store) -> Iterator[tuple[str, str]]:
    """The program and activity of each mark that a dead process left. It is removed once the caller has seen it."""
    folder = os.path.join(store.folder, "marks")
    with store.tolerating("read"):
        for name in os.listdir(folder) if os.path.exists(folder) else ():
            path, parts = os.path.join(folder, name), name.split(".")
            if len(parts) == 3 and parts[0].isalnum() and path not in _own and _is_abandoned(path):
                yield parts[0], parts[1]
                _remove(path)


def _is_abandoned(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return os.fstat(file.fileno()).st_nlink > 0  # its owner removes it before it lets go
    except OSError:
        return False


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


@atexit.register
def _remove_own() -> None:
    """A daemon thread may be compiling when the program ends normally."""
    for path, owner in list(_own.items()):
        if owner == os.getpid():
            _remove(path)
