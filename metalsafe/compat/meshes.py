"""Meshes of one device. The engine works without any, and its results get theirs back as they leave."""

import contextlib
from collections.abc import Iterator

from metalsafe.compat import names

# Earlier JAX has only `with mesh:`, which jax.jit does not heed.
_NO_MESH = [
    (names.find(f"mesh:{setting}", f"config:{setting}", optional=True), empty)
    for setting, name in [("device_context", "concrete"), ("abstract_mesh_context_manager", "abstract")]
    if (empty := names.find(f"mesh:empty_{name}_mesh", optional=True)) is not None
]


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Leaves `jax.set_mesh`, under which JAX would compile for the mesh's device and no other."""
    before = [setting.swap_local(empty) for setting, empty in _NO_MESH]
    try:
        yield
    finally:
        for (setting, _), value in zip(_NO_MESH, before):
            setting.set_local(value)
