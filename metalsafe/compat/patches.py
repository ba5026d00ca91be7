"""Every change that metalsafe makes to JAX, in one table. Each replaces one function by a wrapper of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from metalsafe.compat import bridging, names, pmaps, wrappers
from metalsafe.compat.provenance import Origin


@dataclasses.dataclass(frozen=True)
class Patch:
    target: str  # "module:attribute" below `package`
    wrap: Callable[..., Any]  # from JAX's function and the hooks that `apply` got, to its replacement
    purpose: str
    optional: bool = False  # whether some releases of JAX have no such function, and need no patch
    package: str = "jax._src"


PATCHES = {
    "lowering": Patch(
        "pjit:_resolve_and_lower",
        wrappers.lowering,
        "Shows metalsafe every jit, eager operation and ahead-of-time call.",
    ),
    "ahead_of_time": Patch(
        "stages:Traced lower",
        wrappers.ahead_of_time,
        "Shows it `.lower()` on a JAX where that no longer takes the same road as a call.",
    ),
    "any_lowering": Patch(
        "interpreters.pxla:lower_sharding_computation",
        wrappers.any_lowering,
        "Shows it a program that came by an unknown road, while there is still a jaxpr to repair.",
    ),
    "pmap": Patch(
        "interpreters.pxla:lower_parallel_callable",
        pmaps.own_lowering,
        "Shows it pmap on earlier JAX, where that is no jit, and finds devices for one that needs several.",
        optional=True,
    ),
    "pmap_devices": Patch(
        "pmap:_cached_shard_map",
        pmaps.as_shard_map,
        "Finds those devices on later JAX.",
        optional=True,
    ),
    "backend_start": Patch(
        "xla_bridge:_init_backend",
        wrappers.apple_backend_start,
        "Sets up the last check once an Apple GPU has started, and so outside any wrapper that its plugin adds.",
    ),
    "last_check": Patch(
        "compiler:compile_or_get_cached",
        wrappers.checked,
        "Refuses, or warns of, a module for an Apple GPU that metalsafe did not write.",
    ),
    "client_compile": Patch(
        "lib:xla_client Client compile",
        wrappers.checked,
        "Does the same for a module that is handed to the client itself.",
    ),
    "client_compile_and_load": Patch(
        "lib:xla_client Client compile_and_load",
        wrappers.checked,
        "Does the same under that method's later name.",
        optional=True,
    ),
    "client_deserialize": Patch(
        "lib:xla_client Client deserialize_executable",
        functools.partial(wrappers.checked, unknown=Origin.LEFT),
        "Warns of a stored executable, since nothing tells whether it was repaired.",
    ),
    "refined_shapes": Patch(
        "interpreters.mlir:refine_polymorphic_shapes",
        wrappers.same_origin,
        "Lets the last check know the copy that JAX makes of a module with symbolic shapes.",
    ),
    "dlpack": Patch(
        "dlpack:_to_dlpack",
        wrappers.dlpack_export,
        "Exports an array on an Apple GPU, which has no DLPack, by a copy on the CPU.",
    ),
    "dlpack_device": Patch(
        "array:ArrayImpl __dlpack_device__",
        wrappers.dlpack_device,
        "Tells DLPack's consumer that this copy is on the CPU.",
    ),
    "device_put": Patch(
        "dispatch:_device_put_impl",
        wrappers.device_put,
        "Keeps an array of a type that the GPU lacks on the CPU.",
    ),
    "restart": Patch(
        "xla_bridge:_init_backend",
        wrappers.kept_clients,
        "Keeps a client through `clear_backends`, after which jax-metal would crash.",
    ),
    "memory_analysis": Patch(
        "stages:Compiled memory_analysis",
        wrappers.memory_analysis,
        "Answers None where asking would crash jax-metal.",
    ),
    # These apply only where jax-metal needs the bridge, whose trial shows whether a JAX can do without one.
    "bridge_trial": Patch(
        "xla_bridge:discover_pjrt_plugins",
        bridging.discovery,
        "Has the bridge tried in a child process before any plugin is loaded.",
        optional=True,
    ),
    "bridge_table": Patch(
        "xla_bridge:register_plugin",
        bridging.registration,
        "Registers the bridge's table of functions in place of jax-metal's own.",
        optional=True,
    ),
    "bridge_shardy": Patch(
        "compiler:backend_compile_and_load",
        bridging.compilation,
        "Takes the marks of sharding, which jax-metal cannot read, out of a program.",
        optional=True,
    ),
    "bridge_older_shardy": Patch(
        "compiler:backend_compile",
        bridging.compilation,
        "The same, under the function's earlier name.",
        optional=True,
    ),
    "bridge_copy": Patch(
        "dispatch:_device_put_sharding_impl",
        bridging.copying,
        "Makes the copy within the GPU that `device_put(may_alias=False)` asks for, and jax-metal refuses.",
        optional=True,
    ),
    "bridge_layouts": Patch(
        "interpreters.pxla:UnloadedMeshExecutable load",
        bridging.layouts,
        "Gives `input_formats` and `output_formats` the layouts that jax-metal does not tell.",
        optional=True,
    ),
}


def apply(name: str, *hooks: Any) -> None:
    replace(PATCHES[name], hooks)


def replace(patch: Patch, hooks: tuple[Any, ...]) -> None:
    original = names.find(patch.target, optional=True, package=patch.package)
    if original is None and patch.optional:
        return
    module, _, path = patch.target.partition(":")
    *owners, attribute = path.split()
    replacement = patch.wrap(original, *hooks)
    if replacement is not original:
        owner = names.find(f"{module}:{' '.join(owners)}", optional=True, package=patch.package)
        setattr(owner, attribute, functools.wraps(original)(replacement))


for _patch in PATCHES.values():
    if not _patch.optional:
        names.find(_patch.target)  # so that one that has moved is known before any is applied
