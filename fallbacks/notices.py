"""Tells the user, once per place, that an operation runs on the CPU."""

import collections
import contextlib
import re
import sys
import threading
import warnings
from collections.abc import Iterable
from typing import Any

from metalsafe.errors import FallbackError, FallbackWarning
from metalsafe.places import Place
from metalsafe.report import Note

PLACES_PER_REASON = 8  # Python shows no more than these, unless the user's own warning filters ask for them

_lock = threading.Lock()
_told: set[tuple[Place, str]] = set()
_counts: collections.Counter[str] = collections.Counter()


def announce(fallbacks: Iterable[Note], mode: str) -> None:
    """Warns of each, or refuses it."""
    for note in fallbacks:
        operation, place, reason, kind = note.operation, note.place, note.reason, note.kind
        if mode == "error":
            raise FallbackError(operation, *place, reason)
        with _lock:
            if mode == "quiet" or (place, kind) in _told:
                continue
            _told.add((place, kind))
            _counts[kind] += 1
            is_last = _counts[kind] == PLACES_PER_REASON
        if is_last:
            reason += ". No more places are shown for this reason: METALSAFE_REPORT=stderr lists them all"
        with _progress_bars_aside():
            warnings.warn_explicit(FallbackWarning(operation, *place, reason), FallbackWarning, *place)
        if is_last:
            warnings.filterwarnings("ignore", f".*: {re.escape(kind)}", FallbackWarning, append=True)


def warn(message: str) -> None:
    with _progress_bars_aside():
        warnings.warn(f"metalsafe: {message}", RuntimeWarning, stacklevel=2)


def forget() -> None:
    with _lock:
        _told.clear()
        _counts.clear()


def _progress_bars_aside() -> Any:
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return bars.external_write_mode(file=sys.stderr) if bars else contextlib.nullcontext()
