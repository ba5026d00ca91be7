"""Appends operations to a block, noting what is known of each result and dropping those that compute nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from metalsafe.ir import facts
from metalsafe.ir.nodes import Block, Op, Type, Value, constant

Body = Callable[..., Sequence[Value]]


class Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []

    def add(self, op: Op) -> list[Value]:
        """Appends a new operation, and returns the values that stand for its results."""
        if not op.blocks and not op.must_run:
            if all(0 in value.shape for value in op.outputs):
                return [empty(value.type) for value in op.outputs]
            if (simpler := _simplified(op)) is not None:
                return [simpler]
        facts.describe(op)
        self.ops.append(op)
        return [empty(value.type) if 0 in value.shape else value for value in op.outputs]

    def block(self, inputs: list[Value], body: Body) -> Block:
        """The block of the operations that `body(*inputs)` adds."""
        outer, self.ops = self.ops, []
        try:
            outputs = list(body(*inputs))
            return Block(inputs, self.ops, outputs)
        finally:
            self.ops = outer


def new_op(name: str, primitive: Any, params: dict[str, Any], inputs: Sequence[Value], types: Sequence[Type]) -> Op:
    op = Op(name, primitive, params, list(inputs), [])
    op.outputs = [Value(shape, dtype, op) for shape, dtype in types]
    return op


def empty(type: Type) -> Value:
    return constant(np.zeros(*type))


def _simplified(op: Op) -> Value | None:
    """An existing value that equals the operation's one result."""
    if op.name == "convert_element_type":
        (source,), target = op.inputs, op.output.dtype
        if source.dtype == target:
            return source
        # Under x64 every Python number is a 64-bit constant, which must not reach the GPU.
        if isinstance(source.constant, np.ndarray) and not source.shape and _converts_as_numpy(source.dtype, target):
            with np.errstate(all="ignore"):
                return constant(source.constant.astype(target))
    elif op.name in ("reshape", "broadcast_in_dim", "slice", "squeeze") and op.inputs[0].shape == op.output.shape:
        axes = op.params.get("dimensions") or op.params.get("broadcast_dimensions") or ()
        return op.inputs[0] if list(axes) == sorted(axes) else None
    elif op.name == "select_n" and (which := op.inputs[0].scalar) is not None and 0 <= which < len(op.inputs) - 1:
        return op.inputs[1 + int(which)]
    return None


def _converts_as_numpy(source: Any, target: Any) -> bool:
    """Whether this widens the kind of number, or keeps it. Only there do NumPy and XLA surely agree."""
    kinds = {"b": "biufc", "i": "biufc", "u": "biufc", "f": "fc", "c": "c"}.get(source.kind, "")
    return target.kind in kinds or ("f" in kinds and target.name == "bfloat16")
