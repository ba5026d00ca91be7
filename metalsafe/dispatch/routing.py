"""Gives the lowering that takes the place of JAX's own, for one call's arguments and options."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from metalsafe.backend.findings import Findings
from metalsafe.backend.target import Target, target_for
from metalsafe.backend.transfers import Mover
from metalsafe.compat import marks
from metalsafe.compat.arrays import devices_of, needs_custom_call, sharding_of
from metalsafe.compat.jaxprs import inner_jaxprs, of_arrays, opened
from metalsafe.compat.lowering import can_donate, default_options, lower_with, placeholders
from metalsafe.compat.names import Literal
from metalsafe.dispatch import pipeline
from metalsafe.dispatch.executable import PlanLowering, Result, Signature
from metalsafe.dispatch.guarded import GuardedLowering
from metalsafe.errors import FallbackError, RuleError, first_line
from metalsafe.fallbacks.planning import constants
from metalsafe.fallbacks.running.steps import CpuSegment, Step
from metalsafe.ir.expansions import stored_type
from metalsafe.ir.nodes import Block, Op
from metalsafe.ir.reader import SeveralDevices, Unreadable
from metalsafe.ir.scans import ScansAsLoops
from metalsafe.ir.source_lines import current_place
from metalsafe.ir.writer import write
from metalsafe.reasons import Reason, Why
from metalsafe.reports import notices, stats
from metalsafe.reports.report import Note, Report, Stage, fallbacks_in
from metalsafe.system.plugins import APPLE_PLATFORMS, JAX_METAL

_assumed: list[Findings | None] = [None]


@dataclasses.dataclass(frozen=True)
class Call:
    arguments: Sequence[Any]
    jaxpr: Any
    options: dict[str, Any]
    device: Any  # where the user wants it to run; None if it is only lowered, for a platform that is not here
    platform: str
    committed: bool
    everywhere: bool  # whether all of JAX goes through metalsafe

    @property
    def name(self) -> str:
        return marks.unmarked(self.options["name"])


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
        return target and _untouched_on_cpu(call, target, Reason.of(Why.UNREADABLE, problem=str(error)))
    except (FallbackError, RuleError, Warning):
        raise
    except Exception as error:
        if target is None or target.settings.fallback == "error":
            raise
        problem = f"{type(error).__name__}: {first_line(error)}"
    # If the program itself is at fault, this raises what CPU JAX raises.
    return _untouched_on_cpu(call, target, Reason.of(Why.ENGINE_FAILED, error=problem))


def _for_apple_gpu(call: Call, target: Target) -> Any:
    block, named = pipeline.read(call.jaxpr, call.platform, pinned=marks.is_marked(call.options["name"], marks.ON_CPU))
    if named and call.device is not None:
        if named != {call.device}:
            return None
        call = dataclasses.replace(call, committed=True)
    direct = not (
        target.profile.plugin.refuses_sharding_marks and any(map(needs_custom_call, call.options["out_shardings"]))
    )
    program = pipeline.prepare(block, target, call.name, lambda plan: _announce_later(plan, target), direct=direct)
    _announce(program.report.steps, target)
    stats.record(program.report)
    signature, planner = _signature(call, target), program.planner
    if code := program.code:

        def reroute(avoid: dict[Op, Reason]) -> Any:
            return PlanLowering(planner.rerouted(code, avoid), signature, [], planner.mover).compile()

        lowering = _as_one_gpu_program(call, code.repair.block)
        return GuardedLowering(lowering, code, reroute) if target.store else lowering
    assert program.plan is not None
    all_on_cpu = {stage.device for stage in program.report.steps} == {"CPU"} and not program.bound
    if all_on_cpu and all(result.device is target.cpu for result in signature.results) and not call.committed:
        return _as_one_cpu_program(call, write(ScansAsLoops().run(program.block), call.jaxpr), target.cpu)
    return PlanLowering(program.plan, signature, program.bound, planner.mover)


def _announce(stages: Sequence[Stage], target: Target) -> None:
    notices.announce(fallbacks_in(stages), target.settings.fallback)


def _announce_later(plan: Step, target: Target) -> None:
    _announce(stages := plan.stages(), target)
    stats.record_stages(stages)


def _as_one_gpu_program(call: Call, block: Block) -> Any:
    options = call.options | {"name": call.name}
    if any(0 in aval.shape for aval in call.jaxpr.in_avals):
        options["keep_unused"] = False  # nothing reads an empty argument, and the plugin aborts on one
    if not can_donate(call.platform):
        options["donated_invars"] = (False,) * len(block.inputs)  # it would only give a warning
    return lower_with(call.arguments, write(block, call.jaxpr), options)


def _as_one_cpu_program(call: Call, jaxpr: Any, cpu: Any) -> Any:
    """With JAX's C++ dispatch, which matters for eager float64 and complex code."""
    options = default_options(jaxpr, call.name) | {"donated_invars": call.options["donated_invars"]}
    if not call.everywhere:
        options["out_shardings"] = (sharding_of(cpu),) * len(jaxpr.out_avals)
    with jax.default_device(cpu):
        return lower_with(placeholders(jaxpr), jaxpr, options)


def _untouched_on_cpu(call: Call, target: Target, reason: Reason) -> Any:
    if call.device is None:
        return None
    lowering = _as_one_cpu_program(dataclasses.replace(call, everywhere=True), call.jaxpr, target.cpu)
    _announce(stages := [_unread(call.jaxpr, call.name, reason)], target)
    stats.record(Report(call.name, target.profile.plugin.distribution, stages))
    return lowering


def _signature(call: Call, target: Target) -> Signature:
    """Types that the GPU lacks live on the CPU, and all others on the GPU."""
    profile = target.profile
    stays_on_cpu = call.everywhere and target.settings.placement == "cpu"

    def home(aval: Any) -> Any:
        return target.gpu if profile.holds(stored_type(aval)[1]) and not stays_on_cpu else target.cpu

    def result(aval: Any, wish: Any) -> Result:
        dtype = stored_type(aval)[1]
        if devices_of(wish) and (profile.holds(dtype) or dtype.name in profile.support.stored_dtypes):
            return Result(aval, target.gpu, wish, True)
        device = target.gpu if call.committed and profile.holds(dtype) else home(aval)
        # Outside metalsafe, only being committed keeps JAX from handing such an array to the GPU.
        committed = call.committed if device is target.gpu else not call.everywhere
        return Result(aval, device, device and sharding_of(device), committed)

    return _signature_of(call, home, result)


def _signature_of(call: Call, home: Callable[[Any], Any], result: Callable[[Any, Any], Result]) -> Signature:
    shardings = [home(aval) and sharding_of(home(aval)) for aval in call.jaxpr.in_avals]
    results = list(map(result, call.jaxpr.out_avals, call.options["out_shardings"]))
    return Signature(call.name, call.jaxpr.in_avals, shardings, results, call.options["donated_invars"])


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

    return PlanLowering(
        CpuSegment(block, mover, call.name), _signature_of(call, lambda _: device, result), bound, mover
    )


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
        return Report(
            name,
            target.profile.plugin.distribution,
            [_unread(jaxpr, name, Reason.of(Why.UNREADABLE, problem=str(problem)))],
        )
    except SeveralDevices:
        raise ValueError("this program is spread over several devices, so metalsafe leaves it to JAX") from None
    return pipeline.prepare(block, target, name, lambda _: None).report


def _unread(jaxpr: Any, name: str, reason: Reason) -> Stage:
    return Stage("segment", "CPU", len(jaxpr.eqns), 0, 0, None, [Note(name, current_place(), reason)])
