"""Reads a StableHLO module through JAX's MLIR bindings."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax._src import config
from jax._src.interpreters import mlir

from .gaps import Operation, Tensor

_SPELLED = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_KINDS = {"f": "float", "i": "int", "ui": "uint"}


def text(module: Any) -> str:
    """The module without source locations, and with every operation's name in quotes."""
    return module.operation.get_asm(enable_debug_info=False, print_generic_op_form=True)


def symbol(op: Any) -> str:
    """The name of a module or a function."""
    return str(op.operation.attributes["sym_name"]).strip('"')


def functions(module: Any) -> dict[str, Any]:
    return {symbol(op): op for op in module.body.operations if op.operation.name == "func.func"}


def main(module: Any) -> Any:
    return functions(module)["main"]


def target(op: Any) -> str:
    """What a custom call calls; "" for any other operation."""
    return op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else ""


def copy(module: Any) -> Any:
    """JAX keeps a module and may compile or print it again, so the stand-in changes only copies."""
    return mlir.ir.Module.parse(mlir.module_to_bytecode(module), module.context)


def signature(module: Any) -> tuple[list[jax.ShapeDtypeStruct], list[jax.ShapeDtypeStruct]]:
    function = main(module).type
    inputs, outputs = (list(map(_tensor, types)) for types in (function.inputs, function.results))
    return [_spec(tensor) for tensor in inputs], [_spec(tensor) for tensor in outputs]


def specs(values: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(_spec(_tensor(value.type)) for value in values)


def with_constants_inside() -> Any:
    """Newer JAX turns constants over 1 KiB into arguments, which would change a function's signature."""
    return getattr(config, "embedded_constants_max_bytes", contextlib.nullcontext)(2**62)


def nested(op: Any) -> Iterator[Any]:
    """The operations in an operation's regions, to any depth."""
    for inner in _children(op):
        yield inner
        yield from nested(inner)


def operations(module: Any) -> Iterator[Operation]:
    """All that `main` can reach, after one named "arguments" whose results are the program's arguments."""
    known = functions(module)
    yield Operation("arguments", results=tuple(map(_tensor, known["main"].type.inputs)))
    pending = [(op, False) for op in _children(known["main"])]
    seen = set()
    while pending:
        op, in_control = pending.pop()
        described = _describe(op, in_control)
        yield described
        pending += [(inner, in_control or op.name in _CONTROL_FLOW) for inner in _children(op)]
        callee = described.attributes.get("callee") or described.attributes.get("decomposition")
        if callee and (callee, in_control) not in seen:
            seen.add((callee, in_control))
            pending += [(inner, in_control) for inner in _children(known[callee.strip('@"')])]


def _children(op: Any) -> list[Any]:
    return [inner.operation for region in op.regions for block in region for inner in block]


def _describe(op: Any, in_control: bool) -> Operation:
    names = ("callee", "decomposition", "call_target_name", "unique_indices", "algorithm")  # never a large constant
    return Operation(
        op.name,
        tuple(_tensor(value.type) for value in op.operands),
        tuple(_tensor(value.type) for value in op.results),
        {name: str(op.attributes[name]) for name in names if name in op.attributes},
        tuple(inner.name for inner in _children(op) if inner.name != "stablehlo.return"),
        in_control,
        of_constants=all(_is_constant(value) for value in op.operands),
    )


def _is_constant(value: Any) -> bool:
    return not isinstance(value.owner, mlir.ir.Block) and value.owner.operation.name == "stablehlo.constant"


def _tensor(type: Any) -> Tensor:
    if not str(type).startswith("tensor<"):
        return Tensor((), "token")
    tensor = mlir.ir.RankedTensorType(type)
    name = str(tensor.element_type)
    dtype = _SPELLED.get(name) or re.sub(r"^(f|i|ui)(?=\d)", lambda kind: _KINDS[kind[0]], name)
    return Tensor(tuple(tensor.shape), dtype)


def _spec(tensor: Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tensor.shape, np.dtype(tensor.dtype))
