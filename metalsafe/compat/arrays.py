"""Arrays, and the devices that they are on."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from metalsafe.compat import names
from metalsafe.compat.jaxprs import array_type
from metalsafe.compat.names import ArrayImpl

_Layout = names.find("layout:DeviceLocalLayout", "layout:Layout", takes="_ _")
_physical = names.find("core:physical_aval", takes="_")


@functools.cache
def sharding_of(device: Any) -> Any:
    return names.SingleDeviceSharding(device)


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
    if sharding is None:
        return None, False
    return sharding, argument.committed if type(argument) is names.MetaTy else getattr(argument, "_committed", True)


def devices_of(holder: Any) -> tuple[Any, ...]:
    """The devices of a sharding, a mesh or a resource environment. Abstract and unspecified ones have none."""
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
