"""What the guard's child process has cost this process."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from metalsafe.formatting import counted, seconds_text

_lock = threading.Lock()
_figures: dict[str, Any] = {"programs": 0, "seconds": 0.0, "after_crash": False, "programs_left": 0}


@contextlib.contextmanager
def timed(*, is_new_program: bool) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        with _lock:
            _figures["programs"] += is_new_program
            _figures["seconds"] += time.perf_counter() - start


def note_crash(programs_left: int) -> None:
    with _lock:
        _figures.update(after_crash=True, programs_left=programs_left)


def to_dict() -> dict[str, Any]:
    with _lock:
        return dict(_figures)


def lines() -> list[str]:
    now = to_dict()
    if not now["programs"]:
        return []
    line = (
        f"The guard probed {counted(now['programs'], 'program')} in a child process, in {seconds_text(now['seconds'])}."
    )
    if now["after_crash"] and now["programs_left"]:
        line += f" It does so since a crash, for at most {now['programs_left']} more; `metalsafe forget` ends that."
    elif now["after_crash"]:
        line += " It did so since a crash, and that has now ended."
    return [line]
