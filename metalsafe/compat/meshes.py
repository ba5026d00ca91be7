"""Meshes of one device. The engine works without any, and its results get theirs back as they leave."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metalsafe.compat import names

# Earlier JAX has only `with mesh:`, which jax.jit does not heed.
_NO_MESH = [
    (names.find(f"mesh:{setting}", f"config:{setting}", optional=True), empty)
    for setting, name in [("device_context", "concrete"), ("abstract_mesh_context_manager", "abstract")]
    if (empty := names.find(f"mesh:empty_{name}_mesh", optional=True)) is not None
]
_with_sharding = names.find("core:update_aval_with_sharding", optional=True)


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Leaves `jax.set_mesh`, under which JAX would compile for the mesh's device and no other."""
    before = [setting.swap_local(empty) for setting, empty in _NO_MESH]
    try:
        yield
    finally:
        for (setting, _), value in zip(_NO_MESH, before):
            setting.set_local(value)


def mesh_in(aval: Any) -> Any:
    """The abstract mesh that later JAX makes part of an array's type, or None."""
    mesh = getattr(getattr(aval, "sharding", None), "mesh", None)
    return None if mesh is None or mesh.empty else mesh


def has_explicit_axes(aval: Any) -> bool:
    """JAX lowers a result of such a type as if the user had given its sharding."""
    return (mesh := mesh_in(aval)) is not None and not mesh._are_all_axes_auto_or_manual


def inherited_sharding(aval: Any, device: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """The sharding that JAX gives a result on this device when none is asked for, or None if there is no mesh."""
    if (typed := mesh_in(aval)) is not None:
        mesh = Mesh(np.full(typed.axis_sizes, device), typed.axis_names, typed.axis_types)
        return NamedSharding(mesh, aval.sharding.spec if has_explicit_axes(aval) else PartitionSpec())
    shardings = (*options["in_shardings"], *(getattr(argument, "sharding", None) for argument in arguments))
    for mesh in (options.get("ctx_mesh"), *(getattr(sharding, "mesh", None) for sharding in shardings)):
        if isinstance(mesh, Mesh) and not mesh.empty and list(mesh.devices.flat) == [device]:
            return NamedSharding(mesh, PartitionSpec())
    return None


def typed_as_if_on(sharding: Any, array: Any) -> Any:
    """An array that had to stay on the CPU, with the type that it would have had with this sharding on the GPU.

    A mesh of the CPU would not do: JAX refuses to mix the types of two meshes whose platforms differ.
    """
    if _with_sharding is None or not isinstance(sharding, NamedSharding) or type(array) is not names.ArrayImpl:
        return array
    return names.ArrayImpl(_with_sharding(array.aval, sharding), array.sharding, [array], array.committed, True)
