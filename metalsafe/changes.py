"""Lets a lower layer say that compiled programs are out of date, without knowing who holds them."""

from collections.abc import Callable

_listeners: list[Callable[[], None]] = []


def listen(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def announce() -> None:
    """Call it when the rules, the settings or the devices have changed."""
    for listener in list(_listeners):
        listener()
