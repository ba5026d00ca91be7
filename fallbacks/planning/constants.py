"""Changes to a whole program that make its plan cheaper."""

from collections.abc import Container, Sequence
from typing import Any

from metalsafe.backend.lowering import cpu_function
from metalsafe.backend.target import Target
from metalsafe.ir.effects import calls
from metalsafe.ir.nodes import Block, Op, Value, captures, constant
from metalsafe.ir.passes import Pass

# Compilers copy embedded constants several times, and crash on huge ones. Passing them costs some time per call.
EMBEDDED_BYTES = 4 << 20
_SMALL_BYTES = 64 << 10


def hoist_constants(block: Block) -> tuple[Block, list[Any]]:
    """If the constants are large, the block with them as its last inputs; and their arrays."""
    large = [value for value in captures([block]) if value.nbytes > _SMALL_BYTES]
    if sum(value.nbytes for value in large) <= EMBEDDED_BYTES:
        return block, []
    return Pass().run(Block([*block.inputs, *large], block.ops, block.outputs)), [value.constant for value in large]


def fold_blocked_constants(block: Block, blocked: Container[Op], target: Target) -> Block | None:
    """Works out now, on the CPU, the small values that only the CPU can compute and that no argument affects."""
    fixed: list[Op] = []
    known: dict[Value, bool] = {}  # whether it takes the CPU
    for op in block.walk():
        pure = not (op.blocks or op.effects or calls(op) or op.name == "rng_uniform" or (op.site and op.site.pinned))
        if pure and all(value.constant is not None or value in known for value in op.inputs):
            fixed.append(op)
            known.update(dict.fromkeys(op.outputs, op in blocked or any(known.get(value) for value in op.inputs)))
    inside = set(fixed)
    needed = [
        x for op in block.walk() if op not in inside for x in (*op.inputs, *(y for b in op.blocks for y in b.outputs))
    ]
    wanted = [x for x in dict.fromkeys([*needed, *block.outputs]) if known.get(x) and target.profile.holds(x.dtype)]
    if not wanted or sum(value.nbytes for value in wanted) > EMBEDDED_BYTES:
        return None
    arrays = cpu_function(Block([], fixed, wanted), target.cpu)([])
    return _Substitution(dict(zip(wanted, map(constant, arrays)))).run(block)


class _Substitution(Pass):
    def __init__(self, constants: dict[Value, Value]) -> None:
        super().__init__()
        self._constants = constants
        self._old: Sequence[Value] = ()

    def copy(self, op: Op, inputs: Sequence[Value]) -> Op:
        self._old = op.outputs
        return super().copy(op, inputs)

    def visit(self, op: Op) -> Sequence[Value]:
        old = self._old
        return [self._constants.get(value, result) for value, result in zip(old, super().visit(op))]
