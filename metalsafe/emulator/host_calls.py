"""Makes a compiled program call Python as it runs, unseen by JAX, which dispatches it as any other."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src import callback
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

_TARGET = "metalsafe_emulator_call"
_functions: list[Callable[[], tuple[Any, ...]]] = []


def add(block: Any, function: Callable[[], None], host_callbacks: list[Any]) -> None:
    """Each run of the block will call `function`. Compile the module with `host_callbacks`, which may grow."""
    with block.owner.context, mlir.ir.Location.unknown(), mlir.ir.InsertionPoint.at_block_begin(block):
        _emit(function, [], [], host_callbacks)


def ask(function: Callable[[], bool], after: Sequence[Any], host_callbacks: list[Any]) -> Any:
    """The function's answer as a value at the insertion point. It is asked once the values `after` are computed."""
    flag = mlir.ir.RankedTensorType.get((), mlir.ir.IntegerType.get_signless(1))
    return _emit(function, after, [flag], host_callbacks).result


def _emit(function: Callable[[], Any], operands: Sequence[Any], results: list[Any], host_callbacks: list[Any]) -> Any:
    def answers(*_: Any) -> tuple[Any, ...]:
        answer = function()
        return (np.asarray(answer),) if results else ()

    emit = functools.partial(mlir.custom_call, result_types=results, has_side_effect=True)
    if hasattr(callback, "emit_python_callback"):
        # This JAX may have no plain C custom calls, but it takes any Python function as a callback.
        index = {"index": mlir.ir_attribute(np.uint64(len(host_callbacks)))}
        host_callbacks.append(answers)
        return emit("xla_ffi_python_cpu_callback", operands=operands, backend_config=index, api_version=4)
    _register()
    _functions.append(answers)
    return emit(_TARGET, operands=[mlir.ir_constant(np.int32(_functions.index(answers))), *operands], api_version=1)


def _answer(result: Any, operands: Any) -> None:
    for answer in _functions[operands[0][0]]():
        result[0] = bool(answer)


_TARGET_TYPE = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_bool), ctypes.POINTER(ctypes.POINTER(ctypes.c_int32)))
_call = _TARGET_TYPE(_answer)


@functools.cache
def _register() -> None:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    new_capsule = prototype(("PyCapsule_New", ctypes.pythonapi))
    capsule = new_capsule(ctypes.cast(_call, ctypes.c_void_p), b"xla._CUSTOM_CALL_TARGET", None)
    xla_client.register_custom_call_target(_TARGET, capsule, platform="cpu", api_version=0)
