"""Makes a compiled program call Python as it runs, unseen by JAX, which dispatches it as any other."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax._src import callback
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

_TARGET = "metalsafe_emulator_call"
_functions: list[Callable[[], None]] = []


def add(block: Any, function: Callable[[], None], host_callbacks: list[Any]) -> None:
    """Each run of the block will call `function`. Compile the module with `host_callbacks`, which may grow."""

    def with_no_results() -> tuple[()]:
        function()
        return ()

    emit = functools.partial(mlir.custom_call, result_types=[], has_side_effect=True)
    with block.owner.context, mlir.ir.Location.unknown(), mlir.ir.InsertionPoint.at_block_begin(block):
        if hasattr(callback, "emit_python_callback"):
            # This JAX may have no plain C custom calls, but it takes any Python function as a callback.
            index = {"index": mlir.ir_attribute(np.uint64(len(host_callbacks)))}
            emit("xla_ffi_python_cpu_callback", operands=[], backend_config=index, api_version=4)
            host_callbacks.append(with_no_results)
        else:
            _register()
            _functions.append(function)
            emit(_TARGET, operands=[mlir.ir_constant(np.int32(_functions.index(function)))], api_version=1)


_TARGET_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(ctypes.c_int32)))
_call = _TARGET_TYPE(lambda _, operands: _functions[operands[0][0]]())


@functools.cache
def _register() -> None:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    new_capsule = prototype(("PyCapsule_New", ctypes.pythonapi))
    capsule = new_capsule(ctypes.cast(_call, ctypes.c_void_p), b"xla._CUSTOM_CALL_TARGET", None)
    xla_client.register_custom_call_target(_TARGET, capsule, platform="cpu", api_version=0)
