"""Works out on which device the user wants a call or an array."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe import settings
from metalsafe.backend import hardware
from metalsafe.compat.arrays import (
    SMALL_BYTES,
    context_mesh,
    devices_of,
    is_device_option,
    is_of_one_device,
    is_on_one_cpu,
    placement_of,
)
from metalsafe.compat.meshes import mesh_in
from metalsafe.compat.names import UNSPECIFIED, default_device, intermediate_shardings
from metalsafe.compat.pmaps import is_from_pmap
from metalsafe.system.plugins import APPLE_PLATFORMS

_EVERYWHERE = frozenset(map(np.dtype, (np.float32, np.int32, np.uint32, np.bool_, jax.dtypes.float0)))


def wish(arguments: Sequence[Any], jaxpr: Any, options: dict[str, Any]) -> tuple[Any, str, bool] | None:
    """The device and platform that the user wants, and whether that commits the results. None for several."""
    # Every call of a plan comes through here, so an array with nothing special about it must cost little.
    explicit, mesh = (*options["in_shardings"], *options["out_shardings"]), devices_of(context_mesh(options))
    named, cpus, gpu = set(mesh), set[Any](), apple_default()
    if explicit.count(UNSPECIFIED) < len(explicit):
        for sharding, aval in zip(explicit, (*jaxpr.in_avals, *jaxpr.out_avals)):
            # Under the GPU's mesh, a library may ask for the sharding of an array that had to stay on the CPU.
            if not ((mesh or mesh_in(aval)) and _is_displaced(aval, sharding, gpu)):
                (cpus if is_on_one_cpu(sharding) else named).update(devices_of(sharding))
    overrides = bool(named or cpus) and any(map(is_device_option, explicit))
    for argument, aval in () if overrides else zip(arguments, jaxpr.in_avals):
        sharding, committed = placement_of(argument)
        if not (committed or mesh_in(aval)):
            continue
        if _is_displaced(aval, sharding, gpu):
            # It says nothing of where the user wants the work, unless its type is of the GPU's mesh.
            named.update([gpu] if gpu and mesh_in(aval) else [])
        elif committed and not is_from_pmap(sharding):
            (cpus if is_on_one_cpu(sharding) else named).update(devices_of(sharding))
    if not named and not overrides and (cpus or not gpu):  # a line inside the program may still ask for the GPU
        named = {device for device in devices_named_in(jaxpr) if device.platform in APPLE_PLATFORMS}
    # Beside the GPU, the CPU is only where an array happened to be. With the CPU alone, the two would be one device.
    if len(cpus) > 1 or not any(device.platform in APPLE_PLATFORMS for device in named):
        named |= cpus
    platforms = options["lowering_platforms"]
    if len(named) > 1 or len(platforms or ()) > 1:
        return None
    device = next(iter(named)) if named else gpu or default_device()
    if platforms and platforms[0] != device.platform:
        return None, platforms[0], False
    if getattr(options["lowering_parameters"], "for_export", False) and device.platform not in APPLE_PLATFORMS:
        return None
    return device, device.platform, bool(named)


def _is_displaced(aval: Any, sharding: Any, gpu: Any) -> bool:
    """Whether an array of this type is where it is only because the GPU's programs cannot hold it."""
    dtype = getattr(aval, "dtype", None)
    return is_of_one_device(sharding) and must_leave(dtype, gpu or next(iter(sharding.device_set)))


def devices_named_in(jaxpr: Any) -> Iterator[Any]:
    for sharding, _ in intermediate_shardings(jaxpr.jaxpr):
        yield from devices_of(sharding)


def apple_default() -> Any:
    device = default_device()
    return device if device.platform in APPLE_PLATFORMS else None


def must_leave(dtype: Any, device: Any, *, stored: bool = False) -> bool:
    """Whether this is an Apple GPU whose programs cannot hold the type; with `stored`, nor its buffers."""
    if device.platform not in APPLE_PLATFORMS or not isinstance(dtype, np.dtype) or dtype in _EVERYWHERE:
        return False
    from metalsafe.rewrites.support import support_for

    support = support_for(device.platform)
    return dtype.name not in support.dtypes and not (stored and dtype.name in support.stored_dtypes)


def starts_on_cpu(x: Any) -> bool:
    """Where speed decides, a small step would otherwise fetch its data from the GPU on every call."""
    is_small = isinstance(x, np.ndarray | np.generic | int | float | complex) and getattr(x, "nbytes", 0) <= SMALL_BYTES
    return is_small and gpu_placed_by_speed() is not None


def gpu_placed_by_speed() -> Any:
    """The default device, if it is an Apple GPU whose programs and arrays go to whichever device is faster."""
    gpu = apple_default()
    return gpu if gpu is not None and hardware.measures_speed(settings.current(), gpu) else None


def device_for(x: Any, wanted: Any) -> Any:
    """The CPU, for an array that the GPU cannot hold."""
    dtype = getattr(x, "dtype", None) if type(x) not in (float, complex) else np.dtype(type(x))
    if not isinstance(dtype, np.dtype) or dtype in _EVERYWHERE:
        return None
    if wanted is None and isinstance(x, jax.Array):
        return None
    devices = (wanted,) if isinstance(wanted, jax.Device) else devices_of(wanted)
    if len(devices) > 1 or (wanted is not None and not devices):
        return None
    device = devices[0] if devices else default_device()
    leaves = must_leave(jax.dtypes.canonicalize_dtype(dtype), device, stored=bool(devices))
    return jax.local_devices(backend="cpu")[0] if leaves else None
