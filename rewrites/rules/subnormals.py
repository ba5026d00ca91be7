"""What the rules for subnormal numbers share. The CPU's arithmetic takes one for zero, but its other work keeps it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Value
from metalsafe.ir.rounding import keeps_bits
from metalsafe.rewrites.algorithms.formulas import bits_of, width

BFLOAT16 = np.dtype(jnp.bfloat16)


def may_be_subnormal(value: Value, *, given: bool, depth: int = 8) -> bool:
    """One must be made from bits, or if `given` come from outside."""
    if value.dtype not in (np.float32, BFLOAT16):
        return False
    if value.scalar is not None:
        return bool(0 < abs(float(value.scalar)) < np.finfo(np.float32).tiny)
    if (maker := value.maker) is None or maker.blocks or not depth:
        return given
    if maker.name in ("nextafter", "bitcast_convert_type"):
        return True
    return keeps_bits(maker) and any(may_be_subnormal(x, given=given, depth=depth - 1) for x in maker.inputs)


def on_bits(operation: str, operands: tuple[Any, ...], dtype: Any) -> Any:
    """`abs`, `neg`, `select_n`, or a cast between float32 and bfloat16."""
    bits = bits_of(x := operands[-1])
    sign = bits.dtype.type(1 << (width(x.dtype) - 1))
    if operation == "select_n":
        bits = lax.select_n(operands[0], *map(bits_of, operands[1:]))
    elif operation in ("abs", "neg"):
        bits = bits & ~sign if operation == "abs" else bits ^ sign
    elif x.dtype == BFLOAT16:
        bits = bits.astype(np.uint32) << 16
    else:
        to_even = bits + 0x7FFF + ((bits >> 16) & 1)
        bits = (lax.select(x != x, bits | 0x400000, to_even) >> 16).astype(np.uint16)
    return lax.bitcast_convert_type(bits, dtype)
