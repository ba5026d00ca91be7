"""Holds a program, lets an observer watch its first calls, and swaps it for another under a lock."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

P = TypeVar("P")
Run = Callable[[Any, Sequence[Any]], Any]  # calls a program on arguments


class Observer(Protocol):
    def observe(self, held: "Replaceable[Any]", program: Any, run: Run, arguments: Sequence[Any]) -> Any:
        """Makes one call, and gives its results. It may swap the program, or settle it."""


class Replaceable(Generic[P]):
    """Calls take no lock, so a long first call in one thread never holds up another."""

    def __init__(self, program: P, observer: Observer | None = None) -> None:
        self._state = program, observer  # one tuple, so that a call never pairs a program with another's observer
        self._lock = threading.RLock()

    @property
    def program(self) -> P:
        return self._state[0]

    @property
    def is_watched(self) -> bool:
        return self._state[1] is not None

    def call(self, run: Run, arguments: Sequence[Any]) -> Any:
        program, observer = self._state
        return run(program, arguments) if observer is None else observer.observe(self, program, run, arguments)

    def swap(self, old: P, make: Callable[[], P], observer: Observer | None = None) -> P:
        """Puts a new program in the place of `old`. If another thread has done so first, that one's program stays."""
        with self._lock:
            if self.program is old:
                self._state = make(), observer
            return self.program

    def settle(self, program: P) -> None:
        """Ends the watch of this program, unless it has been swapped meanwhile."""
        self.swap(program, lambda: program)
