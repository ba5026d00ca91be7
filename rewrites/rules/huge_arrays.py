"""Arrays of more than 4 GiB.

An operation that makes one has no cure. But an operation that makes a smaller array out of it is computed in pieces,
each from the pieces that it needs of all the huge arrays before it. If that leaves no reader of a huge array, it is
never made. One that is an argument, a result or the carry of a loop stays whole, and so on the CPU.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, Value
from metalsafe.ir.passes import template
from metalsafe.ir.tracing import is_wide
from metalsafe.rewrites.algorithms import geometry
from metalsafe.rewrites.algorithms.axes import is_half
from metalsafe.rewrites.algorithms.cuts import IN_TURN, Cut, cuts
from metalsafe.rewrites.algorithms.folds import MONOIDS
from metalsafe.rewrites.algorithms.geometry import is_huge
from metalsafe.rewrites.algorithms.indices import SCATTERS
from metalsafe.rewrites.algorithms.pieces import Span, piece_of
from metalsafe.rewrites.registry import ANY, Example, defect, rules_of
from metalsafe.rewrites.rewriter import Rewriter
from metalsafe.rewrites.samples import floats

rule = rules_of("Large arrays")

MOST_PIECES = 256  # of a quarter of the limit each, which leaves room for a rule to widen them
_MOST_NESTED = 8  # operations that are cut while another is
# Like a barrier of several operands, these cannot be cut, but their own rules make them of operations that can.
_REPLACED = ("iota_2x32_shape", "approx_top_k")
_WRITTEN = {"dynamic_update_slice": 1, **dict.fromkeys(SCATTERS, 2)}  # the operand that holds the updates


def _index_bytes(op: Op) -> int:
    """The plugin gives each element that is gathered or written an index for every axis of the operand."""
    if op.name != "gather" and op.name not in _WRITTEN:
        return 0
    data = op.output if op.name == "gather" else op.inputs[_WRITTEN[op.name]]
    return data.size * op.inputs[0].ndim * 4


def _too_large(op: Op) -> list[bool]:
    """For each operand. A gather reads zeros beyond 2^31 elements."""
    found = [is_huge(x) for x in op.inputs]
    if op.name == "gather":
        found[0] |= op.inputs[0].size > geometry.MOST_BYTES // 2
    return found


@defect(
    ANY,
    symptom="aborts on an array of more than 4 GiB, or reads the wrong elements of it",
    source="pytorch#134177, pytorch#197636, pytorch#188756",
)
def huge_array(op: Op) -> bool:
    if op.name in _REPLACED or (op.name == "optimization_barrier" and len(op.inputs) > 1):
        return False
    return any(_too_large(op)) or any(map(is_huge, op.outputs)) or _index_bytes(op) > geometry.MOST_BYTES


def _corner(x: Any, y: Any) -> Any:
    return (x @ y)[:, -2:]


@rule(
    huge_array,
    kind="structure",
    evidence="mac",
    again=True,
    example=Example(_corner, lambda: floats(32_800, 1), lambda: floats(1, 32_800), memory=5 << 30),
    near_miss=Example(_corner, lambda: floats(32_768, 1), lambda: floats(1, 32_768)),
)
def work_in_pieces(build: Rewriter, op: Op) -> Sequence[Value] | None:
    """An array of more than 4 GiB that a program only uses on the way, such as the scores of a long attention, is
    computed and used in pieces of about 1 GiB. So are the indices that the plugin builds for a large gather or scatter.
    """
    nesting = build.recall("nesting") or 0
    if any(map(is_huge, op.outputs)) or nesting >= _MOST_NESTED:
        return None
    ways = [(_Reach(False, _index_bytes(op)).union(_reach(build, op, cut)), cut) for cut in _helpful_cuts(op)]
    ways = [(reach, cut) for reach, cut in ways if reach.largest <= MOST_PIECES * geometry.MOST_BYTES // 4]
    if not ways:
        return None
    reach, cut = min(ways, key=lambda way: way[0].turns)
    # Powers of two make the pieces of different operations coincide, or nest.
    count = min(2 ** max(1, math.ceil(math.log2(4 * reach.largest / geometry.MOST_BYTES))), cut.size)
    build.remember("nesting", nesting + 1)
    results = _in_pieces(build, op, cut, [cut.size * i // count for i in range(count + 1)])
    build.remember("nesting", nesting)
    return results


def _helpful_cuts(op: Op) -> list[Cut]:
    """The outermost first, which is the batch if there is one, so that a whole model is cut in one way."""
    found = {}
    large = [i for i, too_large in enumerate(_too_large(op)) if too_large]
    for cut in cuts(op):
        if large:
            axis = cut.operands[large[0]]
        else:
            axis = cut.result if op.name == "gather" else cut.operands[_WRITTEN[op.name]]
        if axis is None:
            continue
        if op.name == "slice":  # even one row of it is less than its operand, but it cannot be made from a slice
            helps = op.inputs[0].shape[axis] > 1 and _cut_along(op.inputs[0], axis) is not None
        else:
            helps = cut.size > 1
        if helps:
            found[cut] = axis
    return sorted(found, key=found.__getitem__)


def _cut_along(value: Value, axis: int) -> tuple[Op, Cut] | None:
    """How to make pieces of a huge array."""
    return next(((value.maker, cut) for cut in cuts(value.maker) if cut.result == axis), None) if value.maker else None


def _worked_out(
    build: Rewriter, goal: Hashable, needs: Callable[[Any], Sequence[Hashable]], make: Callable[[Any], Any]
) -> Any:
    """`make(goal)`, after that of all it needs, each once. It does not recurse, since a model can be very deep."""
    pending = [goal]
    while pending:
        if build.recall(pending[-1]) is not None:
            pending.pop()
        elif missing := [need for need in needs(pending[-1]) if build.recall(need) is None]:
            pending += missing
        else:
            build.remember(pending[-1], make(pending[-1]))
    return build.recall(goal)


class _Reach(NamedTuple):
    """What cutting an operation means for the huge arrays before it."""

    turns: bool  # whether one must be made in pieces along another axis, and sliced
    largest: float  # in bytes; infinite if one cannot be made in pieces at all

    def union(self, *others: "_Reach") -> "_Reach":
        return _Reach(*map(max, zip(self, *others)))


def _reach(build: Rewriter, op: Op, cut: Cut) -> _Reach:
    def cut_operands(op: Op, cut: Cut) -> list[tuple[Value, int]]:
        return [(x, axis) for x, axis in zip(op.inputs, cut.operands) if axis is not None]

    def needs(goal: tuple[Value, int]) -> list[tuple[Value, int]]:
        way = is_huge(goal[0]) and _cut_along(*goal)
        return cut_operands(*way) if way else []

    def reach(goal: tuple[Value, int]) -> _Reach:
        value = goal[0]
        if is_huge(value) and not _cut_along(*goal):
            return _Reach(True, value.nbytes if value.maker and any(cuts(value.maker)) else math.inf)
        return _Reach(False, value.nbytes).union(*map(build.recall, needs(goal)))

    return _Reach(False, 0).union(*(_worked_out(build, goal, needs, reach) for goal in cut_operands(op, cut)))


def _in_pieces(build: Rewriter, op: Op, cut: Cut, marks: Sequence[int]) -> list[Value]:
    pieces: list[list[Value]] = []
    for start, stop in itertools.pairwise(marks):
        parts = [_part(build, span) for span in piece_of(op, cut, start, stop).spans]
        so_far = pieces[-1] if pieces and cut.join == IN_TURN else []
        pieces.append(_computed(build, op, cut, start, stop, parts + so_far))
    if cut.join == IN_TURN:
        return pieces[-1]
    return [build.call(_joined, *parts, axis=cut.result, monoid=cut.join)[0] for parts in zip(*pieces)]


def _joined(*parts: Any, axis: int | None, monoid: str) -> Any:
    if axis is not None:
        return lax.concatenate(parts, axis)
    dtype = parts[0].dtype
    return functools.reduce(MONOIDS[monoid], [x.astype(np.float32) if is_half(dtype) else x for x in parts]).astype(
        dtype
    )


def _part(build: Rewriter, goal: Span) -> Value:
    def holder(span: Span) -> tuple[Value, int] | None:
        """An array that exists and holds the span, with the position at which it starts."""
        if span.axis is None or not is_huge(span.value) or span.stop - span.start == span.value.shape[span.axis]:
            return span.value, 0
        made = build.recall((span.value, span.axis, "made")) or ()
        found = next(((x, start) for x, start, stop in made if start <= span.start and span.stop <= stop), None)
        return found or (None if _cut_along(span.value, span.axis) else (span.value, 0))  # its slice is cut otherwise

    def way(span: Span) -> tuple[Op, Cut, int, int]:
        found = _cut_along(span.value, span.axis or 0)
        assert found is not None
        return *found, span.start, span.stop

    def needs(span: Span) -> list[Span]:
        return [] if holder(span) else piece_of(*way(span)).spans

    def make(span: Span) -> Value:
        if found := holder(span):
            x, first = found
            if span.axis is None or span.stop - span.start == x.shape[span.axis]:
                return x
            options = {"start_index": span.start - first, "limit_index": span.stop - first, "axis": span.axis}
            return build.call(lax.slice_in_dim, x, **options)[0]
        maker, cut, start, stop = way(span)
        result = _computed(build, maker, cut, start, stop, [build.recall(need) for need in needs(span)])
        x, key = result[maker.outputs.index(span.value)], (span.value, span.axis, "made")
        if not is_huge(x):
            build.remember(key, (*(build.recall(key) or ()), (x, span.start, span.stop)))
        return x

    return _worked_out(build, goal, needs, make)


def _computed(build: Rewriter, op: Op, cut: Cut, start: int, stop: int, parts: Sequence[Value]) -> list[Value]:
    types = tuple(value.type for value in (*op.inputs, *op.outputs))
    key = ("piece", op.primitive, *op.params.items(), types, cut, start, stop)
    x64 = any(is_wide(dtype) for _, dtype in types)
    block = template(piece_of(op, cut, start, stop).function, [part.type for part in parts], key, x64=x64)
    assert block is not None
    # Shifted indices are out of range again, whatever has been cured.
    with build.replacing(op if cut.column is None else dataclasses.replace(op, cured=frozenset())):
        return build.splice(block, parts)
