"""The wrappers that patches.py puts around JAX's functions. They know JAX's arguments; their hooks decide."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.compat import names, one_device, provenance
from metalsafe.compat.arrays import devices_of, is_unnamed, placement_of, put, whole_on
from metalsafe.compat.jaxprs import closed_jaxpr, opened, variable
from metalsafe.compat.lowering import default_options, placeholders
from metalsafe.compat.meshes import typed_as_if_on
from metalsafe.compat.names import parameter_names
from metalsafe.compat.provenance import Origin
from metalsafe.system.plugins import APPLE_PLATFORMS

_DLPACK_DEVICES = names.find("dlpack:DLDeviceType")

Function = Callable[..., Any]
# From a call's arguments, jaxpr and options to the lowering that replaces JAX's, or to None to stay out.
LoweringHook = Callable[[Sequence[Any], Any, dict[str, Any]], Any]


def lowering(original: Function, hook: LoweringHook) -> Function:
    keys = parameter_names(original)[1:]

    def resolve_and_lower(arguments: Sequence[Any], *positional: Any, **options: Any) -> Any:
        options.update(zip(keys, positional))
        jaxpr = options.pop("jaxpr")
        lowering = hook(arguments, jaxpr, options)
        return lowering or provenance.lowered(Origin.LEFT, original, arguments, jaxpr=jaxpr, **options)

    return resolve_and_lower


def ahead_of_time(original: Function, hook: LoweringHook) -> Function:
    def lower(traced: Any, *, lowering_platforms: Any = None, _private_parameters: Any = None) -> Any:
        plain, parameters = traced.lojax, _private_parameters or names.LoweringParameters()
        options = dict(plain._params)
        abstract = getattr(options["ctx_mesh"], "abstract_device", None)
        options["lowering_platforms"] = lowering_platforms or (abstract and (abstract.platform,))
        options |= {"lowering_parameters": parameters, "pgle_profiler": None}
        if lowering := hook(plain._meta_tys_flat, options.pop("jaxpr"), options):
            types = {"in_types": plain._in_types, "out_types": plain._out_types}
            return jax.stages.Lowered(lowering, plain.args_info, plain.out_tree, **types)
        given = {"lowering_platforms": lowering_platforms, "_private_parameters": _private_parameters}
        return provenance.lowered(Origin.LEFT, original, traced, **given)

    return lower if names.find("stages:LoJax finalize", optional=True) else original


def any_lowering(original: Function, hook: LoweringHook) -> Function:
    signature = inspect.signature(original)

    def lower(*positional: Any, **named: Any) -> Any:
        if provenance.is_vouched_for():
            return original(*positional, **named)
        given = signature.bind(*positional, **named).arguments
        if given.get("mut"):  # JAX has already rewritten its references, so only the last check can act
            return original(*positional, **named)
        jaxpr, options = _as_a_call(given)
        lowering = hook(placeholders(jaxpr), jaxpr, options)
        return lowering or provenance.lowered(Origin.LEFT, original, *positional, **named)

    return lower


def _as_a_call(given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Later JAX has dropped the unused arguments by now, but will still pass them to the executable."""
    jaxpr = given["closed_jaxpr"]
    kept = sorted(given.get("kept_var_idx", range(len(jaxpr.in_avals))))
    avals = given["all_args_info"].in_avals if "all_args_info" in given else jaxpr.in_avals

    def restored(items: Sequence[Any], defaults: Iterable[Any]) -> tuple[Any, ...]:
        return tuple((dict(enumerate(defaults)) | dict(zip(kept, items))).values())

    if len(kept) < len(avals):
        body, constants = opened(jaxpr)
        inputs = list(restored(body.invars, map(variable, avals)))
        jaxpr = closed_jaxpr(inputs, body.eqns, body.outvars, dict(zip(body.constvars, constants)))
    options = default_options(jaxpr, given["fun_name"])
    for name in ("in_shardings", "donated_invars"):
        options[name] = restored(given[name], options[name])
    for name in ("out_shardings", "keep_unused", "lowering_platforms", "lowering_parameters"):
        options[name] = given.get(name, options[name])
    options["out_shardings"] = tuple(options["out_shardings"])
    if "ctx_mesh" in options:
        options["ctx_mesh"] = given["context_mesh"]
    return jaxpr, options


