"""Branches and loops that the host drives. Each takes the operation's inputs, and then its blocks' outer values."""

from collections.abc import Sequence

import numpy as np

from metalsafe.backend.transfers import Datum, Mover
from metalsafe.fallbacks.running.steps import Data, Step
from metalsafe.ir.nodes import Op


class DrivenCond(Step):
    def __init__(self, branches: Sequence[Step], mover: Mover) -> None:
        self._branches, self._mover = branches, mover

    def parts(self) -> Sequence[Step]:
        return self._branches

    def run(self, inputs: Data) -> Data:
        index = int(self._mover.to_host(inputs[0]))
        return self._branches[index if 0 <= index < len(self._branches) else -1].run(inputs[1:])


class DrivenWhile(Step):
    """With `ahead`, the GPU runs all the trips that call nothing back, and the host only the others."""

    def __init__(self, op: Op, condition: Step | None, body: Step, ahead: Step | None, mover: Mover) -> None:
        self._carries, self._condition, self._body, self._ahead = len(op.inputs), condition, body, ahead
        self._mover = mover

    def parts(self) -> Sequence[Step]:
        return [part for part in (self._ahead, self._condition, self._body) if part]

    def run(self, inputs: Data) -> Data:
        state, outer, read = inputs[: self._carries], inputs[self._carries :], self._mover.to_host
        while True:
            if self._ahead:
                *state, stopped = self._ahead.run([*state, *outer])
                if not read(stopped):
                    return state
            if self._condition and not read(self._condition.run([*state, *outer])[0]):
                return state
            state = self._body.run([*state, *outer])


class DrivenScan(Step):
    """Slices and stacks on the host, where a row costs no copy of the whole array."""

    def __init__(self, op: Op, body: Step, mover: Mover) -> None:
        self._carries, self._operands, self._body, self._mover = op.params["carries"], len(op.inputs), body, mover
        self._rows = range(op.params["length"])[:: -1 if op.params["reverse"] else 1]
        self._stacks = [value.type for value in op.outputs[self._carries :]]

    def parts(self) -> Sequence[Step]:
        return [self._body]

    def run(self, inputs: Data) -> Data:
        state, outer, read = inputs[: self._carries], inputs[self._operands :], self._mover.to_host
        xs = [read(datum) for datum in inputs[self._carries : self._operands]]
        stacks = [np.empty(*type) for type in self._stacks]
        for row in self._rows:
            results = self._body.run([*state, *(Datum(x.dtype, x[row, ...], borrowed=True) for x in xs), *outer])
            state = results[: self._carries]
            for stack, datum in zip(stacks, results[self._carries :]):
                stack[row] = read(datum)
        return [*state, *(Datum(stack.dtype, stack) for stack in stacks)]
