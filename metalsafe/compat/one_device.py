"""The wrappers by which JAX's arrays and tools answer as on a machine with one device."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metalsafe.compat import names
from metalsafe.compat.arrays import is_unnamed, put, relabel, sharding_of, unnamed_sharding, whole_on
from metalsafe.compat.jaxprs import array_type
from metalsafe.system.plugins import APPLE_PLATFORMS

Function = Callable[..., Any]
_Deferred = names.find("dispatch:_DeferredShardArg")


def as_unnamed(result: Any, cpu: Any) -> Any:
    """What JAX's own `device_put` gives, marked as being on the CPU by metalsafe's choice."""
    is_new = type(result) is _Deferred and result.s == sharding_of(cpu) and not result.committed
    return dataclasses.replace(result, s=unnamed_sharding(cpu)) if is_new else result


def placed_anew(array: Any, device_for: Callable[[Any, Any], Any]) -> Any:
    """An uncommitted copy, where `device_put` would put the same values from NumPy."""
    with jax.transfer_guard("allow"):
        host = np.asarray(relabel(array, array.aval, array.sharding, False))
        cpu = device_for(host, None)
        copy = put(host, cpu or names.default_device())
    aval = array_type(array.shape, array.dtype).update(weak_type=array.weak_type)
    return relabel(copy, aval, unnamed_sharding(cpu) if cpu else copy.sharding, False)


class _Property(property):
    """Unlike its base, it takes the attributes that `functools.wraps` sets."""


def device(original: Any, default: Callable[[], Any]) -> Any:
    return _Property(lambda array: (is_unnamed(array.sharding) and default()) or original.__get__(array))


def telling(original: Function, hook: Callable[[Any], None]) -> Function:
    def method(array: Any, *arguments: Any) -> Any:
        hook(array)
        return original(array, *arguments)

    return method


def from_shards(original: Function) -> Function:
    def make(shape: Any, sharding: Any, arrays: Any, **options: Any) -> Any:
        shard = arrays[0] if isinstance(arrays, list | tuple) and len(arrays) == 1 else None
        if isinstance(shard, jax.Array) and not isinstance(shard, jax.core.Tracer) and shard.shape == tuple(shape):
            wanted = set(getattr(sharding, "device_set", ()))
            crosses = any(device.platform in APPLE_PLATFORMS for device in wanted ^ shard.devices())
            if len(wanted) == 1 and (crosses or is_unnamed(sharding)):
                return jax.device_put(shard, sharding)
        return original(shape, sharding, arrays, **options)

    return make


def from_callback(original: Function) -> Function:
    def make(shape: Any, sharding: Any, *arguments: Any, **named: Any) -> Any:
        array = original(shape, sharding, *arguments, **named)
        if not is_unnamed(sharding) or not whole_on(array):
            return array
        with names.untraced():
            return jax.device_put(relabel(array, array.aval, sharding_of(*whole_on(array)), True), sharding)

    return make


def live_arrays(original: Function) -> Function:
    def live(platform: Any = None) -> list[Any]:
        beside_gpu = platform is None and jax.default_backend() in APPLE_PLATFORMS
        return [*original(platform), *(x for x in (original("cpu") if beside_gpu else ()) if is_unnamed(x.sharding))]

    return live


class _Settings:
    """A copy of JAX's module of settings, once `functools.wraps` has filled it. The property hides one of them."""

    @property
    def no_tracing(self) -> Any:
        return _OFF


_OFF = types.SimpleNamespace(value=False)


def allowing_python_calls(_: Any) -> Any:
    """JAX refuses any call that its C++ dispatch does not make, though it refuses to trace as well."""
    return _Settings()


def refusing_to_trace(original: Function) -> Function:
    def infer(function: Any, info: Any, *arguments: Any, **named: Any) -> Any:
        if jax.config.jax_no_tracing:
            raise RuntimeError(f"re-tracing function {info.fun_sourceinfo} for `jit`, but 'no_tracing' is set")
        return original(function, info, *arguments, **named)

    return infer
