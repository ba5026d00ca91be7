"""Arrays, and the devices that they are on."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from metalsafe.compat import names
from metalsafe.compat.jaxprs import array_type
from metalsafe.compat.names import ArrayImpl

SMALL_BYTES = 1 << 20  # where speed decides, a new array up to this size starts on the CPU, and a larger one on the GPU
_Layout = names.find("layout:DeviceLocalLayout", "layout:Layout", takes="_ _")
_physical = names.find("core:physical_aval", takes="_")
_unnamed: set[int] = set()  # by id, since they equal other shardings


@functools.cache
def sharding_of(device: Any) -> Any:
    return names.SingleDeviceSharding(device)


@functools.cache
def unnamed_sharding(cpu: Any) -> Any:
    """That of an array which metalsafe chose to keep on the CPU. Whoever uses it again names no device by that.

    To JAX it equals the CPU's own sharding. Its hash differs, so that JAX's caches never give one for the other.
    """
    sharding = names.SingleDeviceSharding(cpu)
    sharding._hash = ~hash(sharding)
    _unnamed.add(id(sharding))
    return sharding


def is_unnamed(sharding: Any) -> bool:
    return id(sharding) in _unnamed


def is_on_one_cpu(sharding: Any) -> bool:
    return is_of_one_device(sharding) and sharding._device.platform == "cpu"


def is_of_one_device(sharding: Any) -> bool:
    """Whether it names a device and no mesh. JAX has deprecated the public name of this type."""
    return type(sharding) is names.SingleDeviceSharding


def put(host: Any, device: Any) -> Any:
    """A NumPy array as an uncommitted array on the device, without the cost of jax.device_put."""
    # Unless made to copy now, jax-metal reads the array after this has returned, when its owner may have changed it.
    aval, copies_now = array_type(host.shape, host.dtype), device.platform != "cpu"
    return names.batched_device_put(aval, sharding_of(device), [host], [device], False, copies_now)


def whole_on(array: Any) -> Any:
    """The devices that each hold a live JAX array in its own shape. The buffer of a pmap's result may lack an axis."""
    is_whole = type(array) is ArrayImpl and type(array.sharding) in (
        names.SingleDeviceSharding,
        jax.sharding.NamedSharding,
    )
    return array.sharding.device_set if is_whole and not array.is_deleted() else ()


def relabel(array: Any, aval: Any, sharding: Any, committed: bool) -> Any:
    """The same buffer with another weak type, sharding or commitment. A copy within the GPU would fail."""
    return ArrayImpl(aval, sharding, [array], committed=committed, _skip_checks=True)


def in_rows(avals: Sequence[Any]) -> list[Any]:
    """The layouts of arrays that are kept in rows, with no tiles."""
    return [_Layout(tuple(range(getattr(_physical(aval), "ndim", 0))), ()) for aval in avals]


def placement_of(argument: Any) -> tuple[Any, bool]:
    """The sharding of an argument of the lowering hook, or None, and whether it is committed there."""
    sharding = getattr(argument, "sharding", None)
    if sharding is None or id(sharding) in _unnamed:
        return sharding, False
    return sharding, argument.committed if type(argument) is names.MetaTy else getattr(argument, "_committed", True)


def arguments_of(traced: Any) -> Sequence[Any]:
    """Those that the lowering hook would get for the result of `.trace()`."""
    return getattr(traced, "_meta_tys_flat", None) or getattr(traced, "_args_flat", None) or ()


def devices_of(holder: Any) -> tuple[Any, ...]:
    """The devices that a sharding, a mesh or a resource environment names. Abstract and unspecified ones name none."""
    if id(holder) in _unnamed:
        return ()
    holder = getattr(holder, "physical_mesh", holder)
    if isinstance(holder, jax.sharding.Mesh):
        return () if holder.empty else tuple(holder.devices.flat)
    if isinstance(holder, jax.sharding.NamedSharding):
        return devices_of(holder.mesh)
    return tuple(holder._device_assignment) if isinstance(holder, jax.sharding.Sharding) else ()


def is_device_option(sharding: Any) -> bool:
    """Whether it stands for jit's `device` or `backend`, which move committed arguments too."""
    return getattr(sharding, "_device_backend", False)


def needs_custom_call(out_sharding: Any) -> bool:
    """Later JAX marks a result that has a sharding with a custom call, which jax-metal refuses."""
    return bool(devices_of(out_sharding)) and getattr(jax.config, "jax_use_shardy_partitioner", True)


def context_mesh(options: dict[str, Any]) -> Any:
    return options.get("ctx_mesh") or options.get("resource_env")
