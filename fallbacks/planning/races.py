"""Plans a program that is mostly one long loop, so that the loop's device can be chosen while it runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from metalsafe.backend import costs
from metalsafe.fallbacks.planning import speculation
from metalsafe.fallbacks.planning.candidates import Candidates
from metalsafe.fallbacks.running.contest import Contest, Estimate
from metalsafe.fallbacks.running.racing import RacedLoop
from metalsafe.fallbacks.running.steps import Plan, Step
from metalsafe.ir.digest import digest
from metalsafe.ir.effects import block_calls, has_effects
from metalsafe.ir.nodes import Block, Op, Value, closed, constant
from metalsafe.ir.passes import Pass
from metalsafe.ir.prune import prune
from metalsafe.ir.scans import scan_as_loop
from metalsafe.reports.choices import Side

SHORTEST = 0.4  # seconds; a loop that is known to end sooner could not pay for a trial


@dataclasses.dataclass(frozen=True)
class Race:
    plan: Step
    loop: RacedLoop
    rest: float  # the estimated seconds of all but the loop


def race_for(whole: Candidates) -> Race | None:
    """None unless one loop is most of the work, and may be long."""
    machine, block = whole.target.machine, whole.repaired_block
    loop = max((op for op in block.ops if op.name in ("while", "scan")), key=machine.on_cpu, default=None)
    if loop is None or machine.on_cpu(loop) < 0.7 * machine.all_on_cpu(block):
        return None
    if not costs.is_open(loop) and min(estimate.seconds for estimate in whole.estimates.values()) < SHORTEST:
        return None
    if loop.name == "while" and (block_calls(loop.blocks[0]) or any(map(has_effects, loop.blocks[0].ops))):
        return None  # its test is made again at the start of each stretch
    finder = _LoopFinder(loop, whole.unrollable.get(loop, (1, 0))[0])
    block = finder.run(block)
    if (found := finder.found) is None or found not in block.ops:
        return None
    return _race(block, found, whole)


def _race(block: Block, loop: Op, whole: Candidates) -> Race:
    def candidates(part: Block) -> Candidates:
        return Candidates(part, whole.target, whole.planner, direct=False)

    def plan(ways: Candidates, side: Side) -> Step:
        step = ways.program(side).plan
        assert step is not None
        return step

    def around(ops: Sequence[Op], needed: set[Value]) -> tuple[list[Any], float]:
        if not ops:
            return [], 0.0
        ways = candidates(part := closed(ops, [value for op in ops for value in op.outputs if value in needed]))
        side = min(ways.estimates, key=lambda side: ways.estimates[side].seconds)
        return [(plan(ways, side), part.inputs, part.outputs)], ways.estimates[side].seconds

    position, target = block.ops.index(loop), whole.target
    before, first = around(
        block.ops[:position], {*block.outputs, *(x for op in block.ops[position:] for x in op.reads())}
    )
    after, last = around(block.ops[position + 1 :], set(block.outputs))
    ways, mover = candidates(_resumable(loop)), whole.planner(target).mover
    per_trip = {side: Estimate(0.0, estimate.work / costs.UNKNOWN_TRIPS) for side, estimate in ways.estimates.items()}
    steady = not any(costs.is_open(op) or op.name == "cond" for part in loop.blocks for op in part.walk())
    contest = Contest(per_trip, target.memory, lambda: digest(ways.block, [repr(target.machine)]), steady=steady)
    raced = RacedLoop(contest, lambda side: plan(ways, side), len(loop.inputs), target.machine, mover)
    steps = [*before, (raced, [*loop.inputs, *speculation.outer_values(loop)], loop.outputs), *after]
    return Race(Plan(block.inputs, steps, block.outputs, mover), raced, first + last)


class _LoopFinder(Pass):
    """Copies a block, with one of its loops as a while loop, which it keeps in `found`."""

    def __init__(self, loop: Op, unroll: int) -> None:
        super().__init__()
        self._body, self._unroll = loop.blocks[-1], unroll
        self.found: Op | None = None

    def visit(self, op: Op) -> Sequence[Value]:
        if not op.blocks or op.blocks[-1] is not self._body:
            return super().visit(op)
        start = len(self.ops)
        if op.name == "scan":  # unrolled as the GPU would have it, so that the race is fair
            op.params = op.params | {"unroll": max(op.params["unroll"], self._unroll)}
        results = scan_as_loop(self, op) if op.name == "scan" else super().visit(op)
        self.found = next((new for new in self.ops[start:] if new.name == "while"), None)
        return results


def _resumable(loop: Op) -> Block:
    """Takes a loop's carries, its outer values and a limit on its trips. Gives the carries and the trips made."""
    build, outer, (condition, body) = Pass(), speculation.outer_values(loop), loop.blocks
    count = len(loop.inputs)

    def stretch(*inputs: Value) -> list[Value]:
        build.values.update(zip(outer, inputs[count:-1]))

        def test(*state: Value) -> list[Value]:
            return build.call(_goes_on, *build.inline(condition, state[:-1]), state[-1], inputs[-1])

        def trip(*state: Value) -> list[Value]:
            return [*build.inline(body, state[:-1]), *build.call(_next, state[-1])]

        parts = ((condition, test), (body, trip))
        blocks = [build.loop_block([*(x.fresh() for x in old.inputs), _counter()], new) for old, new in parts]
        return build.control("while", {}, [*inputs[:count], constant(np.int32(0))], blocks)

    with build.replacing(loop):
        return prune(
            build.block([*(Value(*x.type) for x in loop.inputs), *(x.fresh() for x in outer), _counter()], stretch)
        )


def _counter() -> Value:
    return Value((), np.dtype(np.int32))


def _goes_on(active: Any, made: Any, limit: Any) -> Any:
    return active & (made < limit)


def _next(made: Any) -> Any:
    return made + np.int32(1)
