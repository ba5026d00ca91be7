"""Every change that metalsafe makes to JAX, in one table. Each replaces one function by a wrapper of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from metalsafe.compat import (
    backends,
    bridging,
    compilation_cache,
    fast_path,
    names,
    one_device,
    pmaps,
    repeated_calls,
    wrappers,
)
from metalsafe.compat.provenance import Origin


@dataclasses.dataclass(frozen=True)
class Patch:
    target: str  # "module:attribute" below `package`
    wrap: Callable[..., Any]  # from JAX's function and the hooks that `apply` got, to its replacement
    purpose: str
    optional: bool = False  # whether some releases of JAX have no such function, and need no patch
    package: str = "jax._src"
    takes: str | None = None  # how the wrapper calls it, as for `names.find`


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
        takes="_ lowering_platforms _private_parameters",
    ),
    "any_lowering": Patch(
        "interpreters.pxla:lower_sharding_computation",
        wrappers.any_lowering,
        "Shows it a program that came by an unknown road, while there is still a jaxpr to repair.",
        takes="closed_jaxpr fun_name in_shardings donated_invars ...",
    ),
    "fast_path": Patch(
        "pjit:_get_fastpath_data",
        fast_path.offering,
        "Hands a program to JAX's C++ dispatch only while nothing in it needs Python, such as a check.",
        takes="_ _ _ ...",
    ),
    "repeated_call": Patch(
        "pjit:_run_python_pjit",
        repeated_calls.after_tracing,
        "Shortens the way of a call that is made again and again from Python, such as a plan's.",
        optional=True,
    ),
    "older_repeated_call": Patch(
        "pjit:_python_pjit_helper",
        repeated_calls.before_tracing,
        "The same, on earlier JAX.",
        optional=True,
    ),
    "pmap": Patch(
        "interpreters.pxla:lower_parallel_callable",
        pmaps.own_lowering,
        "Shows it pmap on earlier JAX, where that is no jit, and finds devices for one that needs several.",
        optional=True,
        takes="closed_jaxpr avals in_axes axis_name pci backend devices name replicas lowering_platforms ...",
    ),
    "pmap_devices": Patch(
        "pmap:_cached_shard_map",
        pmaps.as_shard_map,
        "Finds those devices on later JAX.",
        optional=True,
    ),
    "pmap_mesh": Patch(
        "pmap:_get_devices",
        pmaps.on_enough_devices,
        "Finds them on JAX 0.8, which builds pmap in a third way.",
        optional=True,
        takes="_ _",
    ),
    "plugins_found": Patch(
        "xla_bridge:register_pjrt_plugin_factories_from_env",
        backends.after_discovery,
        "Chooses one of the Apple plugins, and has the bridge tried, before any backend starts.",
        takes="",
    ),
    "backend_start": Patch(
        "xla_bridge:_init_backend",
        backends.starting,
        "Starts the CPU beside an Apple GPU, keeps the plugin's greeting off standard output, and sets up the last "
        "check outside any wrapper that the plugin adds. Keeps jax-metal's client, which would crash on a restart.",
        takes="_",
    ),
    "last_check": Patch(
        "compiler:compile_or_get_cached",
        wrappers.checked,
        "Refuses a module for an Apple GPU that metalsafe did not write.",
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
        "Refuses a stored executable, since nothing tells whether it was repaired.",
    ),
    "compiling_ahead": Patch(
        "stages:Lowered compile",
        wrappers.compiling_ahead,
        "Notes which results of `.compile()` went through metalsafe.",
        takes="_ ...",
    ),
    "compiled_call": Patch(
        "stages:Compiled __call__",
        wrappers.compiled_call,
        "Refuses to run any other on an Apple GPU.",
        takes="_ ...",
    ),
    "refined_shapes": Patch(
        "interpreters.mlir:refine_polymorphic_shapes",
        wrappers.same_origin,
        "Lets the last check know the copy that JAX makes of a module with symbolic shapes.",
        takes="_",
    ),
    "persistent_cache": Patch(
        "compilation_cache:is_cache_used",
        compilation_cache.for_each_backend,
        "Keeps the persistent cache on for the CPU, and off for a plugin that cannot store its programs.",
        takes="_",
    ),
    "dlpack": Patch(
        "dlpack:_to_dlpack",
        wrappers.dlpack_export,
        "Exports an array on an Apple GPU, which has no DLPack, by a copy on the CPU.",
        takes="_ _ _ _ copy",
    ),
    "dlpack_device": Patch(
        "array:ArrayImpl __dlpack_device__",
        wrappers.dlpack_device,
        "Tells DLPack's consumer that this copy is on the CPU.",
        takes="_",
    ),
    "device_put": Patch(
        "dispatch:_device_put_impl",
        wrappers.device_put,
        "Keeps an array of a type that the GPU lacks on the CPU.",
        takes="_ device ...",
    ),
    "array_device": Patch(
        "array:ArrayImpl device",
        one_device.device,
        "Gives the default device for an array that metalsafe chose to keep on the CPU, so that using it pins nothing.",
    ),
    "array_deleted": Patch(
        "array:ArrayImpl delete",
        one_device.telling,
        "Frees an array's copy on the other device with it.",
        takes="_",
    ),
    "array_replaced": Patch(
        "array:ArrayImpl _replace_with",
        one_device.telling,
        "Frees it too when a reference gets a new value.",
        optional=True,
    ),
    "array_from_shards": Patch(
        ":make_array_from_single_device_arrays",
        one_device.from_shards,
        "Takes the one shard of an array from either device.",
        package="jax",
    ),
    "array_from_callback": Patch(
        ":make_array_from_callback",
        one_device.from_callback,
        "Does not commit an array to the CPU for having the sharding of one that metalsafe kept there.",
        package="jax",
    ),
    "filled_array": Patch(
        "array:make_array_from_callback",
        one_device.from_callback,
        "The same, where JAX calls it for `jnp.zeros` and its like.",
        takes="_ _ ...",
    ),
    "live_arrays": Patch(
        ":live_arrays",
        one_device.live_arrays,
        "Lists the arrays that metalsafe keeps on the CPU with those of the default device.",
        package="jax",
    ),
    "no_tracing": Patch(
        "pjit:config",
        one_device.allowing_python_calls,
        "Keeps `jax.no_tracing` from refusing a call that only passes through Python, such as a plan's or a check.",
    ),
    "no_real_tracing": Patch(
        "pjit:_infer_params_impl",
        one_device.refusing_to_trace,
        "Has it still refuse to trace, on earlier JAX, which asks nowhere else.",
        optional=True,
    ),
    "late_copy": Patch(
        "dispatch:_device_put_impl",
        wrappers.copying_first,
        "Copies a NumPy array on its way to jax-metal, where there is no bridge to make the plugin do so.",
        takes="_ device ...",
    ),
    "memory_analysis": Patch(
        "stages:Compiled memory_analysis",
        wrappers.memory_analysis,
        "Answers None where asking would crash jax-metal.",
        takes="_",
    ),
    # These apply only where jax-metal needs the bridge, whose trial shows whether a JAX can do without one.
    "bridge_table": Patch(
        "xla_bridge:register_plugin",
        bridging.registration,
        "Registers the bridge's table of functions in place of jax-metal's own.",
        takes="_ library_path c_api",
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
    """Acts once for each patch, so that a start which Ctrl-C has cut short can be repeated."""
    original = names.find(patch.target, optional=True, package=patch.package)
    if patch in _applied or (original is None and patch.optional):
        return
    module, _, path = patch.target.partition(":")
    *owners, attribute = path.split()
    replacement = patch.wrap(original, *hooks)
    if replacement is not original:
        owner = names.find(f"{module}:{' '.join(owners)}", optional=True, package=patch.package)
        # A method that is written in C++ has None for some of these.
        labels = [x for x in functools.WRAPPER_ASSIGNMENTS if getattr(original, x, None) is not None]
        setattr(owner, attribute, functools.wraps(original, labels)(replacement))
    _applied.add(patch)


_applied: set[Patch] = set()
for _patch in PATCHES.values():  # so that one that has changed is known before any is applied
    if _patch.takes is not None or (not _patch.optional and (_patch.target,) not in names.REQUIRED):
        names.find(_patch.target, takes=_patch.takes, optional=_patch.optional or _patch.package == "jax")
