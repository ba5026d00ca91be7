"""Sends a repeated call of a plan straight to it. Only JAX's own executables get its C++ dispatch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from metalsafe.compat import names
from metalsafe.compat.arrays import placement_of
from metalsafe.compat.names import parameter_names

_plans: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()
forget_plans = _plans.clear


def shortened(original: Callable[..., Any], is_plan: Callable[[Any], bool]) -> Callable[..., Any]:
    if None in (names.infer_params, names.is_untraced) or parameter_names(original)[:2] != ["fun", "jit_info"]:
        return original
    functions: weakref.WeakSet[Any] = weakref.WeakSet()
    recent = getattr(names.pjit, "_most_recent_pjit_call_executable", None)  # else it is among the results

    def signature(traced: Any, flat: Sequence[Any]) -> Any:
        return *[item for name, item in traced.params.items() if name != "jaxpr"], *map(placement_of, flat)

    def call(fun: Any, info: Any, /, *arguments: Any, **named: Any) -> Any:
        if fun in functions and names.is_untraced() and not (jax.config.jax_debug_nans or jax.config.jax_debug_infs):
            traced, flat = names.infer_params(fun, info, arguments, named)
            jaxpr = traced.params["jaxpr"]
            if known := _plans.get(jaxpr, {}).get(signature(traced, flat)):
                plan, rest = known
                results = plan.unsafe_call(*flat)
                if recent is not None:
                    recent.weak_key_dict[jaxpr] = plan
                return traced.out_tree.unflatten(results), results, traced.out_tree, flat, jaxpr, *rest
        if not names.is_untraced():
            return original(fun, info, *arguments, **named)
        answer = original(fun, info, *arguments, **named)
        flat, jaxpr, has_state = answer[3:6]
        plan = answer[6] if recent is None else recent.weak_key_dict.get(jaxpr)
        if is_plan(plan) and not has_state and not jax.config.jax_debug_key_reuse:
            functions.add(fun)
            _plans.setdefault(jaxpr, {})[signature(names.infer_params(fun, info, arguments, named)[0], flat)] = (
                plan,
                answer[5:],
            )
        return answer

    return call
