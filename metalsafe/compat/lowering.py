"""JAX's own lowering, compiling and running of a program."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.compat import names, provenance
from metalsafe.compat.arrays import put, sharding_of, unnamed_sharding
from metalsafe.compat.jaxprs import plain_tracing
from metalsafe.compat.names import UNSPECIFIED, parameter_names
from metalsafe.system.plugins import JAX_METAL

_results_handler = names.find("interpreters.pxla:global_avals_to_results_handler", takes="_ _ _")
_forget_pruned = names.find("interpreters.pxla:_dce_jaxpr evict_weakref", optional=True)


def lower_with(arguments: Sequence[Any], jaxpr: Any, options: dict[str, Any]) -> Any:
    """JAX's own lowering, past the hook."""
    lowering = provenance.lowered(provenance.Origin.OURS, names.resolve_and_lower, arguments, jaxpr=jaxpr, **options)
    if options["keep_unused"] and _forget_pruned:
        _forget_pruned(jaxpr)  # there JAX would cache the jaxpr under itself, and so never free it or its executable
    return lowering


@functools.cache
def _jit_options() -> dict[str, Any]:
    with plain_tracing(x64=False, partitionable=False):
        (call,) = jax.make_jaxpr(names.jit(lambda x: -x))(np.float32(0)).eqns
    extra = {"lowering_parameters": names.LoweringParameters(), "pgle_profiler": None, "lowering_platforms": None}
    return {key: value for key, value in call.params.items() if key != "jaxpr"} | extra


def default_options(jaxpr: Any, name: str) -> dict[str, Any]:
    """What a plain jax.jit passes to the lowering hook."""
    inputs, outputs = len(jaxpr.in_avals), len(jaxpr.out_avals)
    return _jit_options() | {
        "name": name,
        "in_shardings": (UNSPECIFIED,) * inputs,
        "out_shardings": (UNSPECIFIED,) * outputs,
        "in_layouts": (None,) * inputs,
        "out_layouts": (None,) * outputs,
        "donated_invars": (False,) * inputs,
    }


def placeholders(jaxpr: Any) -> list[Any]:
    """Arguments for the lowering hook that are on no device."""
    if names.MetaTy:
        return [names.MetaTy(aval, None, None, False, False) for aval in jaxpr.in_avals]
    return [object() for _ in jaxpr.in_avals]


def lower_for(jaxpr: Any, name: str, device: Any, platform: str | None = None) -> Any:
    """Lowers for one device, or with None for a platform that this machine lacks. Every argument is kept."""
    options = default_options(jaxpr, name) | {"keep_unused": True}
    if device is None:
        return lower_with(placeholders(jaxpr), jaxpr, options | {"lowering_platforms": (platform,)})
    with jax.default_device(device):
        return lower_with(placeholders(jaxpr), jaxpr, options)


def can_donate(platform: str) -> bool:
    return platform in names.donating_platforms


def constant_arguments(lowering: Any) -> Sequence[Any]:
    """Later JAX passes some constants to an executable, before its arguments."""
    return getattr(lowering, "const_args", ())


def used_arguments(executable: Any) -> Collection[int]:
    return executable._kept_var_idx


def give_unnamed_results(executable: Any, cpu: Any) -> None:
    """Marks the results of a CPU program as being there by metalsafe's choice, unless it commits them."""
    loaded, unnamed = executable._unloaded_executable, unnamed_sharding(cpu)
    if not loaded.committed:
        executable._in_shardings = [unnamed] * len(executable._in_shardings)
        executable._out_shardings = [unnamed] * len(executable._out_shardings)
        executable.unsafe_call.out_handler = _results_handler(executable.out_avals, executable._out_shardings, False)


def runner(lowering: Any, executable: Any) -> Callable[..., Sequence[Any]]:
    """Calls an executable that keeps all its arguments, on arrays that are already on its device, with no checks."""
    call, constants = executable.unsafe_call, constant_arguments(lowering)
    constants = executable.shard_const_args(constants) if constants else []
    if call.ordered_effects or call.has_unordered_effects or call.has_host_callbacks:
        return functools.partial(call, *constants)
    execute, handlers = executable.xla_executable.execute_sharded, call.out_handler.handlers
    return lambda *arguments: execute([*constants, *arguments]).consume_with_handlers(handlers)


def python_call(executable: Any, *description: Any) -> Callable[..., Any]:
    """What `Compiled` calls when an executable has no C++ entry. `description` is what `create_cpp_call` got."""
    if len(description) == 1:
        constants = list(executable.shard_const_args(description[0].const_args))
        params = description[0]._replace(executable=executable, const_args=constants)
    else:
        params = names.CompiledCallParams(executable, *description)
    return lambda *arguments, **named: jax.stages.Compiled.call(params, *arguments, **named)[0]


def compile_text(text: str, device: Any) -> Callable[[Sequence[Any]], list[Any]]:
    """Compiles a StableHLO module the way that JAX does. The result takes and gives NumPy arrays."""
    with names.make_ir_context():
        module = names.ir.Module.parse(text)
    options = names.compiler.get_compile_options(1, 1, np.array([[device.id]]))
    compile_module = names.compiler.compile_or_get_cached  # looked up now, since a stand-in replaces it
    known = {"backend": device.client, "computation": module, "compile_options": options, "host_callbacks": []}
    known |= {
        "devices": np.array([device]),
        "executable_devices": getattr(sharding_of(device), "_internal_device_list", None),
    }
    with provenance.vouching():
        executable = compile_module(**{name: known[name] for name in parameter_names(compile_module) if name in known})

    def run(arguments: Sequence[Any]) -> list[Any]:
        results = executable.execute_sharded([put(argument, device) for argument in arguments])
        return [np.asarray(result) for (result,) in results.disassemble_into_single_device_arrays()]

    return run


def fits_stablehlo(jaxpr: Any, version: str) -> bool:
    """Whether jaxlib can write this program for METAL in an old StableHLO, and with no composite in it."""
    text = str(lower_for(jaxpr, "probe", None, JAX_METAL.platform).stablehlo())
    if "stablehlo.fma" in text:  # jaxlib would print its refusal
        return False
    try:
        return b"composite" not in names.serialize(text, version)
    except (RuntimeError, TypeError):
        return False
