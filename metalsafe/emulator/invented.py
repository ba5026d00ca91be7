"""Defects that no real plugin is known to have, for testing what survives an unknown one."""

import ctypes
import os
import sys
import time
from typing import Any

import jax
import numpy as np
from jax._src import callback
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir.dialects import hlo

from . import stablehlo
from .settings import Fault


def met_in(program: str, faults: dict[str, Fault]) -> dict[str, Fault]:
    """The faults whose operation occurs in the program's text."""
    return {op: fault for op, fault in faults.items() if f'"{op}"' in program}


def fail_to_compile(faults: dict[str, Fault]) -> None:
    for fault in faults.values():
        if fault == "reject":
            raise jax.errors.JaxRuntimeError("UNKNOWN: error: failed to legalize operation")
        if fault == "abort":
            _abort()
        if fault == "hang":
            time.sleep(3600)


def spoil_mps(program: str, faults: dict[str, Fault]) -> str:
    """Puts a negation in place of each "wrong" operation, which must have one operand."""
    for op, fault in faults.items():
        if fault == "wrong":
            program = program.replace(f'"{op}"', '"mps.negative"')
    return program


def spoil_stablehlo(module: Any, faults: dict[str, Fault]) -> None:
    """The same, in place, for a plugin that has no MPS program."""
    for op in [op for op in stablehlo.nested(module.operation) if faults.get(op.name) == "wrong"]:
        with module.context, op.location, mlir.ir.InsertionPoint(op):
            op.results[0].replace_all_uses_with(hlo.negate(op.operands[0]))


def abort_when_run(module: Any, host_callbacks: list[Any]) -> list[Any]:
    """Makes the program abort as it runs, perhaps after its dispatch has returned. Gives its new callbacks."""
    ir = mlir.ir
    with module.context, ir.Location.unknown(), ir.InsertionPoint.at_block_begin(stablehlo.main(module).entry_block):
        if not hasattr(callback, "emit_python_callback"):
            _register_abort()
            mlir.custom_call("metalsafe_abort", result_types=[], operands=[], has_side_effect=True)
            return host_callbacks
        # This JAX may have no plain C custom calls, but it takes any Python function as a callback.
        index = {"index": mlir.ir_attribute(np.uint64(len(host_callbacks)))}
        target = "xla_ffi_python_cpu_callback"
        mlir.custom_call(
            target, result_types=[], operands=[], has_side_effect=True, backend_config=index, api_version=4
        )
        return [*host_callbacks, _abort]


def _register_abort() -> None:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = prototype(("PyCapsule_New", ctypes.pythonapi))
    abort = capsule(ctypes.cast(ctypes.CDLL(None).abort, ctypes.c_void_p), b"xla._CUSTOM_CALL_TARGET", None)
    xla_client.register_custom_call_target("metalsafe_abort", abort, platform="cpu", api_version=0)


def _abort() -> None:
    sys.stderr.flush()
    os.abort()
