"""Every change that metalsafe makes to JAX."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from metalsafe.compat import names
from metalsafe.compat.arrays import placement_of
from metalsafe.compat.jaxprs import closed_jaxpr, equation, variable
from metalsafe.compat.lowering import default_options, lower_with
from metalsafe.compat.names import ShapedArray, parameter_names
from metalsafe.compat.primitives import primitive_named


def hook_lowering(hook: Callable[[Sequence[Any], Any, dict[str, Any]], Any]) -> None:
    """Shows every jit, eager operation and AOT call to `hook`, which returns a lowering, or None to stay out."""
    keys = parameter_names(names.resolve_and_lower)[1:]

    @functools.wraps(names.resolve_and_lower)
    def resolve_and_lower(arguments: Sequence[Any], *positional: Any, **options: Any) -> Any:
        options.update(zip(keys, positional))
        jaxpr = options.pop("jaxpr")
        lowering = hook(arguments, jaxpr, options)
        return lower_with(arguments, jaxpr, options) if lowering is None else lowering

    names.pjit._resolve_and_lower = resolve_and_lower


def shorten_calls(is_plan: Callable[[Any], bool]) -> Callable[[], None]:
    """Sends a repeated call of a plan straight to it. Gives a function that forgets the plans.

    Only JAX's own executables get its C++ dispatch, and earlier JAX's Python dispatch costs as much as a small plan.
    """
    functions: weakref.WeakSet[Any] = weakref.WeakSet()
    plans: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
    if None in (names.call_in_python, names.infer_params, names.is_untraced) or parameter_names(names.call_in_python)[
        :2
    ] != ["fun", "jit_info"]:
        return plans.clear
    recent = getattr(names.pjit, "_most_recent_pjit_call_executable", None)  # else it is among the results

    def signature(traced: Any, flat: Sequence[Any]) -> Any:
        return *[item for name, item in traced.params.items() if name != "jaxpr"], *map(placement_of, flat)

    @functools.wraps(names.call_in_python)
    def call(fun: Any, info: Any, /, *arguments: Any, **named: Any) -> Any:
        if fun in functions and names.is_untraced() and not (jax.config.jax_debug_nans or jax.config.jax_debug_infs):
            traced, flat = names.infer_params(fun, info, arguments, named)
            jaxpr = traced.params["jaxpr"]
            if known := plans.get(jaxpr, {}).get(signature(traced, flat)):
                plan, rest = known
                results = plan.unsafe_call(*flat)
                if recent is not None:
                    recent.weak_key_dict[jaxpr] = plan
                return traced.out_tree.unflatten(results), results, traced.out_tree, flat, jaxpr, *rest
        if not names.is_untraced():
            return names.call_in_python(fun, info, *arguments, **named)
        answer = names.call_in_python(fun, info, *arguments, **named)
        flat, jaxpr, has_state = answer[3:6]
        plan = answer[6] if recent is None else recent.weak_key_dict.get(jaxpr)
        if is_plan(plan) and not has_state and not jax.config.jax_debug_key_reuse:
            functions.add(fun)
            plans.setdefault(jaxpr, {})[signature(names.infer_params(fun, info, arguments, named)[0], flat)] = (
                plan,
                answer[5:],
            )
        return answer

    names.pjit._python_pjit_helper = call
    return plans.clear


def hook_pmap(hook: Callable[[Any, dict[str, Any]], Any]) -> None:
    """The same for a one-device pmap that JAX lowers by itself. `hook` gets a jaxpr of that one equation."""
    if names.lower_pmap is None:
        return
    signature = inspect.signature(names.lower_pmap)

    @functools.wraps(names.lower_pmap)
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
        return names.lower_pmap(*positional, **named) if lowering is None else lowering

    names.find("interpreters.pxla:", optional=True).lower_parallel_callable = lower_pmap


def _pmap_as_jaxpr(body: Any, avals: Sequence[Any], in_axes: Sequence[Any], out_axes: Sequence[Any]) -> Any:
    def mapped(aval: Any, axis: int | None) -> Any:
        kept = getattr(jax.config, "jax_pmap_no_rank_reduction", False)  # then the body has the axis too
        return aval if kept or axis is None else aval.update(shape=(*aval.shape[:axis], 1, *aval.shape[axis:]))

    inputs = [variable(ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)) for aval in avals]
    outputs = [variable(mapped(aval, axis)) for aval, axis in zip(body.out_avals, out_axes)]
    params = {"call_jaxpr": body, "global_axis_size": 1, "axis_size": 1, "in_axes": in_axes, "out_axes": out_axes}
    return closed_jaxpr(inputs, [equation(primitive_named("xla_pmap"), inputs, outputs, params)], outputs, {})


def keep_client(platform: str, on_restart: Callable[[], None]) -> None:
    """Makes a platform's first client outlive `clear_backends`."""
    kept = {name: client for name, client in names.bridge._backends.items() if name == platform}

    @functools.wraps(names.init_backend)
    def init_backend(name: str) -> Any:
        if name != platform:
            return names.init_backend(name)
        if name in kept:
            on_restart()
        else:
            kept[name] = names.init_backend(name)
        return kept[name]

    names.bridge._init_backend = init_backend


def hook_device_put(hook: Callable[[Any, Any], Any]) -> None:
    """Lets `hook(x, device)` name a device to use as the default one, in place of the requested device."""

    @functools.wraps(names.device_put_impl)
    def device_put_impl(x: Any, *, device: Any, **options: Any) -> Any:
        if (instead := hook(x, device)) is None:
            return names.device_put_impl(x, device=device, **options)
        with jax.default_device(instead):
            return names.device_put_impl(x, device=None, **options)

    names.find("dispatch:", optional=True)._device_put_impl = device_put_impl
