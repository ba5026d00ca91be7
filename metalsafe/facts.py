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
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# With some parameters, or undone by the next operation, they give back an operand.
_MAY_VANISH = MOVES | {
    "convert_element_type", "bitcast_convert_type", "concatenate", "pad", "select_n", "integer_pow",
    "dynamic_update_slice", "scatter",
}  # fmt: skip
# The operand that leaves the other one unchanged. -1 stands for all bits set.
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "mul": 1, "div": 1, "pow": 1, "and": -1}
_ABSORBING = {"and": 0, "or": -1}
_STEPS_FOLLOWED = 16


def describe(op: Op) -> None:
    if op.blocks:
        _describe_control(op)
    elif len(op.outputs) == 1:
        _describe_result(op, op.output)
    elif op.inputs and all(value.foldable for value in op.inputs) and op.name != "optimization_barrier":
        for result in op.outputs:
            result.foldable = True


def _describe_result(op: Op, result: Value) -> None:
    result.foldable = _foldable(op)
    result.broadcast = _broadcast(op)
    if op.name in MOVES:
        result.scalar = op.inputs[0].scalar
    if is_float(result.dtype):
        result.no_nan = _no_nan(op)
    elif result.dtype.kind in "biu" and (bounds := _bounds(op)):
        low, high = limits(result.dtype)
        if low <= bounds[0] <= bounds[1] <= high:  # or else it may wrap around
            result.bounds = bounds
            if bounds[0] == bounds[1] and op.name != "optimization_barrier":  # which is there to hide that
                result.scalar = result.dtype.type(bounds[0])


def _describe_control(op: Op) -> None:
    """A compiler inlines a branch that is always taken, and drops a loop that never runs."""
    if op.name == "cond":
        for result, *choices in zip(op.outputs, *(block.outputs for block in op.blocks)):
            if op.inputs[0].foldable:
                result.foldable = any(value.foldable for value in choices)
                result.broadcast = any(value.broadcast for value in choices)
            if all(value.bounds for value in choices):
                result.bounds = _union(*map(_range, choices))
    elif op.name == "while" and op.blocks[0].outputs[0].foldable:
        for result, start in zip(op.outputs, op.inputs):
            result.foldable, result.broadcast = start.foldable, start.broadcast


def _may_fold_to(value: Value, number: int) -> bool:
    """Whether a compiler may find that every element is this number."""
    if not value.foldable or not value.size:
        return False
    first = value.constant.flat[0] if isinstance(value.constant, np.ndarray) else value.scalar
    return first is None or bool(first == np.int8(number).astype(value.dtype))


def _source(value: Value) -> Value:
    """What a compiler may find that this value is, once it has dropped the steps that change nothing."""
    for _ in range(_STEPS_FOLLOWED):
        op = value.maker
        varying = [x for x in op.inputs if not x.foldable] if op else []
        if op is None or len(varying) != 1 or (varying[0].size != value.size and op.name != "broadcast_in_dim"):
            break
        neutral = op.name in _NEUTRAL and any(_may_fold_to(x, _NEUTRAL[op.name]) for x in op.inputs)
        if not (neutral or op.name in _MAY_VANISH):
            break
        value = varying[0]
    return value


def _foldable(op: Op) -> bool:
    name, inputs = op.name, op.inputs
    if name == "optimization_barrier":
        return False
    if all(value.foldable for value in inputs):
        return True
    if name == "select_n":
        cases = inputs[1:]
        return any(case.foldable for case in cases) and (inputs[0].foldable or len(set(cases)) == 1)
    if name == "concatenate":  # a slice of it may take only the constant
        return any(value.foldable for value in inputs)
    if name in _ABSORBING:
        return any(_may_fold_to(value, _ABSORBING[name]) for value in inputs)
    if name == "xor" or name in _COMPARISONS:
        return not is_float(inputs[0].dtype) and _source(inputs[0]) is _source(inputs[1])
    if name in ("dynamic_update_slice", "scatter"):
        update = inputs[1 if name == "dynamic_update_slice" else 2]
        return update.foldable and update.shape == op.output.shape
    return name == "integer_pow" and op.params["y"] == 0


def _broadcast(op: Op) -> bool:
    name, inputs, result = op.name, op.inputs, op.output

    def stretched(value: Value) -> bool:
        return value.broadcast or (value.ndim > 1 and value.size < result.size)

    if name == "broadcast_in_dim":
        return stretched(inputs[0])
    if name in _NEUTRAL:  # JAX broadcasts their operands as it lowers them
        x, y = inputs
        if x is y:
            return x.broadcast
        return any(stretched(kept) and _may_fold_to(other, _NEUTRAL[name]) for kept, other in ((x, y), (y, x)))
    if name == "select_n":
        return any(case.broadcast for case in inputs[1:])
    if name == "gather":  # at a constant position it is a slice
        return inputs[0].broadcast and inputs[1].foldable
    if name in _MAY_VANISH or (name.startswith("reduce") and op.params.get("axes") == ()):
        return any(value.broadcast for value in inputs)
    return False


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
    if not op.inputs or not all(is_integer(x.dtype) or x.dtype == np.bool_ for x in op.inputs):
        return None
    if name in _PICKS or name == "convert_element_type":
        return _range(op.inputs[0]) if op.inputs[0].size else None
    if name == "gather":
        return None if op.params["mode"].name == "FILL_OR_DROP" else op.inputs[0].bounds
    if name == "dynamic_update_slice":
        return _union(*map(_range, op.inputs[:2]))
    if name in ("scatter-min", "scatter-max") or (name == "scatter" and op.params["update_jaxpr"] is None):
        return _union(*map(_range, op.inputs[::2]))
    if name == "reduce_sum":
        count = op.inputs[0].size // max(op.output.size, 1)
        return _multiply(_range(op.inputs[0]), (count, count))
    if name == "select_n":
        low, high = _range(op.inputs[0])
        cases = op.inputs[1:]
        possible = cases[low : high + 1] if 0 <= low <= high < len(cases) else cases
        return _wrapped_index(*op.inputs) or _union(*map(_range, possible))
    compute = _BY_NAME.get(name)
    return compute(*map(_range, op.inputs)) if compute else None


def _wrapped_index(negative: Value, index: Value, *others: Value) -> Bounds | None:
    """The range of `where(i < 0, i + n, i)`, as in `x[i]` and `i % n`."""
    add = others[0].made_by("add") if len(others) == 1 else None
    if not add or add.inputs[0] is not index or add.inputs[1].scalar is None or not _means_negative(negative, index):
        return None
    (low, high), size = _range(index), int(add.inputs[1].scalar)
    return _union((0, high), (low + size, size - 1)) if low < 0 <= high else None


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
    "concatenate": _union,
    "pad": _union,
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "ge": lambda x, y: _not(_less(x, y)),
    "le": lambda x, y: _not(_less(y, x)),
    "eq": _equal,
    "ne": lambda x, y: _not(_equal(x, y)),
}
