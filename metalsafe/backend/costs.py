"""Estimates the work of an operation from its shapes, since the plugins have no cost analysis."""

import math
from typing import Any

from metalsafe.compat.jaxprs import inner_jaxprs, opened
from metalsafe.ir.builder import new_op
from metalsafe.ir.expansions import stored_type
from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.passes import plainer_form
from metalsafe.ir.reader import is_array

UNKNOWN_TRIPS = 100  # taken for a while loop

VIEWS = frozenset({"reshape", "squeeze", "broadcast_in_dim", "optimization_barrier", "bitcast_convert_type"})
_WINDOWED = frozenset({"dynamic_slice", "slice", "gather"})
# Operations per rows x columns x the lesser of the two.
CUBIC = {"cholesky": 1 / 3, "lu": 2 / 3, "geqrf": 4 / 3, "householder_product": 4 / 3, "triangular_solve": 1}
CUBIC |= {"eigh": 9, "svd": 20, "eig": 25, "schur": 25, "hessenberg": 10 / 3, "tridiagonal": 4 / 3, "geqp3": 2}
CUBIC |= {"ormqr": 4}
_APPLIED = frozenset({"triangular_solve", "ormqr"})  # their work grows with the result, not with the matrix
_ARITHMETIC = frozenset("""
    abs neg sign floor ceil round is_finite add sub mul div rem integer_pow max min clamp sqrt rsqrt not and or xor
    shift_left shift_right_logical shift_right_arithmetic eq ne lt le gt ge select_n convert_element_type iota
""".split())  # fmt: skip  # noqa: SIM905
_INDEXING = VIEWS - {"optimization_barrier"} | {"slice"}


def trips(op: Op) -> int:
    if op.name == "cond":
        return 1
    return op.params.get("length") or op.params.get("trips") or _usual_trips(op) or UNKNOWN_TRIPS


def _usual_trips(loop: Op) -> int | None:
    """Of an iteration that a rule made, whose test is `(count < most) & unfinished`. It needs about a third of them."""
    if not loop.blocks or loop.origin is None or loop.origin.blocks:
        return None
    both = loop.blocks[0].outputs[0].made_by("and")
    below = both and both.inputs[0].made_by("lt")
    return math.ceil(below.inputs[1].scalar / 3) if below and below.inputs[1].scalar is not None else None


def runs(op: Op) -> float:
    """How often each of its blocks runs, with a cond's branches taken to be equally likely."""
    return 1 / len(op.blocks) if op.name == "cond" else trips(op)


def is_open(op: Op) -> bool:
    """Whether only the data tells this loop's trips."""
    return op.name == "while" and "trips" not in op.params


def flops(op: Op) -> float:
    """The work of one run: of every trip of a loop, and of the mean branch of a cond."""
    if op.blocks:
        return runs(op) * sum(flops(inner) for block in op.blocks for inner in block.ops)
    if op.name in VIEWS or not op.outputs:
        return 0.0
    if (plain := plainer_form(op)) is not None:
        return sum(map(flops, plain.ops))
    size = max(value.size for value in op.outputs) * (4 if op.output.dtype.kind == "c" else 1)
    if op.name == "dot_general":
        return 2.0 * size * math.prod(op.inputs[0].shape[axis] for axis in op.params["dimension_numbers"][0][0])
    if op.name == "conv_general_dilated":
        kernel = op.inputs[1]
        return 2.0 * size * kernel.size / max(kernel.shape[op.params["dimension_numbers"].rhs_spec[0]], 1)
    if op.name in CUBIC:
        side, matrix = min(op.inputs[0].shape[-2:]), op.output if op.name in _APPLIED else op.inputs[0]
        return CUBIC[op.name] * side * matrix.size * (4 if matrix.dtype.kind == "c" else 1)
    if op.name == "fft":
        return 5.0 * op.output.size * math.log2(max(math.prod(op.params["fft_lengths"]), 2))
    if op.name in ("sort", "top_k"):
        return op.inputs[0].size * math.log2(max(op.inputs[0].shape[op.params.get("dimension", -1)], 2))
    if op.name == "threefry2x32":
        return 100.0 * size
    if "window_dimensions" in op.params:
        return float(size * math.prod(op.params["window_dimensions"]))
    if op.name == "dynamic_update_slice" or op.name.startswith("scatter"):
        return float(op.inputs[1 if op.name == "dynamic_update_slice" else 2].size)
    return float(size if op.name in _WINDOWED else max([size, *(value.size for value in op.inputs)]))


def unread_flops(jaxpr: Any) -> float:
    """The work of a program that the engine does not read. What takes or gives other things than arrays has none."""
    total = 0.0
    for eqn in opened(jaxpr)[0].eqns:
        avals = [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars]
        inner = [unread_flops(body) for body in inner_jaxprs(eqn)]
        op = new_op(eqn.primitive.name, eqn.primitive, eqn.params, [], [])
        if op.name in ("while", "scan", "cond"):
            total += sum(inner) / len(inner) if op.name == "cond" else sum(inner) * trips(op)
            continue
        total += sum(inner)
        if all(map(is_array, avals[0] + avals[1])):
            op.inputs, op.outputs = ([Value(*stored_type(aval)) for aval in side] for side in avals)
            op.signature = avals  # so that nothing is traced, which may be what failed
            total += flops(op)
    return total


def fusions(repaired: Block) -> dict[Op, set[Value] | None]:
    """The arithmetic that a rule or a carrier made, and that a compiler joins into one kernel.

    An operation whose result is never stored has None, and the last of a chain has the arrays that the chain reads.
    Nothing joins across the user's operations, which count one by one on both devices.
    """
    readers: dict[Value, list[Op]] = {}
    for op in repaired.ops:
        for value in op.reads():
            readers.setdefault(value, []).append(op)
    inner: set[Op] = set()
    results = set(repaired.outputs)

    def absorbs(reader: Op, op: Op) -> bool:
        computes = reader.name in _ARITHMETIC or reader in inner
        return (
            computes and reader.origin is op.origin and (op.name in _INDEXING or reader.output.size == op.output.size)
        )

    for op in reversed(repaired.ops):
        fusible = (op.name in _ARITHMETIC or op.name in _INDEXING) and op.output not in results
        if fusible and all(absorbs(reader, op) for reader in readers.get(op.output, ())):
            inner.add(op)
    read: dict[Value, set[Value]] = {}
    found: dict[Op, set[Value] | None] = {}
    for op in repaired.ops:
        if op in inner or any(value in read for value in op.inputs):
            arrays = set().union(*(read.get(value, {value}) for value in op.inputs))
            found[op] = None if op in inner else arrays
            if op in inner:
                read[op.output] = {op.output} if op.name == "slice" else arrays
    return found


def passes(op: Op) -> float:
    """As how many elementwise operations on its largest array it counts."""
    if op.name == "threefry2x32" or op.name in ("sort", "top_k") or "window_dimensions" in op.params:
        return max(flops(op) / max(_largest(op).size, 1), 1.0)
    return 1.0


def bytes_moved(op: Op) -> int:
    """Of one read and one write of its largest array. Narrow elements take about as long as those of four bytes."""
    largest = _largest(op)
    return 2 * largest.size * max(largest.dtype.itemsize, 4)


def _largest(op: Op) -> Value:
    in_place = op.name == "dynamic_update_slice" or op.name.startswith("scatter")
    touched = op.outputs if op.name in _WINDOWED else op.inputs[1:] if in_place else [*op.inputs, *op.outputs]
    return max(touched, key=lambda value: (value.size, value.dtype.itemsize))
