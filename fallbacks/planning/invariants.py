"""Lifts out of loops the costly work that is the same on every trip."""

from collections.abc import Container

from metalsafe.ir.effects import calls, has_effects
from metalsafe.ir.nodes import Block, Op, Value


def lift_invariants(block: Block, costly: Container[Op]) -> None:
    """Moves before each loop the costly operations whose results are the same on every trip, in place."""
    ops = []
    for op in block.ops:
        for inner in op.blocks:
            lift_invariants(inner, costly)
            if op.name != "cond":
                ops += _take_invariants(inner, costly)
        ops.append(op)
    block.ops = ops


def _take_invariants(body: Block, costly: Container[Op]) -> list[Op]:
    varying, invariant = set(body.inputs), []
    for op in body.ops:
        # A while loop might not end on values that a loop of no trips would never have given it.
        movable = not (calls(op) or has_effects(op) or any(x.name in ("while", "rng_uniform") for x in op.walk()))
        if movable and varying.isdisjoint(op.reads()):
            invariant.append(op)
        else:
            varying.update(op.outputs)
    lifted: dict[Op, None] = {}
    needed: set[Value] = set()
    for op in reversed(invariant):
        if any(inner in costly for inner in op.walk()) or not needed.isdisjoint(op.outputs):
            lifted[op] = None
            needed.update(op.reads())
    body.ops = [op for op in body.ops if op not in lifted]
    return list(reversed(lifted))
