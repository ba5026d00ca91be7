"""What the plugin's compiler may fold away, as one table, and the questions that the rules ask of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from metalsafe.ir.nodes import Op, Value, is_float

# Their result holds only elements of their first operand.
MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_STEPS_FOLLOWED = 16


class Fold(NamedTuple):
    """How an operation may vanish, leaving one of its operands. For a number, -1 stands for all bits set."""

    operands: slice = slice(None)  # those that may be left
    neutral: int | None = None  # it vanishes only beside this constant, or for two equal operands
    absorbing: int | None = None  # beside this constant, the constant is left
    seen: Callable[[Op], bool] = lambda _: True  # where the plugin's compiler does it; elsewhere it is only suspected


_FIRST = slice(1)
# An operation that is not here has never been seen to fold, and None says that no compiler could fold it.
FOLDS: dict[str, Fold | None] = {
    # With some parameters, or undone by the next operation, they give back an operand.
    **dict.fromkeys((*MOVES, "convert_element_type", "bitcast_convert_type", "integer_pow"), Fold(_FIRST)),
    **dict.fromkeys(("concatenate", "pad", "dynamic_update_slice", "scatter"), Fold()),
    "select_n": Fold(slice(1, None)),
    "gather": Fold(_FIRST, seen=lambda op: op.inputs[1].foldable),  # at a constant position it is a slice
    **dict.fromkeys(("add", "sub", "xor"), Fold(neutral=0)),
    **dict.fromkeys(("mul", "div", "pow"), Fold(neutral=1)),
    "or": Fold(neutral=0, absorbing=-1),
    "and": Fold(neutral=-1, absorbing=0),
    **dict.fromkeys(
        ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_xor"),
        Fold(seen=lambda op: not op.params["axes"]),
    ),
    # In pairs, beside an infinity, or along an axis of one element.
    **dict.fromkeys(("neg", "abs", "max", "min", "sort"), Fold(seen=lambda _: False)),
    **dict.fromkeys(("optimization_barrier", "sin", "cos", "exp", "log", "sqrt", "rsqrt", "erf"), None),
    **dict.fromkeys(("dot_general", "conv_general_dilated"), None),
}


def survivors(op: Op, *, suspected: bool = False, barriers: bool = False) -> list[Value]:
    """The operands that may be left in the place of the result, perhaps moved, stretched or converted.

    Two options are for defects of macOS, whose own compiler comes after the plugin's and cannot be watched.
    `suspected` adds the folds that any compiler might make, and `barriers` looks through a barrier.
    """
    if op.name == "optimization_barrier" and barriers:
        return op.inputs
    fold = FOLDS.get(op.name)
    if fold is None or not (suspected or fold.seen(op)):
        return []
    if fold.neutral is None:
        return op.inputs[fold.operands]
    x, y = op.inputs
    return [x] if x is y else [kept for kept, other in ((x, y), (y, x)) if _may_equal(other, fold.neutral)]


def _may_equal(value: Value, number: int) -> bool:
    """Whether a compiler may find that every element is this number."""
    if not value.foldable or not value.size:
        return False
    first = value.constant.flat[0] if isinstance(value.constant, np.ndarray) else value.scalar
    return first is None or bool(first == np.int8(number).astype(value.dtype))


def may_fold_to(name: str, value: Value, depth: int = 8) -> bool:
    """Whether the result of an operation with this name may be left in the value's place."""
    op = value.maker
    if op is None:
        return False
    if op.name == name or op.blocks or not depth:
        return True
    return any(may_fold_to(name, x, depth - 1) for x in survivors(op) if x.size >= value.size)


def is_surely_computed(op: Op) -> bool:
    """Whether the result cannot be folded into an operand or a constant. An operation that is not listed may be."""
    if op.name not in FOLDS or op.output.foldable or op.output.scalar is not None:
        return False
    if op.name in ("add", "sub", "mul", "div"):  # a product with 0 is a constant, for integers
        return not survivors(op) and not any(_may_equal(x, 0) for x in op.inputs)
    return FOLDS[op.name] is None


def _source(value: Value) -> Value:
    """What a compiler may find that this value is, once it has dropped the steps that change nothing."""
    for _ in range(_STEPS_FOLLOWED):
        op = value.maker
        varying = [x for x in op.inputs if not x.foldable] if op else []
        if op is None or len(varying) != 1 or (varying[0].size != value.size and op.name != "broadcast_in_dim"):
            break
        if varying[0] not in survivors(op) and op.name != "select_n":  # of constants, it may be its own condition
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
    if (fold := FOLDS.get(name)) and fold.absorbing is not None:
        return any(_may_equal(value, fold.absorbing) for value in inputs)
    if name == "xor" or name in _COMPARISONS:
        return not is_float(inputs[0].dtype) and _source(inputs[0]) is _source(inputs[1])
    if name in ("dynamic_update_slice", "scatter"):
        update = inputs[1 if name == "dynamic_update_slice" else 2]
        return update.foldable and update.shape == op.output.shape
    return name == "integer_pow" and op.params["y"] == 0


def is_broadcast(op: Op) -> bool:
    fold = FOLDS.get(op.name)
    # JAX broadcasts the operands of arithmetic as it lowers it.
    stretches = op.name == "broadcast_in_dim" or (fold is not None and fold.neutral is not None)
    return any(x.broadcast or (stretches and x.ndim > 1 and x.size < op.output.size) for x in survivors(op))
