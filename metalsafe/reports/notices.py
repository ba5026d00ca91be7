"""Tells the user, once per place, that an operation runs on the CPU."""

import collections
import re
import threading
import warnings
from collections.abc import Iterable

from metalsafe.errors import FallbackError, FallbackWarning, progress_bars_aside
from metalsafe.ir.source_lines import Place
from metalsafe.reasons import Reason
from metalsafe.reports.steps import Note
from metalsafe.reports.wording import reason_text

PLACES_PER_REASON = 8  # Python shows no more than these, unless the user's own warning filters ask for them

_lock = threading.Lock()
_told: set[tuple[Place, str, float | None]] = set()
_counts: collections.Counter[Reason] = collections.Counter()


def announce(fallbacks: Iterable[Note], mode: str) -> None:
    """Warns of each, or refuses it."""
    for note in fallbacks:
        operation, place, reason, kind = note.operation, note.place, note.text, note.reason.kind
        if mode == "error":
            raise FallbackError(operation, *place, reason)
        doubt = note.reason.fact("since_time")  # of results that the user already has, which is never kept quiet
        with _lock:
            if (mode == "quiet" and not doubt) or (place, reason_text(kind), doubt) in _told:
                continue
            _told.update((place, reason_text(kind), x) for x in (None, doubt))
            _counts[kind] += 1
            is_last = _counts[kind] == PLACES_PER_REASON
        if is_last:
            reason += ". No more places are shown for this reason: METALSAFE_REPORT=stderr lists them all"
        warning = FallbackWarning(operation, *place, reason, note.reason.fact("traceback"))
        with progress_bars_aside():
            warnings.warn_explicit(warning, FallbackWarning, *place)
        if is_last:
            warnings.filterwarnings("ignore", f".*: {re.escape(reason_text(kind))}", FallbackWarning, append=True)


def forget() -> None:
    with _lock:
        _told.clear()
        _counts.clear()
