"""Defects that no real plugin is known to have, for testing what survives an unknown one."""

import os
import sys
import time
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax._src.lib.mlir.dialects import hlo

from . import host_calls, stablehlo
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
            _hang()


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


def stop_when_run(module: Any, faults: dict[str, Fault], host_callbacks: list[Any]) -> Any:
    """A module that aborts or stalls as it runs, perhaps after its dispatch has returned, if a fault says so."""
    for fault, stop in [("abort_running", _abort), ("hang_running", _hang)]:
        if fault in faults.values():
            module = stablehlo.copy(module)
            host_calls.add(stablehlo.main(module).entry_block, stop, host_callbacks)
    return module


def refusal_when_run(faults: dict[str, Fault]) -> BaseException | None:
    refused = [op for op, fault in faults.items() if fault == "reject_running"]
    return jax.errors.JaxRuntimeError(f"INTERNAL: execution failed: unsupported {refused[0]}") if refused else None


def _hang() -> None:
    time.sleep(3600)


def _abort() -> None:
    sys.stderr.flush()
    os.abort()
