"""Loops, branches and barriers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.folding import is_surely_computed
from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.passes import Pass
from metalsafe.ir.scans import scan_as_loop
from metalsafe.rewrites.registry import Example, Macs, Match, defect, rules_of
from metalsafe.rewrites.samples import floats

rule = rules_of("Control flow")


@defect(
    "scan", symptom="segfaults on a scan over `xs` before macOS 15", source="jax#20750", macs=Macs(until_macos=(15,))
)
def scan_over_xs(op: Op) -> bool:
    return len(op.inputs) > op.params["carries"] and op.params["length"] > op.params["unroll"]


@rule(
    scan_over_xs,
    kind="structure",
    evidence="mac",
    example=Example(lambda xs: lax.scan(lambda total, row: (total + row, row), jnp.zeros(3), xs), floats(4, 3)),
    near_miss=Example(lambda x: lax.scan(lambda total, _: (total * 2, total), x, length=4), floats(3)),
)
def scan_by_index(build: Pass, op: Op) -> list[Value]:
    """`scan(f, init, xs)` becomes a loop that carries a `uint32[1]` index `k` and reads `xs[k][0]`."""
    return scan_as_loop(build, op, by_gather=True)


@defect("optimization_barrier", symptom="loses all results of a barrier but the first", source="M3")
def barrier_of_several(op: Op) -> bool:
    return len(op.inputs) > 1


@rule(
    barrier_of_several,
    evidence="mac",
    example=Example(lambda x, y: jnp.multiply(*lax.optimization_barrier((x, y))), floats(3), floats(3) + 1),
    near_miss=Example(lax.optimization_barrier, floats(3)),
)
def barrier_per_operand(*operands: Any) -> list[Any]:
    """One `optimization_barrier` of several operands becomes one for each. The gradient of `checkpoint` gets these."""
    return [lax.optimization_barrier(x) for x in operands]


def _computes(block: Block, value: Value) -> bool:
    return (
        value.maker is not None
        and any(op is value.maker for op in reversed(block.ops))
        and is_surely_computed(value.maker)
    )


@defect(
    "cond",
    symptom='gives "Unable to serialize MPS module" for a result that two branches only pass on',
    source="jax#20401, jax#21601",
)
def branches_pass_on(op: Op) -> Match | None:
    last = op.blocks[-2:]
    passed = [i for i in range(len(op.outputs)) if not any(_computes(block, block.outputs[i]) for block in last)]
    return Match(passed=frozenset(passed)) if passed else None


@rule(
    branches_pass_on,
    kind="finish",
    evidence="mac",
    example=Example(lambda p, x: lax.cond(p, lambda: (x * 3, True), lambda: (x - 1, False)), np.True_, floats(3)),
    near_miss=Example(lambda p, x: lax.cond(p, lambda: x * 3, lambda: x), np.True_, floats(3)),
)
def barrier_on_branch_results(build: Pass, op: Op, *, passed: frozenset[int]) -> list[Value]:
    """A `cond` result that is a constant or an outer value goes through a barrier in each branch."""

    def guarded(branch: Block) -> Block:
        def body() -> list[Value]:
            results = enumerate(build.inline(branch))
            return [build.call(lax.optimization_barrier, x)[0] if i in passed else x for i, x in results]

        return build.block([], body)

    return build.control("cond", op.params, op.inputs, [guarded(branch) for branch in op.blocks])


def _surely_read(body: Block, unused: tuple[bool, ...]) -> set[Value]:
    """The values that the body still reads after any folding."""
    read = {result for result, dropped in zip(body.outputs, unused) if not dropped}
    # A counter reads itself, and the condition keeps it alive.
    read.update(new for new, old in zip(body.outputs, body.inputs) if new.maker and old in new.maker.inputs)
    for op in reversed(body.ops):
        moves = op.name in ("reshape", "squeeze", "convert_element_type", "broadcast_in_dim", "transpose")
        if len(op.outputs) == 1 and op.output in read and (moves or (not op.blocks and is_surely_computed(op))):
            read.update(op.inputs)
    return read


@defect("while", symptom="crashes on a loop with a carry that only its condition reads", source="M3")
def carry_only_in_condition(op: Op) -> Match | None:
    body, unused = op.blocks[1], op.params["unused"]
    read = _surely_read(body, unused)
    # Inside the body, a carry that is itself the condition is known to be true, and so is not read.
    lost = [
        i
        for i, dropped in enumerate(unused)
        if dropped and (body.inputs[i] not in read or body.inputs[i].dtype == np.bool_)
    ]
    return Match(lost=frozenset(lost)) if lost else None


def _stop_on_flag(x: Any) -> Any:
    def step(state: Any) -> Any:
        return state[0] * 0.3, jnp.abs(state[0]).sum() > 0.5

    return lax.while_loop(lambda state: state[1], step, (x, True))


@rule(
    carry_only_in_condition,
    kind="finish",
    evidence="compiler",
    example=Example(lambda x: _stop_on_flag(x)[0], floats(3)),
    near_miss=Example(_stop_on_flag, floats(3)),
)
def read_every_carry(build: Pass, op: Op, *, lost: frozenset[int]) -> list[Value]:
    """A carry that the body would not read becomes `select(barrier(True), new, old)`."""
    condition, body = op.blocks

    def test(*carries: Value) -> list[Value]:
        return build.call(lax.optimization_barrier, *build.inline(condition, carries))

    def step(*carries: Value) -> list[Value]:
        results = enumerate(build.inline(body, carries))
        return [build.call(_after_reading, new, carries[i])[0] if i in lost else new for i, new in results]

    blocks = [build.loop_block([x.fresh() for x in old.inputs], new) for old, new in ((condition, test), (body, step))]
    return build.control("while", op.params, op.inputs, blocks)


def _after_reading(new: Any, old: Any) -> Any:
    return lax.select(lax.optimization_barrier(np.True_), new, old)
