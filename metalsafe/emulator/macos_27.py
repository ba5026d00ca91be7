"""Patterns of several operations on which the graph compiler of macOS 27 aborted for other frameworks."""

from collections.abc import Iterator

import numpy as np

from .mps.parse import Block, Op, Type

_BETWEEN = {"mps.multiply", "mps.add", "mps.subtract", "mps.divide", "mps.select", "mps.cast", "mps.permute"}


def in_program(body: Block) -> Iterator[str]:
    def starts_from_zeros(loop: Op) -> bool:
        return any("float" in x.dtype.name and not np.any(x) for x in loop.constants.values())

    if sum(op.name == "scf.while" and starts_from_zeros(op) for op in body.walk()) > 1:
        yield "several loops whose float carries start as constant zeros, on macOS 27 (coreai-onnx)"


def in_op(op: Op, types: dict[str, Type], makers: dict[str, Op]) -> Iterator[str]:
    def made_by(name: str, kind: str) -> Op | None:
        return makers[name] if name in makers and makers[name].name == kind else None

    if op.name == "mps.reshape" and (product := made_by(op.operands[0], "mps.matmul")):
        flattened = made_by(product.operands[0], "mps.reshape")
        if flattened and len(flattened.types[0].shape) == 2:
            before = types[flattened.operands[0]].shape
            if len(before) == 5 and before.count(1) >= 2 and before[-1] == flattened.types[0].shape[-1]:
                yield "a product between reshapes of five axes, two of size 1, on macOS 27 (pytorch#187201)"
    elif op.name == "mps.add" and len(_reached(op.operands, "mps.pad", {"mps.add"}, makers)) >= 12:
        yield "a sum of 12 or more padded arrays, on macOS 27 (coreai-onnx)"
    elif op.name == "mps.matmul" and (weights := made_by(op.operands[0], "mps.divide")):
        exponential = made_by(weights.operands[0], "mps.exponent")
        for scores in _reached(exponential.operands, "mps.matmul", _BETWEEN, makers) if exponential else ():
            if 1 < op.types[0].shape[-1] < types[scores.operands[0]].shape[-1]:
                yield "an attention whose keys are wider than its values, on macOS 27 (coreai-onnx)"


def _reached(names: list[str], kind: str, through: set[str], makers: dict[str, Op]) -> list[Op]:
    """The operations of one kind that these values come from, through operations of other kinds alone."""
    pending, seen = list(names), set()
    while pending:
        if (name := pending.pop()) in makers and name not in seen:
            seen.add(name)
            pending += makers[name].operands if makers[name].name in through else []
    return [makers[name] for name in seen if makers[name].name == kind]
