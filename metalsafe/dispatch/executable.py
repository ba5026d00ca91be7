"""A plan in the shape of JAX's own lowering and executable, so that jit, pmap and AOT calls can run it."""

import collections
import dataclasses
import functools
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend.transfers import Datum, Mover
from metalsafe.compat.arrays import relabel
from metalsafe.compat.jaxprs import array_type
from metalsafe.compat.keys import is_key, key_data, wrap_keys
from metalsafe.compat.names import UNSPECIFIED, ArrayImpl, check_special, shaped_abstractify
from metalsafe.fallbacks.running.steps import Step
from metalsafe.ir.expansions import stored_type
from metalsafe.reports.counters import COUNTERS


@dataclasses.dataclass(frozen=True)
class Result:
    aval: Any
    device: Any
    sharding: Any
    committed: bool


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    arguments: Sequence[Any]  # JAX's types
    argument_shardings: Sequence[Any]
    results: Sequence[Result]
    donated: Sequence[bool]


class PlanExecutable:
    is_plan = True
    _auto_spmd_lowering = False
    fingerprint = None

    def __init__(self, plan: Step, signature: Signature, bound: Sequence[Any], mover: Mover) -> None:
        self._plan, self._signature, self._mover = plan, signature, mover
        self._bound = [mover.borrow(array, array.dtype) for array in bound]
        self._dtypes = [stored_type(aval)[1] for aval in signature.arguments]
        self._has_odd_arguments = any(aval.dtype != dtype for aval, dtype in zip(signature.arguments, self._dtypes))
        self._finishers = [_finisher(result, mover) for result in signature.results]
        self._donated = _usable_donations(signature)
        # JAX's Compiled reads these.
        self.in_avals, self.out_avals = list(signature.arguments), [result.aval for result in signature.results]
        self._kept_var_idx = set(range(len(self.in_avals)))
        self._all_args_info = types.SimpleNamespace(in_avals=self.in_avals)
        self._in_shardings = list(signature.argument_shardings)
        self._out_shardings = [result.sharding for result in signature.results]
        self._xla_in_layouts, self._xla_out_layouts = [None] * len(self.in_avals), [None] * len(self.out_avals)

    def unsafe_call(self, *arguments: Any) -> list[Any]:
        COUNTERS.add("plan_calls")
        stored = map(stored_array, arguments) if self._has_odd_arguments else arguments
        outputs = self._plan.run([*map(self._mover.borrow, stored, self._dtypes), *self._bound])
        results = [finish(datum) for finish, datum in zip(self._finishers, outputs)]
        for index in self._donated:
            if isinstance(arguments[index], jax.Array) and not arguments[index].is_deleted():
                arguments[index].delete()
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
            check_special(self._signature.name, [x for x in results if type(x) is ArrayImpl])
        return results

    def call(self, *arguments: Any) -> list[Any]:
        for number, (argument, expected) in enumerate(zip(arguments, self.in_avals)):
            if isinstance(argument, jax.core.Tracer):
                raise TypeError("a compiled function cannot be traced")
            given = shaped_abstractify(argument)
            if (given.shape, given.dtype) != (expected.shape, expected.dtype):
                raise TypeError(
                    "Argument types differ from the types for which this computation was compiled: "
                    f"argument {number} was compiled as {expected.str_short()} and is called with {given.str_short()}"
                )
        return self.unsafe_call(*arguments)

    def create_cpp_call(self, *_: Any) -> None:
        return None

    def shard_const_args(self, constants: Sequence[Any]) -> Sequence[Any]:
        return constants

    def as_text(self) -> str:
        return plan_text(self._plan)

    def input_shardings(self) -> Sequence[Any]:
        return self._in_shardings

    def output_shardings(self) -> Sequence[Any]:
        return self._out_shardings

    def cost_analysis(self) -> Any:
        raise NotImplementedError("a plan has no cost analysis: metalsafe.explain estimates its work")

    memory_analysis = input_layouts = output_layouts = cost_analysis

    def runtime_executable(self) -> None:
        return None


