"""Steps between JAX and its compiler, for marked functions or for all. It is reached only on a cache miss."""

import contextlib
import contextvars
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe import changes, settings
from metalsafe.compat import marks
from metalsafe.compat.arrays import context_mesh, devices_of, is_device_option, placement_of
from metalsafe.compat.lowering import placeholders
from metalsafe.compat.names import MISSING, UNSPECIFIED, backends_are_initialized, default_device
from metalsafe.compat.patches import hook_device_put, hook_lowering, hook_pmap, keep_client, shorten_calls
from metalsafe.dispatch import startup
from metalsafe.system.plugins import APPLE_PLATFORMS, PLUGINS

_EVERYWHERE = frozenset(map(np.dtype, (np.float32, np.int32, np.uint32, np.bool_, jax.dtypes.float0)))

_lock = threading.Lock()
_installed = False
_enabled = False
_forget_plans: Callable[[], None] = lambda: None  # noqa: E731
_tracing = contextvars.ContextVar("tracing", default=False)
_jax_memory_analysis = jax.stages.Compiled.memory_analysis
# For each jaxpr, its lowerings by device and options. They go when JAX's own caches drop the jaxpr.
_lowerings: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def install() -> None:
    global _installed, _forget_plans
    startup.check_installation()
    with _lock:
        if _installed:
            return
        _installed = True
    if MISSING:
        startup.use_cpu(f"this JAX has moved {', '.join(MISSING)}. Upgrade metalsafe, or use an earlier JAX")
        return
    hook_lowering(_lower)
    hook_pmap(_lower_pmap)
    hook_device_put(_device_for)
    _forget_plans = shorten_calls(lambda executable: getattr(type(executable), "is_plan", False))
    for plugin in PLUGINS.values():
        if plugin.crashes_on_restart:
            keep_client(plugin.platform, on_restart=_forget_lowerings)
    jax.stages.Compiled.memory_analysis = _memory_analysis


def _memory_analysis(compiled: Any) -> Any:
    executable = compiled.runtime_executable()
    crashing = {plugin.platform for plugin in PLUGINS.values() if plugin.crashes_on_memory_analysis}
    return None if executable and executable.client.platform in crashing else _jax_memory_analysis(compiled)


@contextlib.contextmanager
def covering_eager_operations() -> Iterator[None]:
    """While a marked function is traced, what it computes at once, as in `ensure_compile_time_eval`, is ours too."""
    gpu = None if _enabled or MISSING else _apple_default()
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
    _forget_plans()
    if "metalsafe.backend.target" in sys.modules:
        sys.modules["metalsafe.backend.target"].forget_targets()


def _lower(arguments: Sequence[Any], jaxpr: Any, options: dict[str, Any]) -> Any:
    marked = marks.is_marked(options["name"]) or marks.holds_mark(jaxpr)
    if not (marked or _enabled or _tracing.get()) or (wish := _wish(arguments, jaxpr, options)) is None:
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


def _wish(arguments: Sequence[Any], jaxpr: Any, options: dict[str, Any]) -> tuple[Any, str, bool] | None:
    """The device and platform that the user wants, and whether that commits the results. None for several."""
    explicit = (*options["in_shardings"], *options["out_shardings"], context_mesh(options))
    named = {device for item in explicit if item is not UNSPECIFIED for device in devices_of(item)}
    overrides = any(map(is_device_option, explicit)) if named else False
    for argument, aval in () if overrides else zip(arguments, jaxpr.in_avals):
        sharding, committed = placement_of(argument)
        if committed:
            devices = devices_of(sharding)
            # An array that could not live on the GPU says nothing of where the user wants the work.
            if len(devices) != 1 or not _must_leave(getattr(aval, "dtype", None), _apple_default() or devices[0]):
                named.update(devices)
    platforms = options["lowering_platforms"]
    if len(named) > 1 or len(platforms or ()) > 1:
        return None
    device = next(iter(named)) if named else default_device()
    if platforms and platforms[0] != device.platform:
        return None, platforms[0], False
    if getattr(options["lowering_parameters"], "for_export", False) and device.platform not in APPLE_PLATFORMS:
        return None
    return device, device.platform, bool(named)


def _apple_default() -> Any:
    device = default_device()
    return device if device.platform in APPLE_PLATFORMS else None


def _must_leave(dtype: Any, device: Any, *, stored: bool = False) -> bool:
    """Whether this is an Apple GPU whose programs cannot hold the type; with `stored`, nor its buffers."""
    if device.platform not in APPLE_PLATFORMS or not isinstance(dtype, np.dtype) or dtype in _EVERYWHERE:
        return False
    from metalsafe.rewrites.support import support_for

    support = support_for(device.platform)
    return dtype.name not in support.dtypes and not (stored and dtype.name in support.stored_dtypes)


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
    """The CPU, for an array that the GPU cannot hold."""
    dtype = getattr(x, "dtype", None) if type(x) not in (float, complex) else np.dtype(type(x))
    if not (_enabled or _tracing.get()) or not isinstance(dtype, np.dtype) or dtype in _EVERYWHERE:
        return None
    if wanted is None and isinstance(x, jax.Array):
        return None
    devices = (wanted,) if isinstance(wanted, jax.Device) else devices_of(wanted)
    if len(devices) > 1 or (wanted is not None and not devices):
        return None
    device = devices[0] if devices else default_device()
    leaves = _must_leave(jax.dtypes.canonicalize_dtype(dtype), device, stored=bool(devices))
    return jax.local_devices(backend="cpu")[0] if leaves else None


changes.listen(forget_programs)
