"""What the plugin's compiler may fold away."""

import numpy as np

from metalsafe.ir.nodes import Op, Value, is_float

# Their result holds only elements of their first operand.
MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice"})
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


def is_foldable(op: Op) -> bool:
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


def is_broadcast(op: Op) -> bool:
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
