"""Removes the operations, loop carries, branch results and sorted operands that nothing needs, in linear time."""

from collections.abc import Sequence
from typing import TypeVar

from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.verifier import checked

T = TypeVar("T")


def prune(block: Block) -> Block:
    """Changes the block in place, so its operations must be its own. Its inputs stay. Every pass ends here."""
    _sweep(block, _Liveness(block))
    return checked(block)


class _Liveness:
    def __init__(self, block: Block) -> None:
        self.values: set[Value] = set()
        self.ops: set[Op] = set()
        self.carries: set[tuple[Op, int]] = set()
        self._parameters: dict[Value, tuple[Op, int]] = {}
        self._pending = list(block.outputs)
        self._survey(block)
        while self._pending:
            if (value := self._pending.pop()) not in self.values:
                self.values.add(value)
                self._trace(value)

    def _survey(self, block: Block) -> bool:
        """Keeps what has side effects, and says whether anything does."""
        found = False
        for op in block.ops:
            for inner in op.blocks:
                self._parameters.update((value, (op, index)) for index, value in enumerate(inner.inputs))
            if sum([op.must_run, *map(self._survey, op.blocks)]):
                self._keep(op)
                found = True
        return found

    def _keep(self, op: Op) -> None:
        if op not in self.ops:
            self.ops.add(op)
            if op.name == "sort":
                self._pending += op.inputs[: op.params["num_keys"]]
            elif op.name != "scan":
                self._pending += op.blocks[0].outputs if op.name == "while" else op.inputs

    def _trace(self, value: Value) -> None:
        if value in self._parameters:
            loop, index = self._parameters[value]
            self._pending.append(loop.inputs[index])
            if index < _carry_count(loop):
                self._carry(loop, index)
        elif op := value.maker:
            self._keep(op)
            if op.name == "sort":
                self._pending.append(op.inputs[op.outputs.index(value)])
            elif op.blocks:
                index = op.outputs.index(value)
                if index < _carry_count(op):
                    self._carry(op, index)
                else:
                    self._pending += (inner.outputs[index] for inner in op.blocks)

    def _carry(self, loop: Op, index: int) -> None:
        self.carries.add((loop, index))
        self._pending += (loop.inputs[index], loop.blocks[-1].outputs[index])


def _carry_count(op: Op) -> int:
    return len(op.inputs) if op.name == "while" else op.params.get("carries", 0)


def _only(items: Sequence[T], keep: Sequence[bool]) -> list[T]:
    return [item for item, kept in zip(items, keep) if kept]


def _sweep(block: Block, live: _Liveness) -> None:
    block.ops = [op for op in block.ops if op in live.ops]
    for op in block.ops:
        if op.name == "sort":
            moved = [i < op.params["num_keys"] or value in live.values for i, value in enumerate(op.outputs)]
            op.inputs, op.outputs = _only(op.inputs, moved), _only(op.outputs, moved)
        if not op.blocks:
            continue
        carries = [(op, index) in live.carries for index in range(_carry_count(op))]
        results = carries + [value in live.values for value in op.outputs[len(carries) :]]
        op.outputs = _only(op.outputs, results)
        for inner in op.blocks[1:] if op.name == "while" else op.blocks:
            inner.outputs = _only(inner.outputs, results)
        if op.name != "cond":
            operands = carries + [value in live.values for value in op.blocks[-1].inputs[len(carries) :]]
            op.inputs = _only(op.inputs, operands)
            for inner in op.blocks:
                inner.inputs = _only(inner.inputs, operands)
        if op.name == "scan":
            op.params = op.params | {"carries": sum(carries)}
        elif op.name == "while":
            op.params = op.params | {"unused": tuple(value not in live.values for value in op.outputs)}
        for inner in op.blocks:
            _sweep(inner, live)
