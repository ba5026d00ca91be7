"""A second XLA CPU client that JAX takes for a plugin's backend."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
from jax._src import xla_bridge
from jax._src.lib import xla_client

from .errors import MacWouldCrash

enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64

_PRIORITY = 500  # jax-metal's, which makes it the default
_cost_analysis = xla_client.LoadedExecutable.cost_analysis
_clients: list[Any] = []
_refused: dict[int, tuple[Any, BaseException]] = {}  # by id, with the executable, so that no other gets that id


def is_registered(platform: str) -> bool:
    return platform in xla_bridge._backend_factories


def has_started() -> bool:
    return bool(xla_bridge._backends)


def is_ours(client: Any) -> bool:
    return client in _clients


def holds(array: jax.Array) -> bool:
    return any(is_ours(device.client) for device in array.devices())


def register(platform: str) -> None:
    def create_client() -> Any:
        _clients.append(xla_bridge.make_cpu_client())
        return _clients[-1]

    xla_bridge.register_backend_factory(platform, create_client, priority=_PRIORITY, fail_quietly=False)
    _rename(xla_client.Client, "platform", platform, is_ours)
    _rename(xla_client.Client, "_raw_platform", platform, is_ours)
    _rename(xla_client.Device, "platform", platform, _belongs)
    _amend(xla_client.Device, "__str__", _belongs, lambda _: f"{platform}:0")
    _amend(xla_client.Device, "__repr__", _belongs, lambda _: f"{platform}(id=0)")
    # A Mac has one GPU however many CPU devices were asked for, and older jaxlib cannot make a client with fewer.
    for name in ("devices", "local_devices", "_get_all_devices"):
        _amend(xla_client.Client, name, is_ours, lambda devices: devices[:1])
    for name in ("device_count", "local_device_count"):
        _amend(xla_client.Client, name, is_ours, lambda _: 1)


def withhold_analyses() -> None:
    """Makes cost analysis, memory analysis and DLPack fail, as they do on jax-metal."""
    error = jax.errors.JaxRuntimeError
    _withhold(xla_client.LoadedExecutable, "cost_analysis", _belongs, error)
    _withhold(xla_client.LoadedExecutable, "get_compiled_memory_stats", _belongs, MacWouldCrash)
    _withhold(xla_client._xla, "hlo_module_cost_analysis", is_ours, error)
    _withhold(xla_client._xla, "buffer_to_dlpack_managed_tensor", holds, error)


def refuse_to_run(executable: Any, error: BaseException) -> None:
    """Makes each call of the executable raise at once, before it has touched its arguments."""
    _refused[id(executable)] = executable, error
    _watch_runs()


@functools.cache
def _watch_runs() -> None:
    def refuse(executable: Any) -> None:
        if id(executable) in _refused:
            raise copy.copy(_refused[id(executable)][1])

    before_runs(refuse)  # JAX's C++ dispatch takes over only after a call from Python has succeeded


def before_runs(action: Callable[[Any], None]) -> None:
    """Has `action` see each executable, of any backend, that is about to be called from Python."""
    execute = xla_client.LoadedExecutable.execute_sharded

    def execute_sharded(executable: Any, *args: Any, **kwargs: Any) -> Any:
        action(executable)
        return execute(executable, *args, **kwargs)

    xla_client.LoadedExecutable.execute_sharded = execute_sharded


def flops(executable: Any) -> float:
    return max(0.0, float(_cost_analysis(executable).get("flops", 0)))


def _belongs(subject: Any) -> bool:
    return is_ours(subject.client)


def _rename(owner: type, attribute: str, platform: str, applies: Callable[[Any], bool]) -> None:
    if original := owner.__dict__.get(attribute):
        setattr(owner, attribute, property(lambda self: platform if applies(self) else original.__get__(self)))


def _amend(owner: type, method: str, applies: Callable[[Any], bool], change: Callable[[Any], Any]) -> None:
    """Changes what a method without arguments returns, for the stand-in's objects."""
    if original := owner.__dict__.get(method):
        setattr(owner, method, lambda self: change(original(self)) if applies(self) else original(self))


def _withhold(owner: Any, name: str, applies: Callable[[Any], bool], error: type[BaseException]) -> None:
    """Makes a function fail where its first argument is the stand-in's."""
    original = getattr(owner, name)

    def guarded(subject: Any, *args: Any, **kwargs: Any) -> Any:
        if applies(subject):
            raise error(f"UNIMPLEMENTED: jax-metal has no {name}")
        return original(subject, *args, **kwargs)

    setattr(owner, name, guarded)
