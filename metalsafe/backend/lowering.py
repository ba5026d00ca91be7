"""Lowers a block that takes all that it uses, for the GPU or for the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from metalsafe.backend.target import Target
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.compat.arrays import put
from metalsafe.compat.lowering import lower_for, runner
from metalsafe.ir.builder import new_op
from metalsafe.ir.exports import with_exports_for_cpu
from metalsafe.ir.nodes import Block, Op, Value, constant
from metalsafe.ir.scans import ScansAsLoops
from metalsafe.ir.writer import write
from metalsafe.rewrites.repair import Repair, repair


class GpuCode:
    """A block, and the program that the GPU gets for it. That takes the parts in `used`, and gives parts."""

    def __init__(self, block: Block, target: Target, name: str, repaired: Repair | None = None) -> None:
        self.block, self.target, self.name = block, target, name
        self.repair = repaired or repair(block, target.profile)

    @functools.cached_property
    def used(self) -> list[bool]:
        """For each part of each input, whether the repaired program still reads it."""
        block = self.repair.block
        read = {*block.outputs, *(value for op in block.ops for value in op.reads())}
        return [value in read for value in block.inputs]

    @functools.cached_property
    def program(self) -> Block:
        block = self.repair.block
        inputs = [value for value, used in zip(block.inputs, self.used) if used]
        program = Block(inputs, list(block.ops), list(block.outputs))
        return _with_signed_boundary(program) if self.target.profile.plugin.hides_uint64 else program

    def lower(self) -> Any:
        return lower_for(write(self.program), self.name, self.target.gpu, self.target.profile.plugin.platform)

    def compile(self, lowering: Any, mover: Mover) -> Callable[[Sequence[Datum]], list[Datum]]:
        call, used = runner(lowering, self.target.compile(lowering)), self.used
        layout = [(value.dtype, mover.part_count(value.dtype)) for value in self.block.outputs]

        def run(inputs: Sequence[Datum]) -> list[Datum]:
            parts = [part for datum in inputs for part in mover.to_gpu(datum)]
            results = iter(call(*[part for part, is_used in zip(parts, used) if is_used]))
            return [Datum(dtype, gpu=[next(results) for _ in range(count)]) for dtype, count in layout]

        return run


def _with_signed_boundary(block: Block) -> Block:
    def bitcast(source: Value, dtype: Any) -> Op:
        params = {"new_dtype": np.dtype(dtype)}
        return new_op(
            "bitcast_convert_type", lax.bitcast_convert_type_p, params, [source], [(source.shape, np.dtype(dtype))]
        )

    for index, value in enumerate(block.inputs):
        if value.dtype == np.uint64:
            block.inputs[index] = Value(value.shape, np.dtype(np.int64))
            block.ops.insert(0, bitcast(block.inputs[index], np.uint64))
            block.ops[0].outputs = [value]
    for index, value in enumerate(block.outputs):
        if value.dtype == np.uint64:
            block.ops.append(bitcast(value, np.int64))
            block.outputs[index] = block.ops[-1].output
    return block


def lower_for_cpu(block: Block, device: Any, name: str) -> Any:
    """A block with no results gets one, so that its side effects can be waited for."""
    program = ScansAsLoops().run(with_exports_for_cpu(block))
    program.outputs = program.outputs or [constant(np.False_)]
    return lower_for(write(program), name, device)


def cpu_function(block: Block, device: Any) -> Callable[[Sequence[Any]], list[Any]]:
    """Compiles a block for the CPU. The result takes and gives NumPy arrays."""
    lowering = lower_for_cpu(block, device, "metalsafe_on_cpu")
    run = runner(lowering, lowering.compile())

    def function(arguments: Sequence[Any]) -> list[Any]:
        results = run(*(put(argument, device) for argument in arguments))
        return [np.asarray(result) for result in results[: len(block.outputs)]]

    return function
