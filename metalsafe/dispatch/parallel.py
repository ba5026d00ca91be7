"""Finds a way to run a pmap over more devices than the one GPU: as a vmap there, or on the CPU's devices."""

import os
from typing import Any

import jax

from metalsafe import settings
from metalsafe.backend import hardware
from metalsafe.backend.costs import unread_flops
from metalsafe.backend.target import target_for
from metalsafe.compat import marks
from metalsafe.compat.jaxprs import inner_jaxprs, opened, side_effects
from metalsafe.compat.keys import is_key
from metalsafe.compat.lowering import default_options, lower_with, placeholders
from metalsafe.compat.pmaps import Spread, Way, cpu_devices
from metalsafe.dispatch import pipeline, routing
from metalsafe.ir.nodes import CALLBACKS
from metalsafe.ir.source_lines import current_place
from metalsafe.reasons import Reason, Why
from metalsafe.reports.report import Report
from metalsafe.reports.steps import Note, fallbacks_in

# Under vmap these call the host another number of times, draw other bits or run other code.
_CHANGED_BY_VMAP = frozenset({*CALLBACKS, "rng_bit_generator", "rng_uniform", "custom_vmap_call", "ffi_call"})
_VMAP_SAFE_KEYS = "key<fry>"


def way_for(spread: Spread) -> Way:
    chosen, name = settings.current(), marks.unmarked(spread.name)
    report = None if chosen.placement == "cpu" else _batched_report(spread)
    if report is None:
        _record_on_cpu(name, spread.count, spread.jaxpr, spread.gpu)
        return Way.CPU_DEVICES
    if chosen.fallback == "error" or _prefers_gpu(report, spread):
        return Way.BATCHED
    notes = fallbacks_in(report.steps)  # with none, it moves for speed
    _record(name, spread.jaxpr, spread.gpu, notes, report.flops_on("GPU") + report.flops_on("CPU"))
    return Way.CPU_DEVICES


def route_to_cpu_devices(jaxpr: Any, name: str, count: int, gpu: Any) -> routing.Route:
    """For a jit that holds a pmap."""
    with jax.default_device(cpu_devices()[0]):
        lowering = lower_with(placeholders(jaxpr), jaxpr, default_options(jaxpr, marks.unmarked(name)))
    _record_on_cpu(marks.unmarked(name), count, jaxpr, gpu)
    return lambda _: lowering


def _batched_report(spread: Spread) -> Report | None:
    """What the engine would make of the vmap. None if that is not the same program."""
    if not _survives_vmap(spread.jaxpr):
        return None
    try:
        return routing.report_for(spread.batched(), spread.name, spread.gpu)
    except Exception:  # vmap lacks some collectives, and refuses them with any type of error; pmap is still right
        return None


def _survives_vmap(jaxpr: Any, *, conditional: bool = False) -> bool:
    """A vmap runs every branch and trip for every element, so a `while` inside one of them might never end."""
    for eqn in opened(jaxpr)[0].eqns:
        name, dtypes = eqn.primitive.name, [getattr(var.aval, "dtype", None) for var in eqn.invars]
        if name in _CHANGED_BY_VMAP or side_effects(eqn) or (name == "while" and conditional):
            return False
        if any(dtype is not None and is_key(dtype) and str(dtype) != _VMAP_SAFE_KEYS for dtype in dtypes):
            return False
        inside = conditional or name in ("while", "cond")
        if not all(_survives_vmap(inner, conditional=inside) for inner in inner_jaxprs(eqn)):
            return False
    return True


def _prefers_gpu(report: Report, spread: Spread) -> bool:
    chosen = settings.current()
    if not any(stage.device == "GPU" for stage in report.segments) or report.cpu_seconds is None:
        return False
    if chosen.placement == "gpu" or not (hardware.measures_speed(chosen, spread.gpu) or fallbacks_in(report.steps)):
        return True
    return report.seconds < report.cpu_seconds / min(spread.count, os.cpu_count() or 1)


def _record_on_cpu(name: str, count: int, jaxpr: Any, gpu: Any) -> None:
    asked = settings.current().placement == "cpu"
    reason = Reason.of(Why.SETTING, setting="METALSAFE_PLACEMENT=cpu") if asked else None
    note = Note(name, current_place(), reason or Reason.of(Why.SEVERAL_DEVICES, count=count), asked)
    _record(name, jaxpr, gpu, [note], count * unread_flops(jaxpr))


def _record(name: str, jaxpr: Any, gpu: Any, notes: list[Note], flops: float) -> None:
    target = target_for(gpu.platform, gpu)
    pipeline.announce(pipeline.unplanned_report(jaxpr, name, notes, flops, target), target)
