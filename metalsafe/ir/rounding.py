"""Tells which operations round. A program without any gives the same bits on every device."""

import functools
from typing import Any

from metalsafe.ir.nodes import Op, is_float

_EXACT = frozenset("""
    abs neg sign floor ceil round max min clamp select_n nextafter real imag complex conj copy reduce_precision
    iota broadcast_in_dim reshape squeeze transpose rev slice concatenate pad split stack unstack tile
    dynamic_slice dynamic_update_slice gather scatter scatter-min scatter-max sort top_k approx_top_k
    reduce_max reduce_min cummax cummin reduce_window_max reduce_window_min select_and_gather_add
    bitcast_convert_type optimization_barrier
""".split())  # fmt: skip  # noqa: SIM905


@functools.cache
def is_inexact(dtype: Any) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def rounds(op: Op) -> bool:
    if op.blocks or not any(is_inexact(value.dtype) for value in op.outputs):
        return False
    if op.name == "convert_element_type":  # a compiler may skip the rounding to a small type
        return is_inexact(op.inputs[0].dtype) and op.output.dtype.itemsize < op.inputs[0].dtype.itemsize
    return op.name not in _EXACT or (op.name in ("abs", "sign") and op.inputs[0].dtype.kind == "c")
