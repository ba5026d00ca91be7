"""Works out what is known of an operation's results from what is known of its operands.

Rules read these facts, so that an index that cannot be out of range is not clamped.
"""

from collections.abc import Callable

import numpy as np

from metalsafe.ir import Op, Value, is_float, is_integer, limits

Bounds = tuple[int, int]

# Their result holds only elements of their first operand.
MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice"})
_PICKS = MOVES | {"optimization_barrier", "reduce_max", "reduce_min", "cummax", "cummin"}
# One constant operand can be enough for a compiler to fold them, or a slice of them.
_FOLDS_WITH_ONE = frozenset({"and", "or", "concatenate", "select_n"})


def describe(op: Op) -> None:
    if len(op.outputs) != 1:
        if op.inputs and all(value.foldable for value in op.inputs) and op.name != "optimization_barrier":
            for result in op.outputs:
                result.foldable = True
        return
    result = op.output
    result.foldable = _foldable(op)
    if op.name in MOVES:
        result.scalar = op.inputs[0].scalar
    if is_float(result.dtype):
        result.no_nan = _no_nan(op)
    elif result.dtype.kind in "biu" and (bounds := _bounds(op)):
        low, high = limits(result.dtype)
        if low <= bounds[0] <= bounds[1] <= high:  # or else it may wrap around
            result.bounds = bounds
            if bounds[0] == bounds[1]:
                result.scalar = result.dtype.type(bounds[0])


def _foldable(op: Op) -> bool:
    if op.name == "optimization_barrier" or op.blocks:
        return False
    if op.name == "select_n":
        return op.inputs[0].foldable and any(case.foldable for case in op.inputs[1:])
    if op.name in _FOLDS_WITH_ONE:
        return any(value.foldable for value in op.inputs)
    return all(value.foldable for value in op.inputs)


def _no_nan(op: Op) -> bool:
    if op.name == "convert_element_type":
        source = op.inputs[0]
        return source.dtype.kind in "biu" or (source.no_nan and op.output.dtype.itemsize > 1)
    if op.name in _PICKS or op.name in ("abs", "neg", "exp", "floor", "ceil", "round", "sign", "tanh"):
        return op.inputs[0].no_nan
    if op.name in ("max", "min", "clamp", "concatenate", "pad", "select_n"):
        return all(value.no_nan for value in op.inputs if is_float(value.dtype))
    return op.name == "iota"


def _range(value: Value) -> Bounds:
    return value.bounds or limits(value.dtype)


def _union(*ranges: Bounds) -> Bounds:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _bounds(op: Op) -> Bounds | None:
    name = op.name
    if name == "iota":
        return 0, op.output.shape[op.params["dimension"]] - 1
    if name in ("argmax", "argmin"):
        return 0, op.inputs[0].shape[op.params["axes"][0]] - 1
    if not op.inputs or op.blocks or not all(is_integer(x.dtype) or x.dtype == np.bool_ for x in op.inputs):
        return None
    if name in _PICKS or name == "convert_element_type":
        return _range(op.inputs[0]) if op.inputs[0].size else None
    if name == "gather":
        return None if op.params["mode"].name == "FILL_OR_DROP" else op.inputs[0].bounds
    if name == "select_n":
        low, high = _range(op.inputs[0])
        cases = op.inputs[1:]
        return _union(*map(_range, cases[low : high + 1] if 0 <= low <= high < len(cases) else cases))
    compute = _BY_NAME.get(name)
    return compute(*map(_range, op.inputs)) if compute else None


def _multiply(x: Bounds, y: Bounds) -> Bounds:
    products = [a * b for a in x for b in y]
    return min(products), max(products)


def _remainder(x: Bounds, y: Bounds) -> Bounds | None:
    return (0 if x[0] >= 0 else 1 - y[1], max(0, min(x[1], y[1] - 1))) if y[0] > 0 else None


def _and(x: Bounds, y: Bounds) -> Bounds | None:
    highs = [high for low, high in (x, y) if low >= 0]
    return (0, min(highs)) if highs else None


def _less(x: Bounds, y: Bounds) -> Bounds:
    return int(x[1] < y[0]), int(x[0] < y[1])


def _not(x: Bounds) -> Bounds:
    return 1 - x[1], 1 - x[0]


def _equal(x: Bounds, y: Bounds) -> Bounds:
    return int(x[0] == x[1] == y[0] == y[1]), int(x[0] <= y[1] and y[0] <= x[1])


def _max(x: Bounds, y: Bounds) -> Bounds:
    return max(x[0], y[0]), max(x[1], y[1])


def _min(x: Bounds, y: Bounds) -> Bounds:
    return min(x[0], y[0]), min(x[1], y[1])


_BY_NAME: dict[str, Callable[..., Bounds | None]] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "neg": lambda x: (-x[1], -x[0]),
    "mul": _multiply,
    "div": lambda x, y: (x[0] // y[1], x[1] // y[0]) if x[0] >= 0 and y[0] > 0 else None,
    "rem": _remainder,
    "and": _and,
    "shift_right_logical": lambda x, n: (0, x[1] >> n[0]) if x[0] >= 0 and 0 <= n[0] < 64 else None,
    "max": _max,
    "min": _min,
    "clamp": lambda low, x, high: _min(_max(x, low), high),
    "concatenate": _union,
    "pad": _union,
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "ge": lambda x, y: _not(_less(x, y)),
    "le": lambda x, y: _not(_less(y, x)),
    "eq": _equal,
    "ne": lambda x, y: _not(_equal(x, y)),
}
