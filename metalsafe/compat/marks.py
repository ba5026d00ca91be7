"""The marks in a jit's name, which survive grad, vmap and nesting, and by which the hook knows our functions."""

import weakref
from typing import Any

from metalsafe.compat.jaxprs import inner_jaxprs

SAFE, ON_CPU = "__metalsafe", "__on_cpu__metalsafe"

_searched: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def is_marked(name: Any, mark: str = SAFE) -> bool:
    return isinstance(name, str) and mark in name


def unmarked(name: str) -> str:
    return name.replace(ON_CPU, "").replace(SAFE, "")


def holds_mark(jaxpr: Any) -> bool:
    """Whether a marked function is called anywhere inside."""
    if (found := _searched.get(jaxpr)) is None:
        found = _searched[jaxpr] = any(
            is_marked(eqn.params.get("name")) or any(map(holds_mark, inner_jaxprs(eqn))) for eqn in jaxpr.eqns
        )
    return found
