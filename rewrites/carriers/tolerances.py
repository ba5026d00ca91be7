"""Warns of a float64 loop that may never meet its tolerance once it is narrowed to float32."""

import numpy as np

from metalsafe.errors import warn
from metalsafe.ir.nodes import Block, Op, Value, is_float
from metalsafe.ir.source_lines import Place, place_of

_RESOLUTION = float(np.finfo(np.float32).eps)
_told: set[Place] = set()


def warn_of_tolerances(block: Block) -> None:
    """Once for each loop in the user's code."""
    for loop in (op for op in block.walk() if op.name == "while"):
        tolerances = (_tolerance(x) for op in _comparisons(loop) for x in op.inputs)
        least = min((x for x in tolerances if x), default=1.0)
        if least < _RESOLUTION and (place := place_of(loop)) not in _told:
            _told.add(place)
            warn(
                f"the loop at {place} tests a tolerance of {least:g}, but with METALSAFE_FLOAT64=float32 the GPU "
                f"resolves only {_RESOLUTION:.1g} of a value, so the loop may run to its cap, or for ever. "
                "Use a tolerance of 1e-6 or more, or METALSAFE_FLOAT64=cpu."
            )


def _comparisons(loop: Op) -> list[Op]:
    """Those of float64 that decide whether it goes on, perhaps through a flag that the body sets."""
    condition, body = loop.blocks
    carried = dict(zip([*condition.inputs, *body.inputs], body.outputs * 2))
    inside, pending, seen, found = set(loop.walk()), list(condition.outputs), set(), []
    while pending:
        if (value := pending.pop()) in seen or is_float(value.dtype):
            continue
        seen.add(value)
        if value in carried:
            pending.append(carried[value])
        elif (op := value.maker) and op in inside:
            if op.name in ("lt", "le", "gt", "ge") and op.inputs[0].dtype == np.float64:
                found.append(op)
            pending += [*op.inputs, *(x for inner in op.blocks for x in inner.outputs)]
    return found


def _tolerance(value: Value, depth: int = 8) -> float | None:
    """The constant in `tol`, `tol**2`, `rtol * x`, or the larger one in `atol + rtol * x`. None for another form."""
    op = value.maker
    if value.scalar is not None:
        return abs(float(value.scalar))
    if op is None or not depth:
        return None
    known = [x for x in (_tolerance(operand, depth - 1) for operand in op.inputs[:2]) if x is not None]
    if op.name in ("mul", "integer_pow", "broadcast_in_dim", "convert_element_type"):
        return min(known, default=None)
    is_floor = len(known) == 1 and any(x.scalar is not None for x in op.inputs)  # as in `x + 1e-30`
    return max(known, default=None) if op.name in ("add", "max") and not is_floor else None
