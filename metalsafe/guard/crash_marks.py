"""Marks that outlive a process only if it dies while a program compiles or first runs.

The process holds a lock on its mark, which the system releases when it ends, however it ends. So a mark that can be
locked is a dead one's, whatever has become of its process id. What the mark then holds tells how the process ended.
"""

import atexit
import collections
import contextlib
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from metalsafe.guard import signals
from metalsafe.guard.signals import Ending
from metalsafe.system.store import Store

_lock = threading.RLock()
_process = uuid.uuid4().hex
_own: dict[str, int] = {}  # the path and the descriptor of each


class Death(NamedTuple):
    program: str
    activity: str
    ending: Ending
    seconds: float  # from the start of the activity, if the ending is known
    is_alone: bool  # whether the process had no mark for another program
    path: str


@contextlib.contextmanager
def marked(store: Store, program: str, activity: str) -> Iterator[None]:
    folder = os.path.join(store.folder, "marks")
    token = f"{_process}-{threading.get_native_id()}-{time.time_ns()}"
    draft, path = os.path.join(folder, f".{token}"), os.path.join(folder, f"{program}.{activity}.{token}")
    try:
        with store.tolerating("write"), _lock:
            os.makedirs(folder, exist_ok=True)
            descriptor = _own[path] = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            signals.write_to(descriptor)
            os.rename(draft, path)  # only now, so that nobody finds it unlocked
        yield
    finally:
        try:
            _release(path)
        finally:
            _release(path)  # finishes what a Ctrl-C has cut short
            _remove(draft)


def _release(path: str) -> None:
    with _lock:
        if path in _own:
            _remove(path)
            signals.write_to(next((_own[other] for other in _own if other != path), None))
            os.close(_own.pop(path))


def deaths(store: Store) -> list[Death]:
    """One for each mark that a dead process left. They stay until `bury` is called."""
    folder = os.path.join(store.folder, "marks")
    by_process = collections.defaultdict(list)
    with store.tolerating("read"):
        for name in os.listdir(folder) if os.path.exists(folder) else ():
            path, parts = os.path.join(folder, name), name.split(".")
            if (
                len(parts) == 3
                and parts[0].isalnum()
                and not parts[2].startswith(_process)
                and (left := _left_in(path))
            ):
                by_process[parts[2].partition("-")[0]].append((path, parts, *left))
    found = []
    for marks in by_process.values():
        words, when = max((words, when) for _, _, words, when in marks)  # it wrote into only one of them
        is_alone = len({parts[0] for _, parts, _, _ in marks}) == 1
        for path, (program, activity, token), _, _ in marks:
            start = token.rpartition("-")[2]
            seconds = (when - int(start)) / 1e9 if words and start.isdecimal() else 0.0
            found.append(Death(program, activity, signals.ending_in(words), seconds, is_alone, path))
    return found


def bury(death: Death) -> None:
    _remove(death.path)


def _left_in(path: str) -> tuple[bytes, int] | None:
    """The start of a dead process's mark, and when it was written. None if the process lives."""
    try:
        with open(path, "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            status = os.fstat(file.fileno())
            # A living owner removes it before it lets go.
            return (file.read(100), status.st_mtime_ns) if status.st_nlink else None
    except OSError:
        return None


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


@atexit.register
def _release_all() -> None:
    """A daemon thread may be compiling when the program ends normally."""
    for path in list(_own):
        _release(path)


def _disown() -> None:
    """The marks, and how they end, are the parent's."""
    global _lock, _process
    _lock, _process = threading.RLock(), uuid.uuid4().hex
    _own.clear()
    signals.write_to(None)


os.register_at_fork(after_in_child=_disown)
