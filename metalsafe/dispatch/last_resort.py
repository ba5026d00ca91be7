"""Runs a program on the CPU that the engine cannot read or has failed on, with as little of the engine as possible."""

import dataclasses
from typing import Any

from metalsafe.backend.costs import unread_flops
from metalsafe.backend.target import Target
from metalsafe.backend.transfers import Mover
from metalsafe.compat.jaxprs import inner_jaxprs, opened
from metalsafe.dispatch import devices, forms, pipeline
from metalsafe.dispatch.call import Call, signature_on
from metalsafe.dispatch.executable import PlanLowering
from metalsafe.dispatch.on_cpu import OnCpu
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
    lowering = _as_plan(call, target) if needs_reading else None
    if lowering is None:
        if call.device in devices.devices_named_in(call.jaxpr):
            return None  # the last check then warns that it has no repairs
        untouched = forms.as_one_cpu_program(call, call.jaxpr, target.cpu)
        lowering = OnCpu(untouched, call, target).lowering_for(call.arguments)
    pipeline.announce(report(call.jaxpr, call.name, reason, target), target)
    return lowering


def _as_plan(call: Call, target: Target) -> PlanLowering | None:
    """Reading drops the names of devices, and a plan puts committed results back on the GPU."""
    try:
        block, named = pipeline.read(call.jaxpr, call.platform)
        signature = signature_on(dataclasses.replace(call, committed=call.committed or bool(named)), target)
        mover = Mover(target)
        return PlanLowering(CpuSegment(block, mover, call.name), signature, [], mover)
    except Exception:  # this may be the very part that failed
        return None


def _may_name_devices(jaxpr: Any) -> bool:
    equations = opened(jaxpr)[0].eqns
    return any(x.primitive.name in _NAMING_DEVICES or any(map(_may_name_devices, inner_jaxprs(x))) for x in equations)


def report(jaxpr: Any, name: str, reason: Reason, target: Target) -> Report:
    return pipeline.unplanned_report(jaxpr, name, [Note(name, current_place(), reason)], unread_flops(jaxpr), target)