def checked(
    original: Function, check: Callable[[str, Any, Origin], None], *, unknown: Origin = Origin.UNSEEN
) -> Function:
    """For a function of a client and a module. `check` gets each module for an Apple GPU that is not metalsafe's."""

    def compile_module(*positional: Any, **named: Any) -> Any:
        client, module, *_ = (*positional, *(named[name] for name in ("backend", "computation") if name in named), None)
        if client.platform in APPLE_PLATFORMS and not provenance.is_vouched_for():
            origin = provenance.origin_of(module)
            if origin is not Origin.OURS:
                check(client.platform, module, unknown if origin is Origin.UNSEEN else origin)
        with provenance.vouching():  # these functions call each other, and a stand-in passes on another module
            return original(*positional, **named)

    return compile_module


def same_origin(original: Function) -> Function:
    def copy(module: Any) -> Any:
        provenance.note(result := original(module), provenance.origin_of(module))
        return result

    return copy


def compiling_ahead(original: Function) -> Function:
    def compile(lowered: Any, *positional: Any, **named: Any) -> Any:
        compiled, lowering = original(lowered, *positional, **named), lowered._lowering
        is_ours = not _is_jaxs(lowering) or provenance.origin_of(lowering.compiler_ir("stablehlo")) is Origin.OURS
        compiled._metalsafe_passed = is_ours
        return compiled

    return compile


def compiled_call(original: Function, check: Callable[[str, Any, Origin], None]) -> Function:
    """`check` gets each call of an executable for an Apple GPU that was compiled without metalsafe."""

    def call(compiled: Any, /, *arguments: Any, **named: Any) -> Any:
        if not getattr(compiled, "_metalsafe_passed", False):
            platform = _is_jaxs(compiled._executable) and compiled.runtime_executable().client.platform
            if platform in APPLE_PLATFORMS:
                check(platform, None, Origin.LEFT)
            else:
                compiled._metalsafe_passed = True
        return original(compiled, *arguments, **named)

    return call


def _is_jaxs(stage: Any) -> bool:
    return type(stage).__module__.startswith("jax.")


def device_put(original: Function, hook: Callable[[Any, Any], Any]) -> Function:
    """Lets `hook(x, device)` name a device to use as the default one, in place of the requested device."""

    def device_put_impl(x: Any, *, device: Any, **options: Any) -> Any:
        if is_unnamed(getattr(device, "sharding", device)):
            device = None
            if placement_of(x)[1] and len(whole_on(x)) == 1:
                return one_device.placed_anew(x, hook)
        if (instead := hook(x, device)) is None:
            return original(x, device=device, **options)
        with jax.default_device(instead):
            return typed_as_if_on(device, one_device.as_unnamed(original(x, device=None, **options), instead))

    return device_put_impl


def copying_first(original: Function, platform: str) -> Function:
    """The plugin reads a NumPy array after `device_put` has returned, so it gets a copy that nobody can change."""

    def device_put_impl(x: Any, *, device: Any, **options: Any) -> Any:
        if isinstance(x, np.ndarray):
            targets = (device,) if isinstance(device, jax.Device) else devices_of(device) or (names.default_device(),)
            x = x.copy() if targets[0].platform == platform else x
        return original(x, device=device, **options)

    return device_put_impl


def memory_analysis(original: Function, crashing: Collection[str]) -> Function:
    def analysis(compiled: Any) -> Any:
        executable = _is_jaxs(compiled._executable) and compiled.runtime_executable()
        return None if executable and executable.client.platform in crashing else original(compiled)

    return analysis


def dlpack_export(original: Function) -> Function:
    def to_dlpack(x: Any, stream: Any = None, src_device: Any = None, device: Any = None, **options: Any) -> Any:
        if not _is_on_apple_gpu(x):
            return original(x, stream, src_device, device, **options)
        if options.get("copy") is False:
            raise BufferError("an array on an Apple GPU can only be exported by a copy, which copy=False forbids")
        cpu = device or jax.local_devices(backend="cpu")[0]
        return original(put(np.array(x), cpu), stream, cpu, None, **options | {"copy": None})

    return to_dlpack


def dlpack_device(original: Function) -> Function:
    return lambda x: (_DLPACK_DEVICES.kDLCPU, 0) if _is_on_apple_gpu(x) else original(x)


def _is_on_apple_gpu(x: Any) -> bool:
    return len(x.devices()) == 1 and next(iter(x.devices())).platform in APPLE_PLATFORMS
