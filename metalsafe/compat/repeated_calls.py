"""Sends a repeated call that must stay in Python straight to its executable.

JAX's own way there costs as much as a small plan, and for each argument about a hundred times what C++ takes. JAX still
finds the jaxpr, so whatever makes it trace again is heeded. Where a name below is missing, calls are only slower.
"""

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from metalsafe.compat import names

Function = Callable[..., Any]
_infer = names.find("pjit:_infer_params", optional=True)
_is_untraced = names.find("core:trace_state_clean", optional=True)
_context = names.find("config:trace_context", optional=True)
_recent = names.find("pjit:_most_recent_pjit_call_executable", optional=True)  # later JAX has it among the results
_WAYS_KEPT = 4  # of placing one jaxpr's arguments
_known: "weakref.WeakKeyDictionary[Any, collections.deque[Any]]" = weakref.WeakKeyDictionary()


def after_tracing(original: Function) -> Function:
    """For later JAX, whose function gets the traced program and its flat arguments."""

    def run(traced: Any, flat: Sequence[Any], *rest: Any) -> Any:
        if not _is_plain():
            return original(traced, flat, *rest)
        if (answer := _repeat(traced, flat)) is None:
            _remember(answer := original(traced, flat, *rest), lambda: traced)
        return answer

    return run if _is_untraced and _context and names.parameter_names(original)[:2] == ["p", "args_flat"] else original


def before_tracing(original: Function) -> Function:
    """For earlier JAX, whose function also traces."""
    functions: weakref.WeakSet[Any] = weakref.WeakSet()  # for any other, JAX need not be asked twice

    def run(fun: Any, info: Any, /, *arguments: Any, **named: Any) -> Any:
        if not _is_plain():
            return original(fun, info, *arguments, **named)
        if fun not in functions or (answer := _repeat(*_infer(fun, info, arguments, named))) is None:
            answer = original(fun, info, *arguments, **named)
            if _remember(answer, lambda: _infer(fun, info, arguments, named)[0]):
                functions.add(fun)
        return answer

    is_known = _infer and _is_untraced and _context and names.parameter_names(original)[:2] == ["fun", "jit_info"]
    return run if is_known else original


def forget() -> None:
    _known.clear()


def _is_plain() -> bool:
    config = jax.config
    return _is_untraced() and not (config.jax_debug_nans or config.jax_debug_infs or config.jax_debug_key_reuse)


def _description(traced: Any, flat: Sequence[Any]) -> list[Any]:
    """Lists compare their items by identity first, which is far quicker than to hash a sharding for each."""
    return [
        list(map(type, flat)),
        [getattr(x, "_committed", None) for x in flat],
        [getattr(x, "sharding", None) for x in flat],
        _context(),
        *[item for name, item in traced.params.items() if name != "jaxpr"],
    ]


def _repeat(traced: Any, flat: Sequence[Any]) -> Any:
    if not (ways := _known.get(jaxpr := traced.params["jaxpr"])):
        return None
    description = _description(traced, flat)
    for known, executable, rest in tuple(ways):
        if known == description:
            results = executable.unsafe_call(*flat)
            if _recent is not None:
                _recent.weak_key_dict[jaxpr] = executable
            return traced.out_tree.unflatten(results), results, traced.out_tree, flat, jaxpr, *rest
    return None


def _remember(answer: Any, find_traced: Callable[[], Any]) -> bool:
    flat, jaxpr, *rest = answer[3:]
    found = rest if _recent is None else [_recent.weak_key_dict.get(jaxpr)]
    executable = next((x for x in found if hasattr(type(x), "may_stay_in_python") and x.may_stay_in_python), None)
    has_state = any(isinstance(x, list | tuple) and x for x in rest)  # attributes, or constants as arguments
    if executable is None or has_state or (traced := find_traced()).params["jaxpr"] is not jaxpr:
        return False
    ways = _known.setdefault(jaxpr, collections.deque(maxlen=_WAYS_KEPT))
    ways.appendleft((_description(traced, flat), executable, rest))
    return True
