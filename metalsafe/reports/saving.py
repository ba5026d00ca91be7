"""Writes the report that METALSAFE_REPORT asks for, from this process and from each of its workers."""

import atexit
import json
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from pathlib import Path

from metalsafe import settings
from metalsafe.reports import stats

_OWNER = "_METALSAFE_REPORT_OWNER"  # "pid:path", by which a child knows that a parent will write to that path

_lock = threading.Lock()
# Process ids, since a fork inherits all else.
_first = os.getpid()
_compiled_in: int | None = None
_finished_in: int | None = None


def claim() -> None:
    """Call it when a report is asked for."""
    if not _is_child():
        os.environ[_OWNER] = f"{os.getpid()}:{settings.current().report}"


def after_compiling() -> None:
    """A worker saves as it goes, since a pool may kill it, and a forked one ends without `atexit`."""
    global _compiled_in
    is_first, _compiled_in = _compiled_in != os.getpid(), os.getpid()
    if is_first and multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _finish, exitpriority=0)
    if _is_child() and (destination := settings.current().report) not in (None, "stderr"):
        _save(destination, is_last=False)


def _is_child() -> bool:
    if os.getpid() != _first or multiprocessing.parent_process():
        return True
    owner, _, path = os.environ.get(_OWNER, "").partition(":")
    return owner != str(os.getpid()) and path == settings.current().report


@atexit.register
def _finish() -> None:
    global _finished_in
    try:
        destination = settings.current().report
    except ValueError:  # the user has already seen this error
        return
    if destination is None or _finished_in == os.getpid() or (_is_child() and _compiled_in != os.getpid()):
        return
    _finished_in = os.getpid()
    if destination == "stderr":
        print(stats.summary(), file=sys.stderr, flush=True)
    else:
        _save(destination, is_last=True)


def _save(destination: str, *, is_last: bool) -> None:
    path = Path(destination)
    path = path.with_suffix(f".{os.getpid()}.json") if _is_child() else path  # not over the parent's
    draft = path.with_suffix(".part") if _is_child() else path  # a worker may be killed halfway
    try:
        with _lock:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(stats.stats(), indent=2) + "\n")
            draft.replace(path)
    except OSError as error:
        if is_last:
            problem = f"metalsafe: cannot write the report to {path}: {error.strerror}. Here it is."
            print(f"{problem}\n{stats.summary()}", file=sys.stderr, flush=True)
