"""Tells which operations round. A program without any gives the same bits on every device."""

import functools
from typing import Any

from metalsafe.ir.nodes import CALLBACKS, Block, Op, Value, is_float

_EXACT = frozenset("""
    abs neg sign floor ceil round max min clamp select_n nextafter real imag complex conj copy reduce_precision
    iota broadcast_in_dim reshape squeeze transpose rev slice concatenate pad split stack unstack tile
    dynamic_slice dynamic_update_slice gather scatter scatter-min scatter-max sort top_k approx_top_k
    reduce_max reduce_min cummax cummin reduce_window_max reduce_window_min select_and_gather_add
    bitcast_convert_type optimization_barrier
""".split())  # fmt: skip  # noqa: SIM905
_READ_BITS = CALLBACKS | {"bitcast_convert_type", "nextafter", "sort", "top_k", "eq_to", "lt_to", "le_to"}


@functools.cache
def is_inexact(dtype: Any) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def rounds(op: Op) -> bool:
    if op.blocks or not any(is_inexact(value.dtype) for value in op.outputs):
        return False
    if op.name == "convert_element_type":  # a compiler may skip the rounding to a small type
        return is_inexact(op.inputs[0].dtype) and op.output.dtype.itemsize < op.inputs[0].dtype.itemsize
    return op.name not in _EXACT or (op.name in ("abs", "sign") and op.inputs[0].dtype.kind == "c")


def showing_bits(block: Block, seen: set[Value] | None = None) -> set[Op]:
    """The operations that do no arithmetic, and whose results may be seen before any is done."""
    found, seen = set[Op](), set() if seen is None else seen
    seen.update(block.outputs)
    for op in reversed(block.ops):
        for inner in op.blocks:
            found |= showing_bits(inner, seen)
            seen.update(x for x, taken in zip(op.inputs, inner.inputs) if taken in seen)
        if op.name == "while":  # it may make no trip
            seen.update(x for x, result in zip(op.inputs, op.outputs) if result in seen)
        elif op.name in _READ_BITS:
            seen.update(op.inputs)
        elif not op.blocks and keeps_bits(op) and any(x in seen and is_inexact(x.dtype) for x in op.outputs):
            found.add(op)
            seen.update(op.inputs)
    return found


def keeps_bits(op: Op) -> bool:
    """Whether the CPU hands on a subnormal operand."""
    return op.name == "convert_element_type" or not rounds(op)
