"""Works out what is known of an operation's results from what is known of its operands.

Rules read these facts, so that an index that cannot be out of range is not clamped.
"""

from metalsafe.ir.folding import MOVES, is_broadcast, is_foldable
from metalsafe.ir.nodes import Op, Value, is_float, limits
from metalsafe.ir.ranges import PICKS, bounds_of, range_of, union


def describe(op: Op) -> None:
    if op.blocks:
        _describe_control(op)
    elif len(op.outputs) == 1:
        _describe_result(op, op.output)
    elif op.inputs and all(value.foldable for value in op.inputs) and op.name != "optimization_barrier":
        for result in op.outputs:
            result.foldable = True


def _describe_result(op: Op, result: Value) -> None:
    result.foldable = is_foldable(op)
    result.broadcast = is_broadcast(op)
    if op.name in MOVES:
        result.scalar = op.inputs[0].scalar
    if is_float(result.dtype):
        result.no_nan = _no_nan(op)
    elif result.dtype.kind in "biu" and (bounds := bounds_of(op)):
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
                result.bounds = union(*map(range_of, choices))
    elif op.name == "while" and op.blocks[0].outputs[0].foldable:
        for result, start in zip(op.outputs, op.inputs):
            result.foldable, result.broadcast = start.foldable, start.broadcast


def _no_nan(op: Op) -> bool:
    if op.name == "convert_element_type":
        source = op.inputs[0]
        return source.dtype.kind in "biu" or (source.no_nan and op.output.dtype.itemsize > 1)
    if op.name in PICKS or op.name in ("abs", "neg", "exp", "floor", "ceil", "round", "sign", "tanh"):
        return op.inputs[0].no_nan
    if op.name in ("max", "min", "clamp", "concatenate", "pad", "select_n"):
        return all(value.no_nan for value in op.inputs if is_float(value.dtype))
    return op.name == "iota"
