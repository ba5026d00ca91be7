"""Finds JAX's primitives, and how it lowers them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from metalsafe.compat import names

_register_lowering = names.find("interpreters.mlir:register_lowering", takes="_ _ _")
_lower_function = names.find("interpreters.mlir:lower_fun", takes="_ multiple_results")


@functools.cache
def primitive_named(name: str) -> Any:
    return next(known for known in list(names.lowerings) if known.name == name)


def primitive_names() -> list[str]:
    return sorted({known.name for table in (names.lowerings, *names.platform_lowerings.values()) for known in table})


def has_lowering(primitive: Any, platform: str) -> bool:
    return primitive in names.lowerings or has_own_lowering(primitive, platform)


def has_own_lowering(primitive: Any, platform: str) -> bool:
    return primitive in names.platform_lowerings.get(platform, ())


def generic_lowering(primitive: Any) -> Callable[..., Any] | None:
    """The array function that JAX traces to lower this primitive, if that is how it does so."""
    rule = names.lowerings.get(primitive)
    rule = getattr(rule, "rule", rule)
    if not (inspect.isfunction(rule) and rule.__code__.co_name == "f_lowered"):
        return None
    return inspect.getclosurevars(rule).nonlocals.get("fun")


def lower_as(primitive: Any, function: Callable[..., Any], platform: str) -> None:
    """Has JAX lower a primitive through an array function, on one platform."""
    _register_lowering(primitive, _lower_function(function, multiple_results=primitive.multiple_results), platform)


def math_implementation(name: str) -> Callable[..., Any] | None:
    """The float32 array function that later JAX lowers a special function through."""
    modules = ("lax.special", "lax.trig", "lax.exp_log")
    return names.find(*(f"{module}:{prefix}{name}_impl" for module in modules for prefix in ("", "_")), optional=True)
