"""Lets metalsafe's executables choose when JAX's C++ dispatch makes a function's calls, and take them back."""

import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from metalsafe.compat import names

_make_function = names.find("pjit:_cpp_pjit", takes="_ _")
_found: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()
_not_found: set[tuple[int, int]] = set()


class Function:
    """One jitted function, which this does not keep alive. It may raise TypeError for one that cannot be told apart."""

    def __init__(self, fun: Any, info: Any) -> None:
        self._fun, self._info, self.key = weakref.ref(fun), info, (id(fun), id(info))

    def _twin(self) -> Any:
        """JAX gives one table of C++ entries to all the jits of a function that have the same options."""
        fun = self._fun()
        return None if fun is None else _found.get(self.key) or _make_function(fun, self._info)

    def can_be_recalled(self) -> bool:
        if (twin := self._twin()) is None:
            return False
        if not (twin._cache_size() or self.key in _found or self.key in _not_found):
            _find_all(type(twin), but=twin)
            if self.key not in _found:
                _not_found.add(self.key)
        return bool(_found.get(self.key, twin)._cache_size())

    def recall(self) -> None:
        """Its next call passes through Python, where JAX asks again. Nothing is traced or compiled anew."""
        if (twin := self._twin()) is not None:
            twin._clear_cache()


def _find_all(kind: type[Any], but: Any) -> None:
    """A jit from before a `jax.clear_caches` shares its table with no later one, so it must be found itself."""
    for jitted in gc.get_objects():
        if (
            type(jitted) is kind
            and jitted is not but
            and inspect.isfunction(miss := inspect.unwrap(jitted._cache_miss))
        ):
            cells = zip(miss.__code__.co_freevars, miss.__closure__ or ())
            if function := _function_in({name: x.cell_contents for name, x in cells if name in ("fun", "jit_info")}):
                _found[function.key] = jitted


def offering(original: Callable[..., Any]) -> Callable[..., Any]:
    """JAX asks after each call that Python makes, but heeds only the answer for the first with such arguments."""

    def fastpath_data(executable: Any, tree: Any, arguments: Sequence[Any], *rest: Any, **named: Any) -> Any:
        if offer := getattr(type(executable), "for_cpp_dispatch", None):
            frame = sys._getframe(1)
            if (executable := offer(executable, arguments, lambda: _function_in(frame.f_locals))) is None:
                return None
        return original(executable, tree, arguments, *rest, **named)

    return fastpath_data


def _function_in(scope: Mapping[str, Any]) -> Function | None:
    """There is none when a transformation such as an eager `grad` makes the call."""
    try:
        return Function(scope["fun"], scope["jit_info"])
    except (KeyError, TypeError):
        return None
