"""A stand-in for a Mac's GPU: a second JAX backend under the plugin's name, the default one, as on a Mac.

For jax-metal every program goes through the plugin's real compiler, and what then runs is that compiler's
output, evaluated on the CPU. Its timings say nothing about a GPU.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax._src import compiler

from . import backend, invented, maintained, metal, settings, stablehlo
from .errors import MacWouldCrash
from .settings import Depth, Fault, Settings

__all__ = ["NAME", "SETTINGS", "Compilation", "MacWouldCrash", "compilations", "install", "installed"]

NAME = "METAL"  # jax-metal's platform
SETTINGS = settings.VARIABLE  # the environment variable by which child processes inherit the stand-in


@dataclasses.dataclass(frozen=True)
class Compilation:
    platform: str
    name: str
    flops: float  # XLA's estimate for one run, each loop body counted once
    mps: str  # jax-metal's output, if it was asked
    has_arguments: bool  # without any, it only works out a constant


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
) -> None:
    """Adds the backend, here and in child processes. Call it before JAX computes anything.

    `plugin` is "jax-metal", the default, or one of "jax-mps", "metaljax", "jax-graft" and "applejax".
    `macos` is a major version; the default is 15, or the oldest that the plugin runs on.
    `depth` says how much is checked: "values" is everything; "compile" gives the plugin's verdict and
    the known crashes but XLA's values; "nothing" leaves a plain second device, to time overheads.
    `faults` invents defects that nobody knows of, such as {"mps.sin": "abort"}.
    """
    global installed
    chosen = settings.choose(plugin, macos, depth, faults)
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
        maintained.add_lowerings(chosen.plugin, chosen.platform)
        if chosen.depth != "nothing":
            maintained.watch_transfers(chosen.plugin)
    compiler.compile_or_get_cached = _as_on_a_mac(compiler.compile_or_get_cached, chosen)
    installed = chosen


def _as_on_a_mac(compile_with_xla: Callable[..., Any], chosen: Settings) -> Callable[..., Any]:
    @functools.wraps(compile_with_xla)
    def compile(client: Any, module: Any, devices: Any, options: Any, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
        name, has_arguments = stablehlo.symbol(module), bool(stablehlo.main(module).type.inputs)
        program = ""
        if backend.is_ours(client) and chosen.depth != "nothing":
            module, program, faults = _through_plugin(module, chosen)
            if "abort_running" in faults.values():
                callbacks = invented.abort_when_run(module, callbacks)
        executable = compile_with_xla(client, module, devices, options, callbacks, *args, **kwargs)
        compilations.append(Compilation(client.platform, name, backend.flops(executable), program, has_arguments))
        return executable

    return compile


def _through_plugin(module: Any, chosen: Settings) -> tuple[Any, str, dict[str, Fault]]:
    """The module for XLA to compile in its place, the MPS program if any, and the invented faults that it meets."""
    if chosen.plugin != settings.JAX_METAL:
        maintained.check(chosen.plugin, module)
        faults = invented.met_in(stablehlo.text(module), chosen.faults) if chosen.faults else {}
        invented.fail_to_compile(faults)
        invented.spoil_stablehlo(module, faults)
        return module, "", faults
    program = metal.to_mps(module, chosen.macos)
    faults = invented.met_in(program, chosen.faults)
    invented.fail_to_compile(faults)
    program = invented.spoil_mps(program, faults)
    return metal.to_cpu_module(program, module) if chosen.depth == "values" else module, program, faults
