"""Makes the stand-in refuse what a maintained plugin refuses. wrong_values.py has what it miscomputes."""

import functools
import re
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import pxla
from jax._src.lib import xla_client

from . import backend, stablehlo
from .errors import MacWouldCrash
from .plugins import STAND_INS, Fails

_put = xla_client.batched_device_put


def check(plugin: str, module: Any) -> BaseException | None:
    """Raises if the plugin refuses to compile the program. Otherwise gives what running it raises, if anything."""
    found = [(gap, op) for op in stablehlo.operations(module) for gap in STAND_INS[plugin].gaps if gap.found_in(op)]
    if not found:
        return None
    gap, op = min(found, key=lambda pair: pair[0].fails)
    if gap.fails is Fails.BY_CRASHING:
        return MacWouldCrash(f"{stablehlo.symbol(module)}: {plugin} crashes on {gap.what}")
    if gap.fails is Fails.AT_FIRST_RUN:
        return jax.errors.JaxRuntimeError(f"INTERNAL: {plugin} does not support {gap.what} (in {op.name})")
    raise jax.errors.JaxRuntimeError(f"UNIMPLEMENTED: {plugin} does not support {gap.what} (in {op.name})")


def watch_transfers(plugin: str) -> None:
    """Checks each buffer that reaches the stand-in, by any of JAX's routes."""
    if not (STAND_INS[plugin].refused_buffers or STAND_INS[plugin].narrowed_buffers):
        return
    routes = [
        (xla_client, "batched_device_put"),
        (xla_client, "batched_copy_array_to_devices_with_sharding"),
        (pxla, "shard_args"),
    ]
    for owner, name in routes:
        setattr(owner, name, functools.partial(_transfer, plugin, getattr(owner, name)))


def _transfer(plugin: str, route: Any, *args: Any, **kwargs: Any) -> Any:
    sent = route(*args, **kwargs)
    return [_arrived(plugin, x) for x in sent] if isinstance(sent, list | tuple) else _arrived(plugin, sent)


def _arrived(plugin: str, array: Any) -> Any:
    if not isinstance(array, jax.Array) or not backend.holds(array):
        return array
    if re.fullmatch(STAND_INS[plugin].refused_buffers, array.dtype.name):
        raise jax.errors.JaxRuntimeError(f"UNIMPLEMENTED: {plugin} does not support buffers of {array.dtype.name}")
    if re.fullmatch(STAND_INS[plugin].narrowed_buffers, array.dtype.name):
        narrow = np.complex64 if array.dtype.kind == "c" else np.float32
        with np.errstate(over="ignore"):
            shards = [np.asarray(shard.data).astype(narrow).astype(array.dtype) for shard in array.addressable_shards]
        devices = [shard.device for shard in array.addressable_shards]
        with backend.enable_x64(True):
            return _put(array.aval, array.sharding, shards, devices, array._committed)
    return array
