"""Has a dying process write down whether it was stopped or crashed.

A handler in Python would not run inside a long call, nor after a crash. Those of `faulthandler` are in C: they write a
traceback, and then let the signal do what it would have done. Only signals that nobody handles are taken.
For a stop they write one thread's traceback only, since reading that of a running thread often crashes.
"""

import contextlib
import ctypes
import enum
import faulthandler
import signal
from collections.abc import Iterator

from metalsafe.system.worker import CRASHES

_STOPS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
# faulthandler.enable takes these. The other crashes, such as a trap on arm64, must be registered as a stop is.
_FATAL = frozenset({signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE})
_CRASH_HEADINGS = (b"Fatal Python error", b"Current thread", b"Thread 0x")  # no stop's traceback begins so

# `signal.getsignal` does not know of handlers that were installed from C.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
_taken: dict[int, int | None] = {}  # our handler for each signal, or None while it is being installed


class Ending(enum.Enum):
    STOP = "stop"
    CRASH = "crash"
    UNKNOWN = "unknown"  # a kill, a power cut, or a crash that somebody else's handler took


def ending_in(words: bytes) -> Ending:
    return Ending.CRASH if words.startswith(_CRASH_HEADINGS) else Ending.STOP if words else Ending.UNKNOWN


def write_to(descriptor: int | None) -> None:
    """None gives the signals back. Callers take turns."""
    _give_back()
    if descriptor is None:
        return
    # Each is noted before it is taken. A handler that a Ctrl-C left behind would write into somebody else's file.
    _taken.update({number: None for number in (*_STOPS, *CRASHES - _FATAL) if not _handler_of(number)})
    for number in _taken:
        faulthandler.register(number, descriptor, all_threads=number in CRASHES, chain=True)
    if not faulthandler.is_enabled() and not any(map(_handler_of, _FATAL)):
        _taken.update(dict.fromkeys(_FATAL))
        faulthandler.enable(descriptor, all_threads=False)
    _taken.update({number: _handler_of(number) for number in _taken})


@contextlib.contextmanager
def stops_elsewhere() -> Iterator[None]:
    """Keeps stops from this thread and from those that it starts, since one that is not Python's writes nothing.

    On Linux a thread that is just starting takes any signal that waits for the process. Child processes inherit this
    setting too, so none of the user's code may run under it.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _give_back() -> None:
    # faulthandler restores what it found, also over a handler that the user has installed since.
    theirs = {number: now for number, ours in _taken.items() if ours and (now := _handler_of(number)) != ours}
    for number in _taken.keys() - _FATAL:
        faulthandler.unregister(number)
    if signal.SIGSEGV in _taken:
        faulthandler.disable()
    for number, handler in theirs.items():
        _set_handler(number, handler)
    _taken.clear()
