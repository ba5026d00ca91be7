"""Runs a program on the CPU that the engine cannot read or has failed on, with as little of the engine as possible."""

import dataclasses
from collections.abc import Callable
from typing import Any

from metalsafe.backend.costs import unread_flops
from metalsafe.backend.target import Target
from metalsafe.backend.transfers import Mover
from metalsafe.compat.jaxprs import inner_jaxprs, opened
from metalsafe.dispatch import devices, pipeline
from metalsafe.dispatch.call import Call, signature_on
from metalsafe.dispatch.direct import on_the_cpu
from metalsafe.dispatch.executable import Lowering, Options, with_options
from metalsafe.dispatch.lowering import lower_on_cpu
from metalsafe.dispatch.plan_executable import PlanLowering
from metalsafe.fallbacks.running.steps import CpuSegment
from metalsafe.ir.source_lines import current_place
from metalsafe.reasons import Reason, Why
from metalsafe.reports.report import Report
from metalsafe.reports.steps import Note

# These may name the GPU, and JAX would then lower the whole program for it, or refuse the CPU.
_NAMING_DEVICES = frozenset({"shard_map", "sharding_constraint", "device_put", "call_exported"})


def on_cpu(call: Call, target: Target, reason: Reason) -> Any:
    """If the program itself is at fault, this raises what CPU JAX raises. None leaves the call to JAX."""
    if call.device is None or call.is_export:
        return None
    needs_reading = reason.why is Why.ENGINE_FAILED and (call.committed or _may_name_devices(call.jaxpr))
    lower = _as_plan(call, target) if needs_reading else None
    if lower is None:
        if call.device in devices.devices_named_in(call.jaxpr):
            return None  # the last check then refuses it
        untouched, signature = lower_on_cpu(call, call.jaxpr, target), signature_on(call, target)

        def lower(options: Options) -> Lowering:
            return on_the_cpu(untouched, dataclasses.replace(target, compiler_options=options), signature)

    lowering = with_options(lower, call.compiler_options)
    pipeline.announce(report(call.jaxpr, call.name, reason, target), target)
    return lowering


def _as_plan(call: Call, target: Target) -> Callable[[Options], Lowering] | None:
    """Reading drops the names of devices, and a plan puts committed results back on the GPU."""
    try:
        block, named = pipeline.read(call.jaxpr, call.platform)
        signature = signature_on(dataclasses.replace(call, committed=call.committed or bool(named)), target)
        mover, name = Mover(target), call.name

        def lower(options: Options) -> Lowering:
            return PlanLowering(CpuSegment(block, mover, name, options), block, signature, [], mover)

        lower(())
        return lower
    except Exception:  # this may be the very part that failed
        return None


def _may_name_devices(jaxpr: Any) -> bool:
    equations = opened(jaxpr)[0].eqns
    return any(x.primitive.name in _NAMING_DEVICES or any(map(_may_name_devices, inner_jaxprs(x))) for x in equations)


def report(jaxpr: Any, name: str, reason: Reason, target: Target) -> Report:
    return pipeline.unplanned_report(jaxpr, name, [Note(name, current_place(), reason)], unread_flops(jaxpr), target)
