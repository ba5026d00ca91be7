"""Traces array functions into jaxprs, and remembers the results."""

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import jax

from metalsafe.compat.jaxprs import of_arrays, plain_tracing

T = TypeVar("T")


class Declined(Exception):
    """The function returned NotImplemented."""


def trace(function: Callable[..., Any], avals: Sequence[Any], *, x64: bool, partitionable: bool = False) -> Any:
    def flat(*arguments: Any) -> list[Any]:
        result = function(*arguments)
        if result is NotImplemented:
            raise Declined
        return jax.tree.leaves(result)

    specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]
    with plain_tracing(x64=x64, partitionable=partitionable):
        return of_arrays(jax.make_jaxpr(flat)(*specs))


def is_wide(dtype: Any) -> bool:
    """Whether JAX needs x64 to trace this type."""
    return dtype.name in ("int64", "uint64", "float64", "complex128")


class Memo(Generic[T]):
    """A cache that holds the most recently used results. Keys that cannot be hashed are not cached."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._results: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any, compute: Callable[[], T]) -> T:
        try:
            hash(key)
        except TypeError:
            return compute()
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
                return self._results[key]
        result = compute()
        with self._lock:
            self._results[key] = result
            if len(self._results) > self._size:
                self._results.popitem(last=False)
        return result
