"""What it takes to lower a program later than JAX asked for it, without keeping the user's arrays or function alive."""

import dataclasses
import types
from typing import Any

import jax

from metalsafe.compat import names
from metalsafe.compat.arrays import placement_of


def outline(jaxpr: Any) -> Any:
    """A jaxpr's types and names. JAX's caches and ours let go of a program when its jaxpr dies."""
    labels = types.SimpleNamespace(debug_info=jaxpr.jaxpr.debug_info)
    return types.SimpleNamespace(in_avals=list(jaxpr.in_avals), out_avals=list(jaxpr.out_avals), jaxpr=labels)


def without_data(argument: Any, aval: Any) -> Any:
    """An argument of the lowering hook that is placed as this one is."""
    if type(argument) is names.MetaTy:
        return argument
    sharding, committed = placement_of(argument)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding) if committed else object()


def uncommitted(argument: Any) -> Any:
    """An argument of the lowering hook that is free to go to any device."""
    return names.MetaTy(argument.aval, None, None, False, False) if type(argument) is names.MetaTy else object()


def embedding_constants(options: dict[str, Any]) -> dict[str, Any]:
    """Later JAX makes arguments of some constants. Programs that stand in for each other must take the same ones."""
    parameters = options["lowering_parameters"]
    if not hasattr(parameters, "hoist_constants_as_args"):
        return options
    return options | {"lowering_parameters": dataclasses.replace(parameters, hoist_constants_as_args=False)}
