"""Changes what a StableHLO module computes, by calls of array functions."""

import concurrent.futures
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.interpreters import mlir
from jax._src.lib.mlir.dialects import func

from . import stablehlo
from .backend import enable_x64

Function = Callable[..., Any]


class Editor:
    """Edits a copy of a module. Each function gets arrays and, by keyword, the options."""

    def __init__(self, module: Any) -> None:
        self._module = stablehlo.copy(module)
        self.originals = list(stablehlo.nested(self._module.operation))
        self._replaced: set[Any] = set()
        self._merged: dict[Hashable, Any] = {}

    def has_replaced(self, op: Any) -> bool:
        return op in self._replaced

    def finish(self) -> Any:
        for op in [op for op in reversed(self.originals) if op in self._replaced]:
            op.erase()
        return self._module

    def replace(self, op: Any, function: Function, operands: Iterable[Any], **options: Hashable) -> None:
        """Has the function compute the operation's results."""
        call = self._call(op, function, list(operands), op.results, options)
        for old, new in zip(op.results, call.results, strict=True):
            old.replace_all_uses_with(new)
        self._replaced.add(op)

    def change_operand(self, op: Any, position: int, function: Function, **options: Hashable) -> None:
        operand = op.operands[position]
        op.operands[position] = self._call(op, function, [operand], [operand], options).result

    def change_result(self, op: Any, function: Function, **options: Hashable) -> None:
        """The function gets the right result, and then the operands."""
        call = self._call(op, function, [op.result, *op.operands], op.results, options)
        call.move_after(op)
        op.result.replace_all_uses_with(call.result)
        call.operands[0] = op.result

    def _call(self, before: Any, function: Function, operands: list[Any], like: Any, options: dict[str, Any]) -> Any:
        key = function, stablehlo.specs(operands), stablehlo.specs(like), tuple(options.items())
        with self._module.context, before.location, mlir.ir.InsertionPoint(before):
            if key not in self._merged:
                model = mlir.ir.Module.parse(_lowered(*key))
                self._merged[key] = mlir.merge_mlir_modules(self._module, "model", model)
            return func.CallOp([value.type for value in like], self._merged[key], operands).operation


@functools.lru_cache(maxsize=256)
def _lowered(function: Function, operands: tuple[Any, ...], out: tuple[Any, ...], options: tuple[Any, ...]) -> bytes:
    def model(*arrays: Any) -> list[Any]:
        results = jax.tree.leaves(function(*arrays, **dict(options)))
        return [jnp.asarray(x, spec.dtype) for x, spec in zip(results, out, strict=True)]

    def lower() -> bytes:
        wide = any(spec.dtype.name in ("int64", "uint64", "float64", "complex128") for spec in (*operands, *out))
        with enable_x64(wide), stablehlo.with_constants_inside(), jax.default_device(jax.devices("cpu")[0]):
            return mlir.module_to_bytecode(jax.jit(model, keep_unused=True).lower(*operands).compiler_ir())

    # JAX keeps traces and option scopes per thread, so in a fresh one the caller's cannot leak in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lower).result()
