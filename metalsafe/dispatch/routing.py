"""Finds the way of a program: the lowering that takes the place of JAX's own."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from metalsafe.backend import copies
from metalsafe.backend.findings import Findings
from metalsafe.backend.lowering import lower_for_cpu
from metalsafe.backend.target import Target, target_for
from metalsafe.backend.transfers import Mover
from metalsafe.compat import marks
from metalsafe.compat.arrays import devices_of, is_on_one_cpu, needs_custom_call, sharding_of
from metalsafe.compat.jaxprs import inner_jaxprs, of_arrays, opened
from metalsafe.compat.meshes import has_explicit_axes
from metalsafe.compat.names import Literal
from metalsafe.compat.outlines import embedding_constants, outline, without_data
from metalsafe.dispatch import last_resort, pipeline
from metalsafe.dispatch.call import Call, signature_of, signature_on
from metalsafe.dispatch.executable import Options, Result, with_options
from metalsafe.dispatch.lowering import lowering_of
from metalsafe.dispatch.plan_executable import PlanLowering
from metalsafe.fallbacks.planning import constants
from metalsafe.fallbacks.planning.choice import HOST
from metalsafe.fallbacks.running.measured_rates import measured
from metalsafe.fallbacks.running.steps import CpuSegment
from metalsafe.guard.watch import engine_failure
from metalsafe.ir.exports import shuns_cpu, with_unrepaired_exports_for_cpu
from metalsafe.ir.nodes import Block
from metalsafe.ir.reader import SeveralDevices, Unreadable
from metalsafe.reasons import Reason, Why
from metalsafe.reports.choices import CPU, GPU, Side
from metalsafe.reports.report import Report
from metalsafe.reports.steps import side_of
from metalsafe.system.plugins import APPLE_PLATFORMS, JAX_METAL

Route = Callable[[Sequence[Any]], Any]  # from a call's arguments to its lowering, or to None to leave it to JAX
_assumed: list[Findings | None] = [None]


@contextlib.contextmanager
def assuming(findings: Findings) -> Iterator[None]:
    """Compiles as if the selftest had found this. The selftest itself uses it, to make a rule fire."""
    _assumed.append(findings)
    try:
        yield
    finally:
        _assumed.pop()


def route_for(call: Call) -> Route:
    """All the calls of one program share it, wherever their uncommitted arguments are."""
    target = target_for(call.platform, call.device, _assumed[-1]) if call.platform in APPLE_PLATFORMS else None
    if target and call.device:
        _check_options(call.compiler_options, target)
    reason: Reason | None = None
    lowering = None
    try:
        if target:
            return _on_apple_gpu(call, target)
        lowering = _with_constants_hoisted(call)
    except SeveralDevices:
        pass
    except Unreadable as error:
        reason = Reason.of(Why.UNREADABLE, problem=str(error))
    except Exception as error:
        if not (reason := engine_failure(error, target) if target and not call.is_export else None):
            raise
    if target and reason:
        lowering = last_resort.on_cpu(call, target, reason)
    return lambda _: lowering


def _check_options(options: Options, target: Target) -> None:
    """Raises what CPU JAX raises, so that the plugin is never blamed for a misspelt option."""
    if options:
        lower_for_cpu(Block([], [], []), target.cpu, "metalsafe_options").compile(dict(options))


def _on_apple_gpu(call: Call, target: Target) -> Route:
    block, named = pipeline.read(call.jaxpr, call.platform, pinned=marks.is_marked(call.options["name"], marks.ON_CPU))
    if named and call.device is not None:
        if named - {target.cpu} != {call.device} and not (call.committed and named == {target.cpu}):
            return lambda _: None
        call = dataclasses.replace(call, committed=True)
    block, arguments = with_unrepaired_exports_for_cpu(block), call.arguments
    if call.is_export:  # only one whole GPU program can be exported
        target = dataclasses.replace(target.favouring_gpu(), store=None, machine=measured(target).machine)
    else:
        target = target if call.device is None else measured(target)
        if target.measures_speed and (call.device is None or any(map(shuns_cpu, block.walk()))):
            target = dataclasses.replace(target.favouring_gpu(), times_both=False)
        call = dataclasses.replace(  # the cache must keep neither the user's arrays nor their function alive
            call,
            arguments=list(map(without_data, call.arguments, call.jaxpr.in_avals)),
            jaxpr=outline(call.jaxpr),
            options=embedding_constants(call.options),
        ).free_of_cpu()
    route = _Route(block, call, dataclasses.replace(target, compiler_options=call.compiler_options))
    lowering = route(arguments)  # now, while a failure can still send the call to the CPU
    return route if route.follows_arguments else lambda _: lowering


class _Route:
    def __init__(self, block: Block, call: Call, target: Target) -> None:
        self._block, self._call, self._target, self._lock = block, call, target, threading.Lock()
        is_marked = target.profile.plugin.refuses_sharding_marks and (
            any(map(needs_custom_call, call.options["out_shardings"]))
            or any(map(has_explicit_axes, call.jaxpr.out_avals))
        )
        is_direct = not (is_marked or any(map(is_on_one_cpu, call.options["out_shardings"])))
        self._prepared = pipeline.prepare(block, target, call.name, direct=is_direct, hoists=not call.is_export)
        chooser = self._prepared.chooser
        self.follows_arguments = bool(chooser and chooser.is_exact and chooser.follows_arguments)
        self._lowerings: dict[Side | None, Any] = {}

    def __call__(self, arguments: Sequence[Any]) -> Any:
        prepared, block, call, target = self._prepared, self._block, self._call, self._target
        places = [_place_of(argument, target) for argument in arguments] if prepared.chooser else []
        side = prepared.chooser.side(places) if prepared.chooser else None

        def again(options: Options) -> Any:
            _check_options(options, target)
            other = dataclasses.replace(target, compiler_options=(*target.compiler_options, *options))
            return _Route(block, call, other)(call.arguments)

        with self._lock:
            if side not in self._lowerings:
                program, report = prepared.program(side, places)
                pipeline.announce(report, target)
                copies.make_room(self, report.gpu_bytes)
                self._lowerings[side] = lowering_of(program, prepared.bound, call, signature_on(call, target))
                if not call.is_export:
                    self._lowerings[side].with_options = again
            return self._lowerings[side]


def _place_of(argument: Any, target: Target) -> Side | None:
    if is_on_one_cpu(sharding := getattr(argument, "sharding", None)):
        return CPU
    if devices := devices_of(sharding):
        return GPU if target.gpu in devices else CPU
    return HOST if isinstance(argument, np.ndarray) or getattr(argument, "is_np_array", False) else None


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

    name, signature = call.name, signature_of(call, lambda _: sharding_of(device), result)

    def lower(options: Options) -> PlanLowering:
        return PlanLowering(CpuSegment(block, mover, name, options), block, signature, bound, mover)

    return with_options(lower, call.compiler_options)


def _constant_bytes(jaxpr: Any) -> int:
    jaxpr, constants = opened(jaxpr)
    literals = [atom.val for eqn in jaxpr.eqns for atom in eqn.invars if type(atom) is Literal]
    inner = sum(_constant_bytes(body) for eqn in jaxpr.eqns for body in inner_jaxprs(eqn))
    return inner + sum(getattr(array, "nbytes", 0) for array in (*constants, *literals))


def report_for(jaxpr: Any, name: str, gpu: Any, arguments: Sequence[Any] = ()) -> Report:
    """What would happen on this GPU, or with None on jax-metal's."""
    platform = gpu.platform if gpu else JAX_METAL.platform
    target = target_for(platform, gpu, _assumed[-1])
    try:
        block, _ = pipeline.read(of_arrays(jaxpr), platform)
    except Unreadable as problem:
        return last_resort.report(jaxpr, name, Reason.of(Why.UNREADABLE, problem=str(problem)), target)
    except SeveralDevices:
        raise ValueError("this program is spread over several devices, so metalsafe leaves it to JAX") from None
    prepared = pipeline.prepare(block, measured(target), name)
    places = [_place_of(argument, target) for argument in arguments] if gpu else []
    side = prepared.chooser.side(places, remembers=False) if prepared.chooser else None
    report = prepared.program(side, places)[1]
    return dataclasses.replace(report, bytes_fetched=prepared.bytes_fetched(side or side_of(report.steps), places))
