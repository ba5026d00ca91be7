"""Lowers a prepared program in the form that JAX runs fastest: as one GPU program, one CPU program, or a plan."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from metalsafe.backend.target import Target
from metalsafe.compat.arrays import sharding_of
from metalsafe.compat.exports import mark_as_repaired
from metalsafe.compat.lowering import can_donate, default_options, lower_with, placeholders
from metalsafe.compat.names import enable_x64
from metalsafe.compat.outlines import embedding_constants
from metalsafe.dispatch.call import Call
from metalsafe.dispatch.direct import DirectLowering, GuardedExecutable, on_the_cpu
from metalsafe.dispatch.executable import Signature
from metalsafe.dispatch.plan_executable import PlanLowering
from metalsafe.fallbacks.planning.candidates import Program
from metalsafe.fallbacks.planning.cutting import is_one_short_call
from metalsafe.guard.history import Avoid
from metalsafe.ir.effects import block_calls, has_effects
from metalsafe.ir.exports import with_exports_for_cpu
from metalsafe.ir.nodes import Block
from metalsafe.ir.scans import ScansAsLoops
from metalsafe.ir.writer import write
from metalsafe.reports.steps import walk


def lowering_of(program: Program, bound: Sequence[Any], call: Call, signature: Signature) -> Any:
    planner = program.planner
    if code := program.code:
        lower = functools.partial(_as_one_gpu_program, call, code.repair.block, planner.target)
        if call.is_export:
            lowering = lower()
            if is_one_short_call(code):  # a module cannot be cut later, so any other is called on the CPU
                mark_as_repaired(lowering.stablehlo())
            return lowering

        def replace(avoid: Avoid) -> Any:
            with enable_x64(call.x64):
                plan = planner.replacing(code, program.stages[0], avoid)
                return lowering_of(Program.of(code.block, planner, plan), [], call, signature).compile()

        guarded = GuardedExecutable(program, signature, lower, replace)
        return DirectLowering(guarded.lowering, guarded.compiled)
    assert program.plan is not None
    if call.is_export:
        raise _not_exportable(program, call.name)
    if not bound and _is_one_cpu_program(program, call, signature):
        jaxpr = write(ScansAsLoops().run(with_exports_for_cpu(program.block)), call.jaxpr)
        lowering = lower_on_cpu(call, jaxpr, planner.target, commits=any(x.committed for x in signature.results))
        return on_the_cpu(lowering, planner.target, signature)
    return PlanLowering(program.plan, program.block, signature, bound, planner.mover)


def _not_exportable(program: Program, name: str) -> NotImplementedError:
    notes = [note for stage, _ in walk(program.stages) if stage.device != "GPU" for note in stage.notes]
    why = f"{notes[0].operation} at {notes[0].place} ({notes[0].text})" if notes else "its arguments or results"
    return NotImplementedError(
        f"{name} is no single GPU program, so it cannot be exported for the GPU: metalsafe needs the CPU for {why}. "
        "Export it for the CPU, with platforms=['cpu']"
    )


def _is_one_cpu_program(program: Program, call: Call, signature: Signature) -> bool:
    """A plan waits for its callbacks, which keeps them in order with those of the next program."""
    cpu, results = program.planner.target.cpu, signature.results
    if (
        [stage.device for stage in program.stages] != ["CPU"]
        or block_calls(program.block)
        or any(map(has_effects, program.block.ops))
    ):
        return False
    stays = all(result.device is cpu or result.anywhere for result in results)
    return stays and len({x.committed for x in results}) < 2 and not call.committed


def _as_one_gpu_program(call: Call, block: Block, target: Target) -> Any:
    options = call.options | {"name": call.name}
    if any(0 in aval.shape for aval in call.jaxpr.in_avals):
        options["keep_unused"] = False  # nothing reads an empty argument, and the plugin aborts on one
    if not can_donate(call.platform):
        options["donated_invars"] = (False,) * len(block.inputs)  # it would only give a warning
    with enable_x64(call.x64), jax.default_device(target.gpu):
        return lower_with(call.arguments, write(block, call.jaxpr), options)


def lower_on_cpu(call: Call, jaxpr: Any, target: Target, *, commits: bool = False) -> Any:
    options = embedding_constants(default_options(jaxpr, call.name))
    options["donated_invars"] = call.options["donated_invars"]
    if commits:
        options["out_shardings"] = (sharding_of(target.cpu),) * len(jaxpr.out_avals)
    with jax.default_device(target.cpu):
        return lower_with(placeholders(jaxpr), jaxpr, options)
