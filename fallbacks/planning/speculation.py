"""Versions of a block that call nothing back, and instead say whether a callback would have fired.

If none would, their results are right, and the GPU did the work in one go. If one would, the results are junk, and
the host does that part again, step by step.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.effects import Calls, block_calls, calls
from metalsafe.ir.nodes import Block, Op, Value, captures, closed, constant
from metalsafe.ir.passes import Pass
from metalsafe.ir.prune import prune
from metalsafe.ir.scans import scan_as_loop, zeros

_NO, _YES = constant(np.False_), constant(np.True_)
_CHEAP = frozenset({"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"})


def quiet(block: Block) -> Block:
    """The block with one more result: whether a callback would have fired."""
    build = _Quiet()
    return prune(build.block([x.fresh() for x in block.inputs], lambda *x: [*build.inline(block, x), build.fired]))


def until_callback(loop: Op) -> Block:
    """Runs a while loop to its end, or to the start of the first trip that would call back.

    It takes the carries and then the loop's outer values, and gives the carries and whether it stopped early.
    """
    build, outer = _Quiet(), outer_values(loop)

    def body(*inputs: Value) -> list[Value]:
        build.values.update(zip(outer, inputs[len(loop.inputs) :]))
        with build.replacing(loop):
            return [*build.watched_loop(build.copy(loop, inputs[: len(loop.inputs)]), undo=True), build.fired]

    return prune(build.block([Value(*x.type) for x in loop.inputs] + [x.fresh() for x in outer], body))


def outer_values(op: Op) -> list[Value]:
    return [value for value in captures(op.blocks) if value.constant is None]


class ScansThatCallBack(Pass):
    """Turns the scans that only sometimes call back into while loops, which can be stopped and resumed."""

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "scan" and calls(op) == Calls.SOMETIMES:
            op.params = op.params | {"unroll": 1}
            return scan_as_loop(self, op)
        return super().visit(op)


class _Quiet(Pass):
    def __init__(self) -> None:
        super().__init__()
        self.fired = _NO

    def visit(self, op: Op) -> Sequence[Value]:
        frequency = calls(op)
        # After a callback the values are junk, on which a while loop might never end.
        may_not_end = self.fired is not _NO and any(x.name == "while" and "trips" not in x.params for x in op.walk())
        if frequency == Calls.NEVER and not may_not_end:
            outer, self.fired = self.fired, _NO
            results = super().visit(op)
            self.fired = outer
            return results
        with self.replacing(op):
            if not op.blocks:
                self.fired = _YES
                return self._junk(op.outputs)
            if op.name == "scan":
                loop = closed([op], op.outputs)
                return self.splice(_OneScan(op).run(loop), [self.values.get(x, x) for x in loop.inputs])
            return self._watched_branches(op) if op.name == "cond" else self.watched_loop(op, undo=False)

    def _junk(self, like: Sequence[Value]) -> list[Value]:
        return [self.call(zeros, shape=value.shape, dtype=value.dtype)[0] for value in like]

    def _watched_branches(self, op: Op) -> list[Value]:
        before = self.fired

        def watched(branch: Block) -> list[Value]:
            self.fired = before
            if block_calls(branch) == Calls.ALWAYS:
                return [*self._junk(branch.outputs), _YES]
            return [*self.inline(branch), self.fired]

        blocks = [self.block([], lambda branch=branch: watched(branch)) for branch in op.blocks]
        if any(inner.name not in _CHEAP for block in blocks for inner in block.ops):
            *results, self.fired = self.control("cond", {}, op.inputs, blocks)
            return results
        # The usual case, where one branch calls back and the other does nothing, needs no branch at all.
        self.ops += [inner for block in blocks for inner in block.ops]
        choices = zip(*(block.outputs for block in blocks))
        *results, self.fired = [self._choose(op.inputs[0], options) for options in choices]
        return results

    def _choose(self, index: Value, options: Sequence[Value]) -> Value:
        return options[0] if len(set(options)) == 1 else self.call(_pick, index, *options)[0]

    def watched_loop(self, op: Op, *, undo: bool) -> list[Value]:
        """The loop stops once a callback would fire. With `undo`, its carries are then those from before that trip."""
        condition, body = op.blocks
        overwritten = _overwritten_on_redo(op) if undo else set()

        def test(*state: Value) -> list[Value]:
            self.fired = state[-1]
            (active,) = self.inline(condition, state[:-1])
            return self.call(_goes_on, active, self.fired)

        def step(*state: Value) -> list[Value]:
            self.fired = _NO
            results = self.inline(body, state[:-1])
            for i, (new, old) in enumerate(zip(results, state)):
                if undo and i not in overwritten:
                    (results[i],) = self.call(lax.select, self.fired, old, new)
            return [*results, self.fired]

        start = [*op.inputs, self.fired]
        parts = ((condition, test), (body, step))
        blocks = [self.loop_block([*(x.fresh() for x in old.inputs), Value(*_NO.type)], new) for old, new in parts]
        *results, self.fired = self.control("while", op.params, start, blocks)
        if block_calls(condition):  # it may be the condition's callback that stopped the loop
            self.inline(condition, results)
        return results


class _OneScan(Pass):
    def __init__(self, scan: Op) -> None:
        super().__init__()
        self._body = scan.blocks

    def visit(self, op: Op) -> Sequence[Value]:
        return scan_as_loop(self, op) if op.blocks is self._body else super().visit(op)


def _overwritten_on_redo(loop: Op) -> set[int]:
    """The carries that a trip only writes one window of, as a scan does its results. Undoing would copy them whole."""
    condition, body = loop.blocks
    junk: set[Value] = set()
    readers = dict.fromkeys(body.inputs, 0)
    for op in body.ops:
        reads = op.reads()
        if calls(op) or not junk.isdisjoint(reads) or (junk and op.blocks):
            junk.update(op.outputs)
        for value in reads:
            readers[value] = readers.get(value, 0) + 1
    tested = {value for op in condition.ops for value in op.reads()}
    return {
        i
        for i, (old, new) in enumerate(zip(body.inputs, body.outputs))
        if (update := new.made_by("dynamic_update_slice"))
        and update.inputs[0] is old
        and (readers[old], readers.get(new, 0), body.outputs.count(new)) == (1, 0, 1)
        and old not in body.outputs
        and condition.inputs[i] not in tested
        and junk.isdisjoint(update.inputs[2:])
    }


def _goes_on(active: Any, fired: Any) -> Any:
    return active & ~fired


def _pick(index: Any, *options: Any) -> Any:
    result = options[-1]
    for position, option in enumerate(options[:-1]):
        result = jnp.where(index == np.int32(position), option, result)
    return result
