"""Calls of exported functions, which JAX runs only on the platforms that they were exported for."""

import dataclasses
from collections.abc import Callable, Sequence

from metalsafe.compat.exports import is_repaired
from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.passes import Pass
from metalsafe.system.plugins import APPLE_PLATFORMS


def shuns_cpu(op: Op) -> bool:
    return op.name == "call_exported" and "cpu" not in op.params["exported"].platforms


def with_exports_for_cpu(block: Block) -> Block:
    """The guard compares and reroutes any GPU program, and the CPU can run a module exported for the GPU."""
    return _for_cpu(block, shuns_cpu)


def with_unrepaired_exports_for_cpu(block: Block) -> Block:
    """What was exported with symbolic shapes, or without metalsafe, can no longer be repaired."""
    return _for_cpu(block, lambda op: shuns_cpu(op) and not is_repaired(op.params["exported"]))


def _for_cpu(block: Block, applies: Callable[[Op], bool]) -> Block:
    class ExportsForCpu(Pass):
        def visit(self, op: Op) -> Sequence[Value]:
            if applies(op):
                exported = op.params["exported"]
                platforms = tuple("cpu" if name in APPLE_PLATFORMS else name for name in exported.platforms)
                op.params = op.params | {"exported": dataclasses.replace(exported, platforms=platforms)}
            return super().visit(op)

    return ExportsForCpu().run(block) if any(map(applies, block.walk())) else block
