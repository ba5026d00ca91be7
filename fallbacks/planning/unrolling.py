"""Unrolls short-bodied loops for the GPU, as far as the cost of a trip warrants."""

import math
from collections.abc import Sequence

from jax import lax

from metalsafe.backend import costs
from metalsafe.backend.rates import Rates
from metalsafe.ir.effects import calls, has_effects
from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.passes import Pass

MOST_STEPS, MOST_OPERATIONS = 16, 256  # in one trip
_COMPILING = 1e-3  # seconds for each added operation, assumed


def worthwhile(block: Block, rates: Rates, times: float = 1) -> dict[Op, tuple[int, float]]:
    """For each innermost loop that is worth it: the steps in a trip, and the seconds that this saves in one call."""
    found: dict[Op, tuple[int, float]] = {}
    for op in block.ops:
        if any(inner.blocks for part in op.blocks for inner in part.ops):
            for part in op.blocks:
                found |= worthwhile(part, rates, times * costs.trips(op))
        elif op.name in ("scan", "while") and not calls(op) and not has_effects(op):
            size = sum(len(part.ops) for part in op.blocks) + len(op.inputs) + len(op.outputs)
            steps, saved = _for_loop(op, rates, min(MOST_STEPS, MOST_OPERATIONS // size))
            # An open loop may have any number of trips, so compiling is not held against it.
            if steps > 1 and saved * times > (0 if op.name == "while" else (steps - 1) * size * _COMPILING):
                found[op] = steps, saved * times
    return found


def _for_loop(op: Op, rates: Rates, most: int) -> tuple[int, float]:
    body = rates.operation + sum(rates.of(inner) for part in op.blocks for inner in part.ops)
    if op.name == "scan":
        steps = max(min(math.floor(8 * rates.trip / body), most, op.params["length"]), op.params["unroll"])
        return steps, op.params["length"] * rates.trip * (1 / op.params["unroll"] - 1 / steps)
    # The steps past the last one are computed and dropped, so their inputs must have no assumed range.
    if not costs.is_open(op) or any(value.bounds for part in op.blocks for value in part.inputs):
        return 1, 0.0
    selecting = sum(rates.operation + 2 * value.nbytes / rates.bandwidth for value in op.inputs)
    steps = max(min(math.floor(2 * rates.open_trip / (body + selecting)), most), 1)
    return steps, costs.trips(op) * (rates.open_trip - 2 * selecting) * (1 - 1 / steps)


def unrolled(block: Block, loops: dict[Op, tuple[int, float]]) -> Block:
    return _Unrolling({op.blocks[-1]: steps for op, (steps, _) in loops.items()}).run(block) if loops else block


class _Unrolling(Pass):
    def __init__(self, steps: dict[Block, int]) -> None:
        super().__init__()
        self._steps = steps  # by the loop's body, which a copy of the loop shares

    def visit(self, op: Op) -> Sequence[Value]:
        if not op.blocks or not (steps := self._steps.get(op.blocks[-1])):
            return super().visit(op)
        if op.name == "scan":
            op.params = op.params | {"unroll": steps}
            return super().visit(op)
        condition, body = op.blocks

        def trip(*start: Value) -> list[Value]:
            state = self.inline(body, start)
            for _ in range(steps - 1):
                (active,) = self.inline(condition, state)
                after = self.inline(body, state)
                state = [
                    old if new is old else self.call(lax.select, active, new, old)[0] for new, old in zip(after, state)
                ]
            return state

        with self.replacing(op):
            parts = (lambda *state: self.inline(condition, state), trip)
            blocks = [self.loop_block([value.fresh() for value in body.inputs], part) for part in parts]
            return self.control("while", op.params, op.inputs, blocks)
