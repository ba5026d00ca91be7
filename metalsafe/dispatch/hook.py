"""Steps between JAX and its compiler, for marked functions or for all. It is reached only on a cache miss."""

import contextlib
import contextvars
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from metalsafe import changes, settings
from metalsafe.compat import marks, patches, shortcut
from metalsafe.compat.arrays import placement_of
from metalsafe.compat.lowering import placeholders
from metalsafe.compat.names import MISSING, backends_are_initialized
from metalsafe.dispatch import devices, startup
from metalsafe.system.plugins import APPLE_PLATFORMS, PLUGINS

_lock = threading.Lock()
_installed = False
_enabled = False
_tracing = contextvars.ContextVar("tracing", default=False)
# For each jaxpr, its lowerings by device and options. They go when JAX's own caches drop the jaxpr.
_lowerings: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def install() -> None:
    global _installed
    startup.check_installation()
    with _lock:
        if _installed:
            return
        _installed = True
    if MISSING:
        startup.use_cpu(f"this JAX has moved {', '.join(MISSING)}. Upgrade metalsafe, or use an earlier JAX")
        return
    plugins = PLUGINS.values()
    patches.apply("lowering", _lower)
    patches.apply("ahead_of_time", _lower)
    patches.apply("pmap", _lower_pmap)
    patches.apply("device_put", _device_for)
    patches.apply("shorten_calls", lambda executable: getattr(type(executable), "is_plan", False))
    patches.apply("restart", {plugin.platform for plugin in plugins if plugin.crashes_on_restart}, _forget_lowerings)
    patches.apply("memory_analysis", {plugin.platform for plugin in plugins if plugin.crashes_on_memory_analysis})


@contextlib.contextmanager
def covering_eager_operations() -> Iterator[None]:
    """While a marked function is traced, what it computes at once, as in `ensure_compile_time_eval`, is ours too."""
    gpu = None if _enabled or MISSING else devices.apple_default()
    token = _tracing.set(True)
    try:
        # Naming the device that was the default anyway keeps these apart from the bare plugin's in JAX's caches.
        with jax.default_device(gpu) if gpu else contextlib.nullcontext():
            yield
    finally:
        _tracing.reset(token)


def enable() -> None:
    """Sends all of JAX through metalsafe, eager operations included, as METALSAFE=1 does."""
    if settings.current().report:
        import metalsafe.reports.stats  # noqa: F401 (it writes the report, even of a run that compiles nothing)
    install()
    _switch(True)


def disable() -> None:
    """Undoes `enable`. `metalsafe.jit` and `metalsafe.scan` still work."""
    _switch(False)


def _switch(on: bool) -> None:
    global _enabled
    if on != _enabled:
        _enabled = on
        forget_programs()


def forget_programs() -> None:
    """Drops every compiled program, so that a change of rules or settings applies to functions already called."""
    if _lowerings or backends_are_initialized is None or backends_are_initialized():
        jax.clear_caches()
    _forget_lowerings()


def _forget_lowerings() -> None:
    _lowerings.clear()
    shortcut.forget_plans()
    if "metalsafe.backend.target" in sys.modules:
        sys.modules["metalsafe.backend.target"].forget_targets()


def _lower(arguments: Sequence[Any], jaxpr: Any, options: dict[str, Any]) -> Any:
    marked = marks.is_marked(options["name"]) or marks.holds_mark(jaxpr)
    if not (marked or _enabled or _tracing.get()) or (wish := devices.wish(arguments, jaxpr, options)) is None:
        return None
    device, platform, committed = wish
    if not marked and platform not in APPLE_PLATFORMS:
        return None
    # JAX's own lowering also depends on how each argument is placed.
    key = (wish, *options.values(), *map(placement_of, arguments), jax.config.jax_enable_x64)
    known = _lowerings.setdefault(jaxpr, {})
    if key not in known:
        from metalsafe.dispatch import routing  # the engine loads only where it has work

        call = routing.Call(arguments, jaxpr, options, device, platform, committed, _enabled)
        known.setdefault(key, routing.lowering_for(call))
    return known[key]


def _lower_pmap(jaxpr: Any, options: dict[str, Any]) -> Any:
    lowering = _lower(placeholders(jaxpr), jaxpr, options)
    return lowering and _PmapLowering(lowering)


class _PmapLowering:
    """Hides JAX's jit executable from pmap, whose C++ dispatch would take it for one of its own."""

    fingerprint = None

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def compile(self, *options: Any, **named: Any) -> "_PmapLowering":
        return _PmapLowering(self._inner.compile(*options, **named))

    def unsafe_call(self, *arguments: Any) -> Any:
        return self._inner.unsafe_call(*arguments)


def _device_for(x: Any, wanted: Any) -> Any:
    return devices.device_for(x, wanted) if _enabled or _tracing.get() else None


changes.listen(forget_programs)
