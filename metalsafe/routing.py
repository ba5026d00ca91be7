"""Gives the lowering that takes the place of JAX's own, for one call's arguments and options."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from metalsafe import engine, jax_private, marks, run_report
from metalsafe.direct import GuardedLowering
from metalsafe.errors import FallbackError, RuleError, first_line
from metalsafe.expansions import stored_type
from metalsafe.fallbacks import notices, preparation
from metalsafe.fallbacks.executable import PlanLowering, Result, Signature
from metalsafe.fallbacks.steps import CpuSegment, Step
from metalsafe.fallbacks.transfers import Mover
from metalsafe.ir import Block, Op
from metalsafe.places import current_place
from metalsafe.reader import SeveralDevices, Unreadable
from metalsafe.report import Note, Report, Stage, fallbacks_in
from metalsafe.scans import ScansAsLoops
from metalsafe.startup import APPLE_PLATFORMS
from metalsafe.target import Target, target_for
from metalsafe.writer import write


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


def lowering_for(call: Call) -> Any:
    """None leaves the call to JAX."""
    target = target_for(call.platform, call.device) if call.platform in APPLE_PLATFORMS else None
    try:
        return _for_apple_gpu(call, target) if target else _with_constants_hoisted(call)
    except SeveralDevices:
        return None
    except Unreadable as reason:
        return target and _untouched_on_cpu(call, target, str(reason))
    except (FallbackError, RuleError, Warning):
        raise
    except Exception as error:
        if target is None or target.store is None or target.settings.fallback == "error":
            raise
        problem = f"{type(error).__name__}: {first_line(error)}"
    # If the program itself is at fault, this raises what CPU JAX raises.
    return _untouched_on_cpu(
        call, target, f"preparing it for the GPU failed ({problem}); METALSAFE_GUARD=off shows where"
    )


def _for_apple_gpu(call: Call, target: Target) -> Any:
    block, named = engine.read(call.jaxpr, call.platform, pinned=marks.is_marked(call.options["name"], marks.ON_CPU))
    if named and call.device is not None:
        if named != {call.device}:
            return None
        call = dataclasses.replace(call, committed=True)
    direct = not (target.profile.data.only and any(map(jax_private.needs_custom_call, call.options["out_shardings"])))
    program = engine.prepare(block, target, call.name, lambda plan: _announce_later(plan, target), direct=direct)
    _announce(program.report.steps, target)
    run_report.record(program.report)
    signature, planner = _signature(call, target), program.planner
    if code := program.code:

        def reroute(avoid: dict[Op, str]) -> Any:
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
    run_report.record_stages(stages)


def _as_one_gpu_program(call: Call, block: Block) -> Any:
    options = call.options | {"name": call.name}
    if any(0 in aval.shape for aval in call.jaxpr.in_avals):
        options["keep_unused"] = False  # nothing reads an empty argument, and the plugin aborts on one
    if not jax_private.can_donate(call.platform):
        options["donated_invars"] = (False,) * len(block.inputs)  # it would only give a warning
    return jax_private.lower_with(call.arguments, write(block, call.jaxpr), options)


def _as_one_cpu_program(call: Call, jaxpr: Any, cpu: Any) -> Any:
    """With JAX's C++ dispatch, which matters for eager float64 and complex code."""
    options = jax_private.default_options(jaxpr, call.name) | {"donated_invars": call.options["donated_invars"]}
    if not call.everywhere:
        options["out_shardings"] = (jax_private.sharding_of(cpu),) * len(jaxpr.out_avals)
    with jax.default_device(cpu):
        return jax_private.lower_with(jax_private.placeholders(jaxpr), jaxpr, options)


def _untouched_on_cpu(call: Call, target: Target, reason: str) -> Any:
    if call.device is None:
        return None
    lowering = _as_one_cpu_program(dataclasses.replace(call, everywhere=True), call.jaxpr, target.cpu)
    _announce(stages := [_unread(call.jaxpr, call.name, reason)], target)
    run_report.record(Report(call.name, target.profile.plugin, stages))
    return lowering


def _signature(call: Call, target: Target) -> Signature:
    """Types that the GPU lacks live on the CPU, and all others on the GPU."""
    profile = target.profile
    stays_on_cpu = call.everywhere and target.settings.placement == "cpu"

    def home(aval: Any) -> Any:
        return target.gpu if profile.holds(stored_type(aval)[1]) and not stays_on_cpu else target.cpu

    def result(aval: Any, wish: Any) -> Result:
        dtype = stored_type(aval)[1]
        if jax_private.devices_of(wish) and (profile.holds(dtype) or dtype.name in profile.data.stored_dtypes):
            return Result(aval, target.gpu, wish, True)
        device = target.gpu if call.committed and profile.holds(dtype) else home(aval)
        # Outside metalsafe, only being committed keeps JAX from handing such an array to the GPU.
        committed = call.committed if device is target.gpu else not call.everywhere
        return Result(aval, device, device and jax_private.sharding_of(device), committed)

    return _signature_of(call, home, result)


def _signature_of(call: Call, home: Callable[[Any], Any], result: Callable[[Any, Any], Result]) -> Signature:
    shardings = [home(aval) and jax_private.sharding_of(home(aval)) for aval in call.jaxpr.in_avals]
    results = list(map(result, call.jaxpr.out_avals, call.options["out_shardings"]))
    return Signature(call.name, call.jaxpr.in_avals, shardings, results, call.options["donated_invars"])


def _with_constants_hoisted(call: Call) -> Any:
    """On any other device, the only repair: huge embedded constants crash every backend."""
    if call.device is None or _constant_bytes(call.jaxpr) <= preparation.EMBEDDED_BYTES:
        return None
    block, named = engine.read(call.jaxpr, call.platform, prefers_cpu=False)
    block, bound = preparation.hoist_constants(block)
    if not bound or named - {call.device}:
        return None
    device, mover = call.device, Mover(None, call.device)

    def result(aval: Any, wish: Any) -> Result:
        sharding = wish if jax_private.devices_of(wish) else jax_private.sharding_of(device)
        return Result(aval, device, sharding, call.committed or bool(named))

    return PlanLowering(
        CpuSegment(block, mover, call.name), _signature_of(call, lambda _: device, result), bound, mover
    )


def _constant_bytes(jaxpr: Any) -> int:
    jaxpr, constants = jax_private.opened(jaxpr)
    literals = [atom.val for eqn in jaxpr.eqns for atom in eqn.invars if type(atom) is jax_private.Literal]
    inner = sum(_constant_bytes(body) for eqn in jaxpr.eqns for body in jax_private.inner_jaxprs(eqn))
    return inner + sum(getattr(array, "nbytes", 0) for array in (*constants, *literals))


def report_for(jaxpr: Any, name: str, gpu: Any) -> Report:
    """What would happen on this GPU, or with None on jax-metal's."""
    platform = gpu.platform if gpu else "METAL"
    target = target_for(platform, gpu)
    try:
        block, _ = engine.read(jax_private.of_arrays(jaxpr), platform)
    except Unreadable as problem:
        return Report(name, target.profile.plugin, [_unread(jaxpr, name, str(problem))])
    except SeveralDevices:
        raise ValueError("this program is spread over several devices, so metalsafe leaves it to JAX") from None
    return engine.prepare(block, target, name, lambda _: None).report


def _unread(jaxpr: Any, name: str, reason: str) -> Stage:
    return Stage("segment", "CPU", len(jaxpr.eqns), 0, 0, None, [Note(name, current_place(), reason)])
