"""What the rules for subnormal numbers share. The CPU's arithmetic takes one for zero, but its other work keeps it."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Value
from metalsafe.ir.rounding import keeps_bits
from metalsafe.rewrites.algorithms.formulas import bits_of, width

BFLOAT16 = np.dtype(jnp.bfloat16)
_MOST_SOURCES = 64


def may_be_subnormal(value: Value, *, given: bool) -> bool:
    """One must be made from bits, or if `given` come from outside."""
    sources = [value]
    for source in itertools.islice(sources, _MOST_SOURCES):  # the list grows on the way
        if source.dtype not in (np.float32, BFLOAT16):
            continue
        if source.scalar is not None:
            is_found = 0 < abs(float(source.scalar)) < np.finfo(np.float32).tiny
        elif (maker := source.maker) is None or maker.blocks:
            is_found = given
        else:
            is_found = maker.name in ("nextafter", "bitcast_convert_type")
            sources += maker.inputs if keeps_bits(maker) else []
        if is_found:
            return True
    return given and len(sources) > _MOST_SOURCES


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
