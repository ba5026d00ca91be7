"""Steps between JAX and its compiler. It is reached only on a cache miss."""

import contextlib
import contextvars
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax

import _metalsafe_boot
from metalsafe import changes, settings
from metalsafe.compat import adapters, backends, marks, names, patches, pmaps, references, repeated_calls
from metalsafe.compat.arrays import is_of_one_device, placement_of
from metalsafe.compat.names import MISSING
from metalsafe.compat.provenance import Origin
from metalsafe.dispatch import devices, startup
from metalsafe.system import installation
from metalsafe.system.plugins import APPLE_PLATFORMS, JAX_METAL, PLUGINS

_lock = threading.RLock()
_installed = False
_enabled = False
_tracing = contextvars.ContextVar("tracing", default=False)
# For each jaxpr, its routes by device and options. They go when JAX's own caches drop the jaxpr.
_routes: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def install() -> None:
    """Every interface starts here, and so turns metalsafe on for all of JAX, unless the user has turned it off."""
    global _installed
    arrange_report()
    with _lock:  # a second thread must not go on while the first is halfway
        if not _installed:
            _patch()
            _switch(not _metalsafe_boot.switch_is_off())
            _installed = True


def arrange_report() -> None:
    """The report is written even for a run that compiles nothing."""
    if settings.current().report:
        from metalsafe.reports import saving

        saving.claim()


def _patch() -> None:
    if missing := names.missing():
        startup.use_cpu(f"this JAX has moved {', '.join(missing)}. Upgrade metalsafe, or use an earlier JAX")
        return
    plugins = PLUGINS.values()
    patches.apply("lowering", _lower)
    patches.apply("ahead_of_time", _lower)
    patches.apply("any_lowering", _lower)
    patches.apply("fast_path")
    patches.apply("pmap", _lower, _way_for)
    patches.apply("pmap_devices", _way_for)
    patches.apply("pmap_mesh", _way_for)
    adapters.apply_all(lambda: _enabled)
    patches.apply("backend_start", _on_gpu_start, {plugin.platform for plugin in plugins if plugin.crashes_on_restart})
    patches.apply("persistent_cache")
    patches.apply("dlpack")
    patches.apply("dlpack_device")
    if not installation.is_past_jax_metal():
        patches.apply("late_copy", JAX_METAL.platform)
    patches.apply("device_put", _device_for)
    patches.apply("memory_analysis", {plugin.platform for plugin in plugins if plugin.crashes_on_memory_analysis})
    if not APPLE_PLATFORMS.isdisjoint(backends.started()):
        _on_gpu_start()
    startup.prepare()


def _on_gpu_start() -> None:
    _forget_lowerings()  # after a restart they name the old CPU
    patches.apply("array_device", lambda: _enabled and devices.gpu_placed_by_speed())
    for name in ("array_from_shards", "array_from_callback", "filled_array", "live_arrays", "no_tracing"):
        patches.apply(name)
    for name in ("no_real_tracing", "repeated_call", "older_repeated_call"):
        patches.apply(name)
    for name in ("last_check", "client_compile", "client_compile_and_load", "client_deserialize", "compiled_call"):
        patches.apply(name, _check)
    patches.apply("compiling_ahead")
    patches.apply("refined_shapes")


@contextlib.contextmanager
def covering_eager_operations() -> Iterator[None]:
    """After `disable`, what a marked function computes while it is traced is still ours."""
    gpu = None if _enabled or MISSING else devices.apple_default()
    token = _tracing.set(True)
    try:
        # Naming the device that was the default anyway keeps these apart from the bare plugin's in JAX's caches.
        with jax.default_device(gpu) if gpu else contextlib.nullcontext():
            yield
    finally:
        _tracing.reset(token)


def enable() -> None:
    """Sends all of JAX through metalsafe, here and in child processes, as METALSAFE=1 does."""
    install()
    _switch(True)


def disable() -> None:
    """Leaves JAX to the bare plugin until `enable`. `metalsafe.jit` and `metalsafe.scan` still work."""
    _switch(False)


def _switch(on: bool) -> None:
    global _enabled
    os.environ["METALSAFE"] = str(int(on))  # for child processes, and for `install`
    if on != _enabled:
        _enabled = on
        forget_programs()


def forget_programs() -> None:
    """Drops every compiled program, so that a change of rules or settings applies to functions already called."""
    if _routes or backends.may_have_started():
        jax.clear_caches()
    _forget_lowerings()


def _forget_lowerings() -> None:
    _routes.clear()
    repeated_calls.forget()
    if "metalsafe.backend.target" in sys.modules:
        sys.modules["metalsafe.backend.target"].forget_targets()


def _lower(arguments: Sequence[Any], jaxpr: Any, options: dict[str, Any]) -> Any:
    marked = marks.is_marked(options["name"]) or marks.holds_mark(jaxpr)
    if not (marked or _enabled or _tracing.get()):
        return None
    if references.are_in(jaxpr) and not APPLE_PLATFORMS.isdisjoint(backends.started()):
        name = options["name"] + marks.SAFE * marked  # the pure program has lost its inner calls, and their marks
        return references.lower_as_pure(_lower, arguments, jaxpr, options | {"name": name})
    if (wish := devices.wish(arguments, jaxpr, options)) is None:
        return None
    device, platform, committed = wish
    if not marked and platform not in APPLE_PLATFORMS:
        return None
    # Which arguments are committed makes no other program, so a state restored in part is not compiled twice.
    meshes = [x if named and not is_of_one_device(x) else None for x, named in map(placement_of, arguments)]
    key = (wish, *options.values(), *meshes, jax.config.jax_enable_x64)
    known = _routes.get(jaxpr) or _routes.setdefault(jaxpr, {})
    if (route := known.get(key)) is None:
        from metalsafe.dispatch import parallel, routing  # the engine loads only where it has work
        from metalsafe.reports import saving

        if device and platform in APPLE_PLATFORMS and (count := pmaps.spare_replicas_in(jaxpr)):
            route = parallel.route_to_cpu_devices(jaxpr, options["name"], count, device)
        else:
            route = routing.route_for(routing.Call(arguments, jaxpr, options, device, platform, committed, _enabled))
        route = known.setdefault(key, route)
        saving.after_compiling()
    return route(arguments)


def _way_for(spread: pmaps.Spread) -> pmaps.Way | None:
    if not (_enabled or _tracing.get() or marks.holds_mark(spread.jaxpr)):
        return None
    from metalsafe.dispatch import parallel
    from metalsafe.reports import saving

    way = parallel.way_for(spread)
    saving.after_compiling()
    return way


def _check(platform: str, module: Any, origin: Origin) -> None:
    from metalsafe.dispatch import last_check

    last_check.check(platform, module, origin, everywhere=_enabled)


def _device_for(x: Any, wanted: Any) -> Any:
    if _enabled and wanted is None and devices.starts_on_cpu(x):
        return pmaps.cpu_devices()[0]
    return devices.device_for(x, wanted) if _enabled or _tracing.get() else None


changes.listen(forget_programs)
