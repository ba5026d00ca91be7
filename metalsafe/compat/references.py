"""Turns a program that changes a `jax.Ref` into a pure one, which the engine can read, and writes its results back."""

import weakref
from collections.abc import Sequence
from typing import Any

from metalsafe.compat import names, provenance
from metalsafe.compat.arrays import devices_of
from metalsafe.compat.lowering import default_options, placeholders
from metalsafe.compat.wrappers import LoweringHook

# Earlier JAX has no public references.
_Ref = names.find("core:ArrayRefImpl", optional=True) and names.find("core:Ref", optional=True)
_AbstractRef = names.find("state.types:AbstractRef", optional=True)
_InnerEffect = names.find("core:InternalMutableArrayEffect", optional=True)
_discharge = names.find("interpreters.pxla:_discharge_refs", optional=True)
_LISTED = ("in_shardings", "in_layouts", "donated_invars", "out_shardings", "out_layouts")  # one item for each array
_searched: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()  # each call of a plan asks


def are_in(jaxpr: Any) -> bool:
    if not (_Ref and _discharge and _InnerEffect):
        return False
    if (found := _searched.get(jaxpr)) is None:
        has_effect = any(isinstance(effect, names.InputEffect | _InnerEffect) for effect in jaxpr.effects)
        found = _searched[jaxpr] = has_effect or any(isinstance(aval, _AbstractRef) for aval in jaxpr.in_avals)
    return found


def lower_as_pure(hook: LoweringHook, arguments: Sequence[Any], jaxpr: Any, options: dict[str, Any]) -> Any:
    pure, _, mutation = _discharge(jaxpr)
    defaults, blanks = default_options(pure, options["name"]), placeholders(pure)
    options = options | {name: (*options[name], *defaults[name][len(options[name]) :]) for name in _LISTED}
    # JAX calls every reference committed, though it is only where its last value was computed.
    arguments = [
        blank if isinstance(aval, _AbstractRef) and len(devices_of(argument.sharding)) <= 1 else argument
        for argument, aval, blank in zip(arguments, jaxpr.in_avals, blanks)
    ]
    if are_in(pure):
        return None
    arguments += blanks[len(arguments) :]
    lowering = hook(arguments, pure, options) or provenance.lowered(
        provenance.Origin.LEFT, names.resolve_and_lower, arguments, jaxpr=pure, **options
    )
    return _WritingBack(lowering, mutation, len(pure.in_avals))


class _WritingBack:
    """In the shape of a lowering, and once compiled in that of an executable."""

    def __init__(self, inner: Any, mutation: Any, inputs: int) -> None:
        self._inner, self._mutation, self._inputs = inner, mutation, inputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def compile(self, *options: Any, **named: Any) -> "_WritingBack":
        return _WritingBack(self._inner.compile(*options, **named), self._mutation, self._inputs)

    def create_cpp_call(self, *_: Any) -> None:
        return None

    def call(self, *arguments: Any) -> list[Any]:
        return self._run(self._inner.call, arguments)

    def unsafe_call(self, *arguments: Any) -> list[Any]:
        return self._run(self._inner.unsafe_call, arguments)

    def _run(self, function: Any, arguments: Sequence[Any]) -> list[Any]:
        arguments = (*arguments, *self._mutation.in_mut)  # those that the function closes over come last
        results = function(*(x._refs._buf if isinstance(x, _Ref) else x for x in arguments))
        for index, result in zip(self._mutation.out_mut, results):
            if index is not None:
                arguments[index - self._inputs]._refs._buf = result  # from the end, since constants may come first
        return [result for index, result in zip(self._mutation.out_mut, results) if index is None]
