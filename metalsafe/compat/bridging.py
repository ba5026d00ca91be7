"""The wrappers by which the bridge enters JAX, and which make up for what its old plugin lacks."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metalsafe.compat import names, provenance
from metalsafe.compat.arrays import devices_of, in_rows, put, relabel
from metalsafe.compat.names import ir

Function = Callable[..., Any]
_SHARDING = "sdy.sharding"


def registration(original: Function, platform: str, hold: Callable[[str, Function], None]) -> Function:
    """In place of registering the plugin, gives `hold` its file and a function that registers a table for it."""

    def register(name: str, *, library_path: str | None = None, **options: Any) -> Any:
        if name != platform or library_path is None:
            return original(name, library_path=library_path, **options)
        return hold(library_path, lambda table: original(name, **options | {"c_api": table}))

    return register


def compilation(original: Function, platform: str) -> Function:
    def compile(backend: Any, module: Any, *arguments: Any, **options: Any) -> Any:
        module = without_shardy(module) if backend.platform == platform else module
        return original(backend, module, *arguments, **options)

    return compile


def without_shardy(module: Any) -> Any:
    """The module, or a copy, without the `sdy` dialect, which the plugin cannot read and one device does not need."""
    meshes = [op for op in module.body.operations if op.operation.name == "sdy.mesh"]
    if not meshes:
        return module
    with module.context, module.operation.location:
        copy = ir.Module.create()
        for named in _named(module.operation.attributes):
            copy.operation.attributes[named.name] = named.attr
        for op in module.body.operations:
            if op not in meshes:
                op.operation.clone(ir.InsertionPoint(copy.body))
        for op in _nested(copy.operation):
            _unshard(op)
    provenance.note(copy, provenance.origin_of(module))
    return copy


def _nested(outermost: Any) -> list[Any]:
    found: list[Any] = []

    def note(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    outermost.walk(note)
    return found


def _unshard(op: Any) -> None:
    if op.name in ("sdy.sharding_constraint", "sdy.reshard"):
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
        return
    if _SHARDING in op.attributes:
        del op.attributes[_SHARDING]
    for name in ("arg_attrs", "res_attrs"):
        if name in op.attributes:
            kept = [{x.name: x.attr for x in _named(each) if x.name != _SHARDING} for each in op.attributes[name]]
            op.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in kept])


def _named(attributes: Any) -> list[Any]:
    return [attributes[index] for index in range(len(attributes))]  # iterating gives only names on later JAX


def copying(original: Function, platform: str) -> Function:
    """The plugin refuses to copy a buffer to the device that it is on, so such a copy goes by the host."""

    def device_put(x: Any, aval: Any, device: Any, copy: Any) -> Any:
        if copy.name in ("COPY", "ALWAYS_COPY") and isinstance(x, jax.Array):
            source, *others = x.devices()
            targets = (device,) if isinstance(device, jax.Device) else devices_of(device)
            if source.platform == platform and not others and targets in ((), (source,)):
                kinds = type(copy).__members__
                x, copy = _duplicate(x, source), kinds["ALIAS" if "ALIAS" in kinds else "REUSE_INPUT"]
        return original(x, aval, device, copy)

    return device_put


def _duplicate(x: Any, device: Any) -> Any:
    if isinstance(x, names.KeyArray):
        return names.KeyArray(x._impl, _duplicate(x._base_array, device))
    with jax.transfer_guard("allow"):  # the user has asked for no transfer
        return relabel(put(np.asarray(x), device), x.aval, x.sharding, x.committed)


def layouts(original: Function, platform: str) -> Function:
    """The plugin does not tell a program's layouts. It keeps every array in rows, with no tiles."""

    def load(unloaded: Any) -> Any:
        if unloaded.backend.platform == platform:
            unloaded.xla_in_layouts = in_rows(unloaded.input_avals)
            unloaded.xla_out_layouts = in_rows(unloaded.output_avals)
        return original(unloaded)

    return load
