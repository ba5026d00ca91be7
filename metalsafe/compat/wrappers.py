"""The wrappers that patches.py puts around JAX's functions. They know JAX's arguments; their hooks decide."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from metalsafe.compat import names, provenance
from metalsafe.compat.jaxprs import closed_jaxpr, equation, variable
from metalsafe.compat.lowering import default_options
from metalsafe.compat.names import ShapedArray, parameter_names
from metalsafe.compat.primitives import primitive_named
from metalsafe.compat.provenance import Origin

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


def pmap(original: Function, hook: Callable[[Any, dict[str, Any]], Any]) -> Function:
    """The same for a one-device pmap that JAX lowers by itself. `hook` gets a jaxpr of that one equation."""
    signature = inspect.signature(original)

    def lower_pmap(*positional: Any, **named: Any) -> Any:
        given = signature.bind(*positional, **named).arguments
        lowering = None
        if given["global_axis_size"] == 1:
            device = (given["devices"] or given["backend"].local_devices())[0]
            jaxpr = _pmap_as_jaxpr(given["closed_jaxpr"], given["avals"], given["in_axes"], given["pci"].out_axes)
            options = default_options(jaxpr, "pmap" if "unnamed" in given["name"] else given["name"]) | {
                "lowering_platforms": given["lowering_platforms"]
            }
            with jax.default_device(device):
                lowering = hook(jaxpr, options)
        return original(*positional, **named) if lowering is None else lowering

    return lower_pmap


def _pmap_as_jaxpr(body: Any, avals: Sequence[Any], in_axes: Sequence[Any], out_axes: Sequence[Any]) -> Any:
    def mapped(aval: Any, axis: int | None) -> Any:
        kept = getattr(jax.config, "jax_pmap_no_rank_reduction", False)  # then the body has the axis too
        return aval if kept or axis is None else aval.update(shape=(*aval.shape[:axis], 1, *aval.shape[axis:]))

    inputs = [variable(ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)) for aval in avals]
    outputs = [variable(mapped(aval, axis)) for aval, axis in zip(body.out_avals, out_axes)]
    params = {"call_jaxpr": body, "global_axis_size": 1, "axis_size": 1, "in_axes": in_axes, "out_axes": out_axes}
    return closed_jaxpr(inputs, [equation(primitive_named("xla_pmap"), inputs, outputs, params)], outputs, {})


def device_put(original: Function, hook: Callable[[Any, Any], Any]) -> Function:
    """Lets `hook(x, device)` name a device to use as the default one, in place of the requested device."""

    def device_put_impl(x: Any, *, device: Any, **options: Any) -> Any:
        if (instead := hook(x, device)) is None:
            return original(x, device=device, **options)
        with jax.default_device(instead):
            return original(x, device=None, **options)

    return device_put_impl


def kept_clients(original: Function, platforms: Collection[str], on_restart: Callable[[], None]) -> Function:
    kept = {name: client for name, client in names.bridge._backends.items() if name in platforms}

    def init_backend(name: str) -> Any:
        if name not in platforms:
            return original(name)
        if name in kept:
            on_restart()
        else:
            kept[name] = original(name)
        return kept[name]

    return init_backend


def memory_analysis(original: Function, crashing: Collection[str]) -> Function:
    def analysis(compiled: Any) -> Any:
        executable = compiled.runtime_executable()
        return None if executable and executable.client.platform in crashing else original(compiled)

    return analysis
