"""Objects in the shape of JAX's own lowering and executable, through which jit, pmap and AOT calls reach metalsafe."""

import collections
import dataclasses
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend.memory import peak_bytes
from metalsafe.compat.arrays import put
from metalsafe.compat.keys import is_key, key_data
from metalsafe.compat.names import ArrayImpl, check_special, enable_x64, shaped_abstractify
from metalsafe.ir.nodes import Block

Options = tuple[tuple[str, Any], ...]  # the user's `compiler_options`
_MANY_ARGUMENTS = 8


@dataclasses.dataclass(frozen=True)
class Result:
    aval: Any
    device: Any
    sharding: Any
    committed: bool
    anywhere: bool = False  # it stays on the CPU if it was computed there


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    arguments: Sequence[Any]  # JAX's types
    argument_shardings: Sequence[Any]
    results: Sequence[Result]
    donated: Sequence[bool]
    x64: bool


class Executable:
    """What JAX asks of every executable, beside `unsafe_call`."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self.donated = signature, _usable_donations(signature)

    @property
    def may_stay_in_python(self) -> bool:
        """Whether it pays to remember the way here: one check of each argument in Python is slow for many."""
        return len(self._signature.arguments) > _MANY_ARGUMENTS or bool(self.donated)

    def unsafe_call(self, *arguments: Any) -> Any:
        raise NotImplementedError

    def call(self, *arguments: Any) -> Any:
        """Ahead of time. Where an argument lives is no part of its type, as on a machine with one device."""
        for number, (argument, expected) in enumerate(zip(arguments, self._signature.arguments)):
            if isinstance(argument, jax.core.Tracer):
                raise TypeError("a compiled function cannot be traced")
            given = shaped_abstractify(argument)
            if (given.shape, given.dtype) != (expected.shape, expected.dtype):
                raise TypeError(
                    "Argument types differ from the types for which this computation was compiled: "
                    f"argument {number} was compiled as {expected.str_short()} and is called with {given.str_short()}"
                )
        with enable_x64(self._signature.x64 or jax.config.jax_enable_x64):
            return self.unsafe_call(*arguments)

    def shard_const_args(self, constants: Sequence[Any]) -> Sequence[Any]:
        return constants

    def meet_transfer_guard(self, arguments: Sequence[Any], cpu: Any) -> None:
        """Our own crossings pass the user's transfer guard, but an argument from the host must meet it."""
        for argument in arguments if jax.config.jax_transfer_guard_host_to_device else ():
            if not isinstance(argument, jax.Array):
                put(np.asarray(stored_array(argument)), cpu)

    def delete_donated(self, arguments: Sequence[Any]) -> None:
        for index in self.donated:
            if isinstance(arguments[index], jax.Array) and not arguments[index].is_deleted():
                arguments[index].delete()

    def finish(self, arguments: Sequence[Any], results: Any) -> Any:
        self.delete_donated(arguments)
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
            check_special(self._signature.name, [x for x in results if type(x) is ArrayImpl])
        return results


class Lowering:
    const_args = ()

    def __init__(self, compile_once: Callable[[], Any]) -> None:
        self._compile, self._executable, self._lock = compile_once, None, threading.RLock()
        self.with_options: Callable[[Options], Lowering] | None = None

    def compile(self, compiler_options: Any = None, **_: Any) -> Any:
        if compiler_options:
            assert self.with_options is not None
            return self.with_options(tuple(dict(compiler_options).items())).compile()
        if self._executable is None:
            with self._lock:
                self._executable = self._executable or self._compile()
        return self._executable


def with_options(lower: Callable[[Options], Lowering], options: Options) -> Lowering:
    lowering = lower(options)
    lowering.with_options = lambda more: lower((*options, *more))
    return lowering


def memory_of(block: Block) -> Any:
    """In the form of `Compiled.memory_analysis`, which would crash jax-metal. It is an estimate from the shapes."""
    arguments, results = (sum(value.nbytes for value in side) for side in (block.inputs, block.outputs))
    temporary = max(peak_bytes(block) - results, 0)
    sizes = {"argument": arguments, "output": results, "temp": temporary, "alias": 0, "generated_code": 0}
    return types.SimpleNamespace(
        **{f"{name}_size_in_bytes": size for name, size in sizes.items()},
        **{f"host_{name}_size_in_bytes": 0 for name in sizes},
        peak_memory_in_bytes=arguments + results + temporary,
    )


def stored_array(argument: Any) -> Any:
    """An argument as the array that holds it."""
    dtype = getattr(argument, "dtype", None)
    if dtype is not None and is_key(dtype):
        return key_data(argument)
    return np.zeros(argument.shape, bool) if dtype == jax.dtypes.float0 else argument


def _usable_donations(signature: Signature) -> list[int]:
    """As on the CPU, a donated argument is given up only if there is a result of its type to take its place."""
    places = collections.Counter((result.aval.shape, result.aval.dtype) for result in signature.results)
    usable = []
    for index, (aval, donated) in enumerate(zip(signature.arguments, signature.donated)):
        if donated and places[aval.shape, aval.dtype]:
            places[aval.shape, aval.dtype] -= 1
            usable.append(index)
    return usable