class PlanLowering:
    const_args = ()

    def __init__(self, plan: Step, signature: Signature, bound: Sequence[Any], mover: Mover) -> None:
        self._plan, self._signature, self._bound, self._mover = plan, signature, bound, mover
        self._executable: PlanExecutable | None = None
        avals, results = list(signature.arguments), signature.results
        self.compile_args = {  # JAX's Lowered reads these
            "global_in_avals": avals,
            "all_args_info": types.SimpleNamespace(in_avals=avals),
            "kept_var_idx": set(range(len(avals))),
            "global_out_avals": [result.aval for result in results],
            "out_shardings": [result.sharding or UNSPECIFIED for result in results],
            "out_layouts": [None] * len(results),
        }

    def compile(self, compiler_options: Any = None, **_: Any) -> PlanExecutable:
        if self._executable is None:
            if any(result.device is None for result in self._signature.results):
                raise RuntimeError("this program was lowered for an Apple GPU, and this machine has none")
            self._plan.compile()  # all of it, so that no error follows a side effect
            self._executable = PlanExecutable(self._plan, self._signature, self._bound, self._mover)
        return self._executable

    def as_text(self, dialect: str | None = None, **options: Any) -> str:
        return plan_text(self._plan, dialect, **options)

    def _only_lowering(self) -> Any:
        lowerings = list(self._plan.lowerings())
        if len(lowerings) != 1:
            raise NotImplementedError(f"metalsafe runs this as {len(lowerings)} programs, so it is no single module")
        return lowerings[0][1]

    def compiler_ir(self, dialect: str | None = None) -> Any:
        return self._only_lowering().compiler_ir(dialect)

    def stablehlo(self) -> Any:
        raise NotImplementedError("this program needs the host or the CPU beside the GPU, so it cannot be exported")

    def cost_analysis(self) -> Any:
        raise NotImplementedError("a plan has no cost analysis: metalsafe.explain estimates its work")


def plan_text(plan: Step, dialect: str | None = None, **options: Any) -> str:
    parts = [
        f"// metalsafe segment {number}, on the {device}\n{lowering.as_text(dialect, **options)}"
        for number, (device, lowering) in enumerate(plan.lowerings(), 1)
    ]
    return "\n".join(parts) or "// metalsafe runs this program on the host alone\n"


def stored_array(argument: Any) -> Any:
    """An argument as the array that holds it."""
    dtype = getattr(argument, "dtype", None)
    if dtype is not None and is_key(dtype):
        return key_data(argument)
    return np.zeros(argument.shape, bool) if dtype == jax.dtypes.float0 else argument


def _finisher(result: Result, mover: Mover) -> Any:
    """A function from a datum to the array that JAX expects."""
    aval = result.aval
    if aval.dtype == jax.dtypes.float0:
        return lambda _: np.zeros(aval.shape, aval.dtype)
    has_keys = is_key(aval.dtype)
    if not (has_keys or aval.weak_type or result.committed):
        return functools.partial(mover.hand_over, device=result.device)
    stored = array_type(*stored_type(aval)) if has_keys else aval

    def finish(datum: Datum) -> Any:
        array = relabel(mover.hand_over(datum, result.device), stored, result.sharding, result.committed)
        return wrap_keys(array, aval.dtype) if has_keys else array

    return finish


def _usable_donations(signature: Signature) -> list[int]:
    """As on the CPU, a donated argument is given up only if there is a result of its type to take its place."""
    places = collections.Counter((result.aval.shape, result.aval.dtype) for result in signature.results)
    usable = []
    for index, (aval, donated) in enumerate(zip(signature.arguments, signature.donated)):
        if donated and places[aval.shape, aval.dtype]:
            places[aval.shape, aval.dtype] -= 1
            usable.append(index)
    return usable
