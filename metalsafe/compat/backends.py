"""JAX's backends: which are registered and started, and the wrappers that act as they start."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax

from metalsafe.compat import names
from metalsafe.system.plugins import APPLE_PLATFORMS

Function = Callable[..., Any]

_factories = names.find("xla_bridge:_backend_factories")
_plugin_lock = names.find("xla_bridge:_plugin_lock")
names.find("xla_bridge:_plugins_registered")
names.find("xla_bridge:_backends")


def registered() -> Collection[str]:
    return _factories.keys()


def unregister(platform: str) -> None:
    _factories.pop(platform, None)


def started() -> dict[str, Any]:
    """The clients by their platforms. JAX makes a new table for each restart."""
    return names.bridge._backends


def may_have_started() -> bool:
    return bool(getattr(names.bridge, "_backends", True))


def plugins_are_loaded() -> bool:
    return names.bridge._plugins_registered


def plugins_are_loading() -> bool:
    return _plugin_lock.locked() and not plugins_are_loaded()


def chosen_platforms() -> list[str]:
    return [name.strip() for name in (jax.config.jax_platforms or "").split(",") if name.strip()]


def start_cpu() -> None:
    """Adds the CPU where `jax_platforms` leaves it out. The default backend stays what it is."""
    if "cpu" not in started():
        started()["cpu"] = names.bridge._init_backend("cpu")


def after_discovery(original: Function, action: Callable[[], None]) -> Function:
    """Here every plugin has registered, and JAX no longer swallows exceptions, as it does Ctrl-C in a plugin's code."""

    def register() -> None:
        original()
        action()

    return register


def starting(original: Function, action: Callable[[], None], kept_for: Collection[str]) -> Function:
    """Calls `action` when an Apple GPU starts. The clients of the platforms `kept_for` are made only once."""
    kept = {name: client for name, client in started().items() if name in kept_for}

    def start_gpu(name: str) -> Any:
        with _output_to_stderr():
            client = kept.get(name) or original(name)
        if name in kept_for:
            kept[name] = client
        if "cpu" not in (chosen_platforms() or ["cpu"]):
            start_cpu()
        action()
        return client

    def init_backend(name: str) -> Any:
        try:
            return start_gpu(name) if name in APPLE_PLATFORMS else original(name)
        except KeyboardInterrupt:
            started().clear()  # or JAX would take those so far for all
            raise

    return init_backend


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """jax-metal greets on standard output, partly unflushed, which would spoil a script's own."""
    flush = ctypes.CDLL(None).fflush
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # either may be closed
            stack.callback(os.close, output := os.dup(1))
            stack.callback(os.dup2, output, 1)
            stack.callback(flush, None)
            flush(None)
            os.dup2(2, 1)
        yield
