"""Has a dying process write down whether it was stopped or crashed.

A handler in Python would not run inside a long call, nor after a crash. Those of `faulthandler` are in C: they write a
traceback, and then let the signal do what it would have done. Only signals that nobody handles are taken.
"""

import ctypes
import enum
import faulthandler
import signal

_STOPS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_CRASH_HEADING = b"Fatal Python error"  # faulthandler begins so for a crash only

# `signal.getsignal` does not know of handlers that were installed from C.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
_taken: dict[int, int] = {}  # our handler for each signal


class Ending(enum.Enum):
    STOP = "stop"
    CRASH = "crash"
    UNKNOWN = "unknown"  # a kill, a power cut, or a crash that somebody else's handler took


def ending_in(words: bytes) -> Ending:
    return Ending.CRASH if words.startswith(_CRASH_HEADING) else Ending.STOP if words else Ending.UNKNOWN


def write_to(descriptor: int | None) -> None:
    """None gives the signals back. Callers take turns."""
    _give_back()
    if descriptor is None:
        return
    free = [number for number in _STOPS if not _handler_of(number)]
    for number in free:
        faulthandler.register(number, descriptor, all_threads=False, chain=True)
    if not faulthandler.is_enabled() and not any(map(_handler_of, _CRASHES)):
        faulthandler.enable(descriptor, all_threads=False)
        free += _CRASHES
    _taken.update({number: _handler_of(number) for number in free})


def _give_back() -> None:
    # faulthandler restores what it found, also over a handler that the user has installed since.
    theirs = {number: now for number, ours in _taken.items() if (now := _handler_of(number)) != ours}
    for number in _taken.keys() & _STOPS:
        faulthandler.unregister(number)
    if signal.SIGSEGV in _taken:
        faulthandler.disable()
    for number, handler in theirs.items():
        _set_handler(number, handler)
    _taken.clear()
