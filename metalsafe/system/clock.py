"""The one source of durations, so that the emulator can put an invented machine's time in its place."""

import time
from collections.abc import Callable

virtual: Callable[[], float] | None = None


def now() -> float:
    return virtual() if virtual else time.perf_counter()
