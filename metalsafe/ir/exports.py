"""Calls of exported functions, which JAX runs only on the platforms that they were exported for."""

import dataclasses
from collections.abc import Sequence

from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.passes import Pass
from metalsafe.system.plugins import APPLE_PLATFORMS


def shuns_cpu(op: Op) -> bool:
    return op.name == "call_exported" and "cpu" not in op.params["exported"].platforms


def with_exports_for_cpu(block: Block) -> Block:
    """The guard compares and reroutes any GPU program, and the CPU can run a module exported for the GPU."""
    return _ExportsForCpu().run(block) if any(map(shuns_cpu, block.walk())) else block


class _ExportsForCpu(Pass):
    def visit(self, op: Op) -> Sequence[Value]:
        if shuns_cpu(op):
            exported = op.params["exported"]
            platforms = tuple("cpu" if name in APPLE_PLATFORMS else name for name in exported.platforms)
            op.params = op.params | {"exported": dataclasses.replace(exported, platforms=platforms)}
        return super().visit(op)
