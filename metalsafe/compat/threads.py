"""Carries JAX's settings, which `with` blocks change for one thread only, over to another thread."""

import contextlib
from collections.abc import Iterator
from typing import Any

from metalsafe.compat import names

_OPTIONS = names.find("config:config _value_holders")


def current_options() -> list[tuple[Any, Any]]:
    # Only those that can be called make a `with` block.
    return [(option, option.value) for option in list(_OPTIONS.values()) if callable(option)]


@contextlib.contextmanager
def under_options(options: list[tuple[Any, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for option, value in options:
            if option.value != value:
                stack.enter_context(option(value))
        yield
