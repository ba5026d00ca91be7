"""The two stages that a program passes under jax-metal: the plugin's compiler, and then macOS."""

import concurrent.futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metalsafe.system import installation

from . import hazards, mps, stablehlo
from .backend import enable_x64
from .compiler import compile_module
from .errors import MacWouldCrash


def to_mps(module: Any, macos: int) -> str:
    """The MPS program that the plugin makes of a module. Raises where a Mac would raise or crash."""
    verdict = compile_module(module)
    if verdict.status == "rejected":
        raise jax.errors.JaxRuntimeError(verdict.message)
    reasons = hazards.find(verdict.module, macos, installation.chip()) if verdict.accepted else [verdict.message]
    inputs, outputs = stablehlo.signature(module) if verdict.accepted else ([], [])
    if any(spec.dtype == np.uint64 for spec in inputs + outputs):
        raise jax.errors.JaxRuntimeError("a uint64 argument or result was reported to fail on a Mac")
    if any(spec.size == 0 for spec in inputs):
        reasons.append("an argument with no elements (jax#19841)")
    if reasons:
        raise MacWouldCrash(f"{stablehlo.symbol(module)}: {'; '.join(reasons)}")
    return verdict.module


def to_cpu_module(program: str, original: Any) -> Any:
    """A module with the signature of `original` that computes the MPS program."""
    # JAX keeps traces and option scopes per thread, so in a fresh one the caller's cannot leak in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(_lower, program, original).result()


def _lower(program: str, original: Any) -> Any:
    inputs, outputs = stablehlo.signature(original)
    evaluate = mps.to_function(program)

    def with_empty_results(*arguments: Any) -> list[Any]:
        results = (x for x in evaluate(*arguments) if x.size)
        return [next(results) if spec.size else jnp.zeros(spec.shape, spec.dtype) for spec in outputs]

    with enable_x64(True), stablehlo.with_constants_inside(), jax.default_device(jax.devices("cpu")[0]):
        try:
            return jax.jit(with_empty_results, keep_unused=True).lower(*inputs).compiler_ir()
        except mps.InvalidProgram as error:
            raise MacWouldCrash(f"the plugin's output is malformed: {error}") from error
