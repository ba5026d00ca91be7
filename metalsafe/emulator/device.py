"""A stand-in for a Mac's GPU: a second JAX backend under the plugin's name, the default one, as on a Mac.

For jax-metal every program goes through the plugin's real compiler, and what then runs is that compiler's
output, evaluated on the CPU. Its timings say nothing about a GPU.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax._src import compiler

from . import backend, clock, custom_calls, invented, lowerings, maintained, metal, settings, stablehlo, work
from .errors import MacWouldCrash
from .settings import Depth, Fault, Settings
from .wrong_values import miscomputed

__all__ = ["NAME", "SETTINGS", "Compilation", "MacWouldCrash", "compilations", "install", "installed"]

NAME = "METAL"  # jax-metal's platform
SETTINGS = settings.VARIABLE  # the environment variable by which child processes inherit the stand-in


@dataclasses.dataclass(frozen=True)
class Compilation:
    platform: str
    name: str
    flops: float  # XLA's estimate for one run and LAPACK's work, each loop body counted once
    mps: str  # jax-metal's output, if it was asked
    has_arguments: bool  # without any, it only works out a constant
    custom_calls: frozenset[str] = frozenset()  # those that a maintained plugin got, with their options and types


# Every program compiled so far, for either backend.
compilations: list[Compilation] = []

# What this process stands in for.
installed: Settings | None = None


def install(
    *,
    macos: int | None = None,
    depth: Depth = "values",
    faults: dict[str, Fault] | None = None,
    plugin: str | None = None,
    chip: int | str | None = None,
) -> None:
    """Adds the backend, here and in child processes. Call it before JAX computes anything.

    `plugin` is "jax-metal", the default, or one of "jax-mps", "metaljax", "jax-graft" and "applejax".
    `macos` is a major version; the default is 15, or the oldest that the plugin runs on.
    `depth` says how much is checked: "values" is everything; "compile" gives the plugin's verdict and
    the known crashes but XLA's values; "nothing" leaves a plain second device, to time overheads.
    `faults` invents defects that nobody knows of, such as {"mps.sin": "abort"}.
    `chip` is a generation such as 2 or "M2"; the default is an unknown chip, which has the defects of all.
    """
    global installed
    chosen = settings.choose(plugin, macos, depth, faults, chip)
    if chosen == installed:
        return
    if installed or backend.is_registered(chosen.platform):
        raise RuntimeError(f"this process already has a GPU: {installed or chosen.platform}. Use a new process")
    if backend.has_started():
        raise RuntimeError("install the stand-in before JAX creates its backends")
    settings.announce(chosen)
    backend.register(chosen.platform)
    if chosen.plugin == settings.JAX_METAL:
        backend.withhold_analyses()
    else:
        lowerings.add(chosen.plugin, chosen.platform)
        if chosen.depth != "nothing":
            maintained.watch_transfers(chosen.plugin)
    compiler.compile_or_get_cached = _as_on_a_mac(compiler.compile_or_get_cached, chosen)
    clock.inherit()
    installed = chosen


def _as_on_a_mac(compile_with_xla: Callable[..., Any], chosen: Settings) -> Callable[..., Any]:
    signature = inspect.signature(compile_with_xla)  # the order of its parameters differs between releases

    @functools.wraps(compile_with_xla)
    def compile(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        client, module, callbacks = given["backend"], given["computation"], list(given["host_callbacks"])
        name, has_arguments = stablehlo.symbol(module), bool(stablehlo.main(module).type.inputs)
        on_gpu = backend.is_ours(client)
        taken = _through_plugin(module, chosen) if on_gpu and chosen.depth != "nothing" else _Taken(module)
        calls = custom_calls.described(module) if on_gpu and chosen.plugin != settings.JAX_METAL else frozenset()
        module = custom_calls.replaced(taken.module) if calls else taken.module
        module = clock.slowed(module, "gpu" if on_gpu else "cpu", callbacks)
        module = invented.stop_when_run(module, taken.faults, callbacks)
        executable = compile_with_xla(**given | {"computation": module, "host_callbacks": callbacks})
        if refusal := taken.refusal or invented.refusal_when_run(taken.faults):
            backend.refuse_to_run(executable, refusal)
        flops = backend.flops(executable) + work.in_lapack(module)
        compilations.append(Compilation(client.platform, name, flops, taken.mps, has_arguments, calls))
        return executable

    return compile


@dataclasses.dataclass(frozen=True)
class _Taken:
    """A program that the plugin has compiled."""

    module: Any  # for XLA to compile in its place
    mps: str = ""
    faults: dict[str, Fault] = dataclasses.field(default_factory=dict)  # the invented ones that it meets
    refusal: BaseException | None = None  # what each run raises


def _through_plugin(module: Any, chosen: Settings) -> _Taken:
    if chosen.plugin != settings.JAX_METAL:
        refusal = maintained.check(chosen.plugin, module)
        faults = invented.met_in(stablehlo.text(module), chosen.faults) if chosen.faults else {}
        invented.fail_to_compile(faults)
        invented.spoil_stablehlo(module, faults)
        return _Taken(miscomputed(module, chosen), "", faults, refusal)
    program = metal.to_mps(module, chosen.macos)
    faults = invented.met_in(program, chosen.faults)
    invented.fail_to_compile(faults)
    program = invented.spoil_mps(program, faults)
    return _Taken(metal.to_cpu_module(program, module) if chosen.depth == "values" else module, program, faults)
