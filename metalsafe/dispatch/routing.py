"""Gives the lowering that takes the place of JAX's own, for one call's arguments and options."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

from metalsafe.backend.findings import Findings
from metalsafe.backend.target import Target, target_for
from metalsafe.backend.transfers import Mover
from metalsafe.compat import marks
from metalsafe.compat.arrays import devices_of, needs_custom_call, placement_of, sharding_of
from metalsafe.compat.exports import is_repaired
from metalsafe.compat.jaxprs import inner_jaxprs, of_arrays, opened
from metalsafe.compat.meshes import has_explicit_axes
from metalsafe.compat.names import Literal
from metalsafe.dispatch import forms, last_resort, pipeline
from metalsafe.dispatch.call import Call, signature_of, signature_on
from metalsafe.dispatch.choosing import Choosing
from metalsafe.dispatch.executable import PlanLowering, Result
from metalsafe.dispatch.on_cpu import OnCpu
from metalsafe.dispatch.weighing import Weighing
from metalsafe.errors import warn
from metalsafe.fallbacks.planning import constants
from metalsafe.fallbacks.planning.planner import engine_failure
from metalsafe.fallbacks.running.measured_rates import measured
from metalsafe.fallbacks.running.steps import CpuSegment
from metalsafe.ir.exports import shuns_cpu
from metalsafe.ir.reader import SeveralDevices, Unreadable
from metalsafe.reasons import Reason, Why
from metalsafe.reports.report import Report
from metalsafe.system.plugins import APPLE_PLATFORMS, JAX_METAL

_assumed: list[Findings | None] = [None]


# For each jaxpr, what its calls share wherever their uncommitted arguments are: a lowering, `OnCpu` or `Choosing`.
_shared: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def assuming(findings: Findings) -> Iterator[None]:
    """Compiles as if the selftest had found this. The selftest itself uses it, to make a rule fire."""
    _assumed.append(findings)
    try:
        yield
    finally:
        _assumed.pop()


def lowering_for(call: Call) -> Any:
    """None leaves the call to JAX."""
    target = target_for(call.platform, call.device, _assumed[-1]) if call.platform in APPLE_PLATFORMS else None
    try:
        return _for_apple_gpu(call, target) if target else _with_constants_hoisted(call)
    except SeveralDevices:
        return None
    except Unreadable as error:
        reason: Reason | None = Reason.of(Why.UNREADABLE, problem=str(error))
    except Exception as error:
        reason = engine_failure(error, target) if target and not call.is_export else None
        if reason is None:
            raise
    return last_resort.on_cpu(call, target, reason) if target and reason else None


def _for_apple_gpu(call: Call, target: Target) -> Any:
    commitments = [sharding if committed else None for sharding, committed in map(placement_of, call.arguments)]
    key = (target, call.committed, call.everywhere, call.x64, *call.options.values(), *commitments)
    known = _shared.setdefault(call.jaxpr, {})
    if key not in known:
        known.setdefault(key, _route(call, target))
    found = known[key]
    return found.lowering_for(call.arguments) if type(found) in (Choosing, OnCpu) else found


def _route(call: Call, target: Target) -> Any:
    block, named = pipeline.read(call.jaxpr, call.platform, pinned=marks.is_marked(call.options["name"], marks.ON_CPU))
    if named and call.device is not None:
        if named != {call.device}:
            return None
        call = dataclasses.replace(call, committed=True)
    exports = [op.params["exported"] for op in block.walk() if shuns_cpu(op)]
    for name in (exported.fun_name for exported in exports if not is_repaired(exported)):
        warn(
            f"{name} was exported for the GPU unrepaired, so its results may be wrong. "
            "Export it under metalsafe, with fixed shapes"
        )
    if call.is_export or exports or (target.measures_speed and call.device is None):
        target = target.favouring_gpu()  # only a whole GPU program can be exported, and it then runs only there
    elif target.measures_speed:
        target = measured(target)
    is_marked = target.profile.plugin.refuses_sharding_marks and (
        any(map(needs_custom_call, call.options["out_shardings"])) or any(map(has_explicit_axes, call.jaxpr.out_avals))
    )
    prepared = pipeline.prepare(block, target, call.name, direct=not is_marked, hoists=not call.is_export)
    if target.measures_speed:
        return Choosing(prepared, call)
    program = prepared.candidates.usual()
    pipeline.announce(prepared.report(program), target)
    lowering = forms.lowering_of(program, prepared.bound, call, signature_on(call, target))
    return lowering if program.code or type(lowering) is PlanLowering else OnCpu(lowering, call, target)


def _with_constants_hoisted(call: Call) -> Any:
    """On any other device, the only repair: huge embedded constants crash every backend."""
    if call.device is None or _constant_bytes(call.jaxpr) <= constants.EMBEDDED_BYTES:
        return None
    block, named = pipeline.read(call.jaxpr, call.platform, prefers_cpu=False)
    block, bound = constants.hoist_constants(block)
    if not bound or named - {call.device}:
        return None
    device, mover = call.device, Mover(None, call.device)

    def result(aval: Any, wish: Any) -> Result:
        sharding = wish if devices_of(wish) else sharding_of(device)
        return Result(aval, device, sharding, call.committed or bool(named))

    return PlanLowering(CpuSegment(block, mover, call.name), signature_of(call, lambda _: device, result), bound, mover)


def _constant_bytes(jaxpr: Any) -> int:
    jaxpr, constants = opened(jaxpr)
    literals = [atom.val for eqn in jaxpr.eqns for atom in eqn.invars if type(atom) is Literal]
    inner = sum(_constant_bytes(body) for eqn in jaxpr.eqns for body in inner_jaxprs(eqn))
    return inner + sum(getattr(array, "nbytes", 0) for array in (*constants, *literals))


def report_for(jaxpr: Any, name: str, gpu: Any) -> Report:
    """What would happen on this GPU, or with None on jax-metal's."""
    platform = gpu.platform if gpu else JAX_METAL.platform
    target = target_for(platform, gpu, _assumed[-1])
    try:
        block, _ = pipeline.read(of_arrays(jaxpr), platform)
    except Unreadable as problem:
        return last_resort.report(jaxpr, name, Reason.of(Why.UNREADABLE, problem=str(problem)), target)
    except SeveralDevices:
        raise ValueError("this program is spread over several devices, so metalsafe leaves it to JAX") from None
    prepared = pipeline.prepare(block, measured(target) if target.measures_speed else target, name)
    if not target.measures_speed:
        return prepared.report(prepared.candidates.usual())
    choice = Weighing(prepared).update_choice({})
    return prepared.report(prepared.candidates.program(choice.device), [choice] if len(choice.seconds) > 1 else [])
