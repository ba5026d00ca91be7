"""A stand-in for a Mac's GPU: a second JAX backend named METAL, the default one, as on a Mac.

Every program for it goes through the plugin's real compiler, and what then runs is that compiler's
output, evaluated on the CPU. Its timings say nothing about a GPU.
"""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import functools
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax._src import compiler, config, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

from . import hazards, mps
from .compiler import compile_module

NAME = "METAL"
SETTINGS = "METALSAFE_EMULATOR"
Depth = Literal["values", "compile", "nothing"]
Fault = Literal["reject", "abort", "abort_running", "hang", "wrong"]

_enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
_cost_analysis = xla_client.LoadedExecutable.cost_analysis
_SPELLED = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64"}
_KINDS = {"f": "float", "i": "int", "ui": "uint"}


class MacWouldCrash(BaseException):
    """A Mac would lose the whole process here, so `except Exception` must not hide it."""


@dataclasses.dataclass(frozen=True)
class Compilation:
    platform: str
    name: str
    flops: float  # XLA's estimate for one run, each loop body counted once
    mps: str  # the plugin's output, if it was asked
    has_arguments: bool  # without any, it only works out a constant


# Every program compiled so far, for either backend.
compilations: list[Compilation] = []


def install(*, macos: int = 15, depth: Depth = "values", faults: dict[str, Fault] | None = None) -> None:
    """Adds the backend, here and in child processes. Call it once, before JAX computes anything.

    `depth` says how much is checked: "values" is everything; "compile" gives the plugin's verdict and
    the known crashes but XLA's values; "nothing" leaves a plain second device, to time overheads.
    `faults` invents defects that nobody knows of, such as {"mps.sin": "abort"}.
    """
    if xla_bridge._backends:
        raise RuntimeError("install the stand-in before JAX creates its backends")
    package = Path(__file__).parent
    paths = [package / "site", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(str(path) for path in paths if path))
    os.environ[SETTINGS] = json.dumps({"macos": macos, "depth": depth, "faults": faults})
    clients: list[Any] = []

    def create_client() -> Any:
        clients.append(xla_bridge.make_cpu_client())
        return clients[-1]

    xla_bridge.register_backend_factory(NAME, create_client, priority=500, fail_quietly=False)
    _rename(xla_client.Client, "platform", lambda client: client in clients)
    _rename(xla_client.Client, "_raw_platform", lambda client: client in clients)
    _rename(xla_client.Device, "platform", lambda device: device.client in clients)
    platform.mac_ver = lambda *_: (f"{macos}.5", ("", "", ""), "arm64")  # type: ignore[assignment]
    _withhold(xla_client.LoadedExecutable, "cost_analysis", lambda executable: executable.client in clients)
    _withhold(
        xla_client.LoadedExecutable,
        "get_compiled_memory_stats",
        lambda executable: executable.client in clients,
        MacWouldCrash,
    )
    _withhold(xla_client._xla, "hlo_module_cost_analysis", lambda client: client in clients)
    _withhold(
        xla_client._xla,
        "buffer_to_dlpack_managed_tensor",
        lambda array: any(d.client in clients for d in array.devices()),
    )
    compile_with_xla = compiler.compile_or_get_cached

    @functools.wraps(compile_with_xla)
    def compile_as_a_mac(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        name = str(module.operation.attributes["sym_name"]).strip('"')
        program, has_arguments = "", bool(_main(module).type.inputs)
        if backend in clients and depth != "nothing":
            program = _with_faults(_accepted(module, name, macos), faults or {})
            if depth == "values":
                module = _in_fresh_thread(_lower_for_cpu, program, module)
            if any(fault == "abort_running" and f'"{op}"' in program for op, fault in (faults or {}).items()):
                _abort_when_run(module)
        executable = compile_with_xla(backend, module, *args, **kwargs)
        compilations.append(Compilation(backend.platform, name, _flops(executable), program, has_arguments))
        return executable

    compiler.compile_or_get_cached = compile_as_a_mac


def _accepted(module: Any, name: str, macos: int) -> str:
    verdict = compile_module(module)
    if verdict.status == "rejected":
        raise jax.errors.JaxRuntimeError(verdict.message)
    reasons = hazards.find(verdict.module, macos) if verdict.accepted else [verdict.message]
    inputs, outputs = _signature(module) if verdict.accepted else ([], [])
    if any(spec.dtype == np.uint64 for spec in inputs + outputs):
        raise jax.errors.JaxRuntimeError("a uint64 argument or result was reported to fail on a Mac")
    if any(spec.size == 0 for spec in inputs):
        reasons.append("an argument with no elements (jax#19841)")
    if reasons:
        raise MacWouldCrash(f"{name}: {'; '.join(reasons)}")
    return verdict.module


def _with_faults(program: str, faults: dict[str, Fault]) -> str:
    for op, fault in faults.items():
        if f'"{op}"' not in program:
            continue
        if fault == "reject":
            raise jax.errors.JaxRuntimeError("UNKNOWN: error: failed to legalize operation")
        if fault == "abort":
            sys.stderr.flush()
            os.abort()
        if fault == "hang":
            time.sleep(3600)
        if fault == "wrong":
            program = program.replace(f'"{op}"', '"mps.negative"')  # for an op of one operand
    return program


def _abort_when_run(module: Any) -> None:
    """Makes the program call C's abort() as it runs, perhaps after its dispatch has returned. For JAX up to 0.5."""
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    abort = capsule(ctypes.cast(ctypes.CDLL(None).abort, ctypes.c_void_p), b"xla._CUSTOM_CALL_TARGET", None)
    xla_client.register_custom_call_target("metalsafe_abort", abort, platform="cpu", api_version=0)
    with module.context, mlir.ir.Location.unknown(), mlir.ir.InsertionPoint.at_block_begin(_main(module).entry_block):
        mlir.custom_call("metalsafe_abort", result_types=[], operands=[], has_side_effect=True)


def _lower_for_cpu(program: str, original: Any) -> Any:
    """A module with the signature of `original` that computes the MPS program."""
    inputs, outputs = _signature(original)
    evaluate = mps.to_function(program)

    def with_empty_results(*arguments: Any) -> list[Any]:
        results = (x for x in evaluate(*arguments) if x.size)
        return [next(results) if spec.size else jnp.zeros(spec.shape, spec.dtype) for spec in outputs]

    # Newer JAX turns constants over 1 KiB into arguments, which would change the signature.
    embedded = (
        config.embedded_constants_max_bytes(2**62)
        if hasattr(config, "embedded_constants_max_bytes")
        else contextlib.nullcontext()
    )
    with _enable_x64(True), embedded, jax.default_device(jax.devices("cpu")[0]):
        try:
            return jax.jit(with_empty_results, keep_unused=True).lower(*inputs).compiler_ir()
        except mps.InvalidProgram as error:
            raise MacWouldCrash(f"the plugin's output is malformed: {error}") from error


def _main(module: Any) -> Any:
    return next(op for op in module.body.operations if str(op.attributes["sym_name"]) == '"main"')


def _signature(module: Any) -> tuple[list[jax.ShapeDtypeStruct], list[jax.ShapeDtypeStruct]]:
    main = _main(module)
    return [_spec(type) for type in main.type.inputs], [_spec(type) for type in main.type.results]


def _spec(tensor_type: Any) -> jax.ShapeDtypeStruct:
    tensor = mlir.ir.RankedTensorType(tensor_type)
    name = str(tensor.element_type)
    name = _SPELLED.get(name) or re.sub("^[a-z]+", lambda kind: _KINDS[kind[0]], name)
    return jax.ShapeDtypeStruct(tuple(tensor.shape), np.dtype(name))


def _in_fresh_thread(function: Callable[..., Any], *args: Any) -> Any:
    """JAX keeps traces and option scopes per thread, so the caller's cannot leak in."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def _flops(executable: Any) -> float:
    return max(0.0, float(_cost_analysis(executable).get("flops", 0)))


def _rename(owner: type, attribute: str, is_ours: Callable[[Any], bool]) -> None:
    if original := owner.__dict__.get(attribute):
        setattr(owner, attribute, property(lambda self: NAME if is_ours(self) else original.__get__(self)))


def _withhold(
    owner: Any, name: str, is_ours: Callable[[Any], bool], error: type[BaseException] = jax.errors.JaxRuntimeError
) -> None:
    """Makes a function fail for the stand-in, given as its first argument, as it does for the plugin."""
    original = getattr(owner, name)

    def guarded(subject: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours(subject):
            raise error(f"UNIMPLEMENTED: jax-metal has no {name}")
        return original(subject, *args, **kwargs)

    setattr(owner, name, guarded)
