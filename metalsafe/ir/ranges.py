"""The least and the greatest value that an integer result can have."""

from collections.abc import Callable

import numpy as np

from metalsafe.ir.folding import MOVES
from metalsafe.ir.nodes import Op, Value, is_integer, limits

Bounds = tuple[int, int]
PICKS = MOVES | {"optimization_barrier", "reduce_max", "reduce_min", "cummax", "cummin"}


def range_of(value: Value) -> Bounds:
    return value.bounds or limits(value.dtype)


def union(*ranges: Bounds) -> Bounds:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def bounds_of(op: Op) -> Bounds | None:
    name = op.name
    if name == "iota":
        return 0, op.output.shape[op.params["dimension"]] - 1
    if name in ("argmax", "argmin"):
        return 0, op.inputs[0].shape[op.params["axes"][0]] - 1
    if not op.inputs or not all(is_integer(x.dtype) or x.dtype == np.bool_ for x in op.inputs):
        return None
    if name in PICKS or name == "convert_element_type":
        return range_of(op.inputs[0]) if op.inputs[0].size else None
    if name == "gather":
        return None if op.params["mode"].name == "FILL_OR_DROP" else op.inputs[0].bounds
    if name == "dynamic_update_slice":
        return union(*map(range_of, op.inputs[:2]))
    if name in ("scatter-min", "scatter-max") or (name == "scatter" and op.params["update_jaxpr"] is None):
        return union(*map(range_of, op.inputs[::2]))
    if name == "reduce_sum":
        count = op.inputs[0].size // max(op.output.size, 1)
        return _multiply(range_of(op.inputs[0]), (count, count))
    if name == "select_n":
        low, high = range_of(op.inputs[0])
        cases = op.inputs[1:]
        possible = cases[low : high + 1] if 0 <= low <= high < len(cases) else cases
        return _wrapped_index(*op.inputs) or union(*map(range_of, possible))
    compute = _BY_NAME.get(name)
    return compute(*map(range_of, op.inputs)) if compute else None


def _wrapped_index(negative: Value, index: Value, *others: Value) -> Bounds | None:
    """The range of `where(i < 0, i + n, i)`, as in `x[i]` and `i % n`."""
    add = others[0].made_by("add") if len(others) == 1 else None
    if not add or add.inputs[0] is not index or add.inputs[1].scalar is None or not _means_negative(negative, index):
        return None
    (low, high), size = range_of(index), int(add.inputs[1].scalar)
    return union((0, high), (low + size, size - 1)) if low < 0 <= high else None


def _means_negative(flag: Value, x: Value) -> bool:
    def with_zero(value: Value, name: str) -> Value | None:
        op = value.made_by(name)
        return op.inputs[0] if op and op.inputs[1].scalar == 0 else None

    if isinstance(flag.constant, np.ndarray) and isinstance(x.constant, np.ndarray):
        return np.array_equal(flag.constant, x.constant < 0)
    if both := flag.made_by("and"):
        return with_zero(both.inputs[1], "ne") is x and _means_negative(both.inputs[0], x)
    return with_zero(with_zero(flag, "ne") or flag, "lt") is x


def _multiply(x: Bounds, y: Bounds) -> Bounds:
    products = [a * b for a in x for b in y]
    return min(products), max(products)


def _remainder(x: Bounds, y: Bounds) -> Bounds | None:
    return (0 if x[0] >= 0 else 1 - y[1], max(0, min(x[1], y[1] - 1))) if y[0] > 0 else None


def _and(x: Bounds, y: Bounds) -> Bounds | None:
    highs = [high for low, high in (x, y) if low >= 0]
    return (0, min(highs)) if highs else None


def _bits_of_either(x: Bounds, y: Bounds) -> Bounds | None:
    return (0, 2 ** max(x[1], y[1]).bit_length() - 1) if x[0] >= 0 and y[0] >= 0 else None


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
    "or": _bits_of_either,
    "xor": _bits_of_either,
    "abs": lambda x: (max(x[0], -x[1], 0), max(-x[0], x[1])),
    "shift_right_logical": lambda x, n: (0, x[1] >> n[0]) if x[0] >= 0 and 0 <= n[0] < 64 else None,
    "max": _max,
    "min": _min,
    "clamp": lambda low, x, high: _min(_max(x, low), high),
    "concatenate": union,
    "pad": union,
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "ge": lambda x, y: _not(_less(x, y)),
    "le": lambda x, y: _not(_less(y, x)),
    "eq": _equal,
    "ne": lambda x, y: _not(_equal(x, y)),
}
