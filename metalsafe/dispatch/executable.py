"""Objects in the shape of JAX's own lowering and executable, so that jit, pmap and AOT calls can run a plan."""

import collections
import dataclasses
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend import copies
from metalsafe.backend.memory import peak_bytes
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.compat.analysis import as_compiled, cost_of
from metalsafe.compat.arrays import SMALL_BYTES, in_rows, put, relabel, unnamed_sharding
from metalsafe.compat.jaxprs import array_type
from metalsafe.compat.keys import is_key, key_data, wrap_keys
from metalsafe.compat.meshes import mesh_in
from metalsafe.compat.names import UNSPECIFIED, ArrayImpl, check_special, enable_x64, shaped_abstractify
from metalsafe.fallbacks.running.steps import Step
from metalsafe.ir.expansions import stored_type
from metalsafe.ir.nodes import Block
from metalsafe.reports.counters import COUNTERS

Options = tuple[tuple[str, Any], ...]  # the user's `compiler_options`
_MANY_ARGUMENTS = 8


@dataclasses.dataclass(frozen=True)
class Result:
    aval: Any
    device: Any
    sharding: Any
    committed: bool
    anywhere: bool = False  # it stays on the CPU if it was computed there


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    arguments: Sequence[Any]  # JAX's types
    argument_shardings: Sequence[Any]
    results: Sequence[Result]
    donated: Sequence[bool]
    x64: bool


class Executable:
    """What JAX asks of every executable, beside `unsafe_call`."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self.donated = signature, _usable_donations(signature)

    @property
    def may_stay_in_python(self) -> bool:
        """Whether it pays to remember the way here: one check of each argument in Python is slow for many."""
        return len(self._signature.arguments) > _MANY_ARGUMENTS or bool(self.donated)

    def unsafe_call(self, *arguments: Any) -> Any:
        raise NotImplementedError

    def call(self, *arguments: Any) -> Any:
        """Ahead of time. Where an argument lives is no part of its type, as on a machine with one device."""
        for number, (argument, expected) in enumerate(zip(arguments, self._signature.arguments)):
            if isinstance(argument, jax.core.Tracer):
                raise TypeError("a compiled function cannot be traced")
            given = shaped_abstractify(argument)
            if (given.shape, given.dtype) != (expected.shape, expected.dtype):
                raise TypeError(
                    "Argument types differ from the types for which this computation was compiled: "
                    f"argument {number} was compiled as {expected.str_short()} and is called with {given.str_short()}"
                )
        with enable_x64(self._signature.x64 or jax.config.jax_enable_x64):
            return self.unsafe_call(*arguments)

    def shard_const_args(self, constants: Sequence[Any]) -> Sequence[Any]:
        return constants

    def meet_transfer_guard(self, arguments: Sequence[Any], cpu: Any) -> None:
        """Our own crossings pass the user's transfer guard, but an argument from the host must meet it."""
        for argument in arguments if jax.config.jax_transfer_guard_host_to_device else ():
            if not isinstance(argument, jax.Array):
                put(np.asarray(stored_array(argument)), cpu)

    def delete_donated(self, arguments: Sequence[Any]) -> None:
        for index in self.donated:
            if isinstance(arguments[index], jax.Array) and not arguments[index].is_deleted():
                arguments[index].delete()

    def finish(self, arguments: Sequence[Any], results: Any) -> Any:
        self.delete_donated(arguments)
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
            check_special(self._signature.name, [x for x in results if type(x) is ArrayImpl])
        return results


class Lowering:
    const_args = ()

    def __init__(self, compile_once: Callable[[], Any]) -> None:
        self._compile, self._executable, self._lock = compile_once, None, threading.RLock()
        self.with_options: Callable[[Options], Lowering] | None = None

    def compile(self, compiler_options: Any = None, **_: Any) -> Any:
        if compiler_options:
            assert self.with_options is not None
            return self.with_options(tuple(dict(compiler_options).items())).compile()
        if self._executable is None:
            with self._lock:
                self._executable = self._executable or self._compile()
        return self._executable


def with_options(lower: Callable[[Options], Lowering], options: Options) -> Lowering:
    lowering = lower(options)
    lowering.with_options = lambda more: lower((*options, *more))
    return lowering


class PlanExecutable(Executable):
    _auto_spmd_lowering = False
    fingerprint = None
    may_stay_in_python = True

    def __init__(self, plan: Step, block: Block, signature: Signature, bound: Sequence[Any], mover: Mover) -> None:
        super().__init__(signature)
        self._plan, self._block, self._mover = plan, block, mover
        # A JAX array's copy is shared with other programs. NumPy's may have changed before the next one is traced.
        self._bound = [x if isinstance(x, jax.Array) else mover.borrow(x, x.dtype) for x in bound]
        self._copies: list[copies.Copy] = []  # of the latest call
        self._dtypes = [stored_type(aval)[1] for aval in signature.arguments]
        self._has_odd_arguments = any(aval.dtype != dtype for aval, dtype in zip(signature.arguments, self._dtypes))
        self._finishers = [_finisher(result, mover) for result in signature.results]
        # JAX's Compiled reads these.
        self.in_avals, self.out_avals = list(signature.arguments), [result.aval for result in signature.results]
        self._kept_var_idx = set(range(len(self.in_avals)))
        self._all_args_info = types.SimpleNamespace(in_avals=self.in_avals)
        self._in_shardings = list(signature.argument_shardings)
        self._out_shardings = [result.sharding for result in signature.results]

    @property
    def _xla_in_layouts(self) -> list[Any]:
        return in_rows(self.in_avals)

    @property
    def _xla_out_layouts(self) -> list[Any]:
        return in_rows(self.out_avals)

    def unsafe_call(self, *arguments: Any) -> list[Any]:
        COUNTERS.add("plan_calls")
        self.meet_transfer_guard(arguments, self._mover.cpu)
        stored = map(stored_array, arguments) if self._has_odd_arguments else arguments
        borrow = self._mover.borrow
        inputs = list(map(borrow, stored, self._dtypes))
        inputs += [x if type(x) is Datum else borrow(x, x.dtype) for x in self._bound]
        try:
            results = [finish(datum) for finish, datum in zip(self._finishers, self._plan.run(inputs))]
        finally:
            self._copies = copies.settled([datum.copy for datum in inputs if datum.copy])
        return self.finish(arguments, results)

    def create_cpp_call(self, *_: Any) -> None:
        return None

    def as_text(self) -> str:
        return plan_text(self._plan)

    def input_shardings(self) -> Sequence[Any]:
        return self._in_shardings

    def output_shardings(self) -> Sequence[Any]:
        return self._out_shardings

    def cost_analysis(self) -> Any:
        return as_compiled(plan_cost(self._plan))

    def memory_analysis(self) -> Any:
        return memory_of(self._block)

    def input_layouts(self) -> Sequence[Any]:
        return self._xla_in_layouts

    def output_layouts(self) -> Sequence[Any]:
        return self._xla_out_layouts

    def runtime_executable(self) -> None:
        return None


class PlanLowering(Lowering):
    def __init__(self, plan: Step, block: Block, signature: Signature, bound: Sequence[Any], mover: Mover) -> None:
        def compile_all() -> PlanExecutable:
            if any(result.device is None for result in signature.results):
                raise RuntimeError("this program was lowered for an Apple GPU, and this machine has none")
            plan.compile()  # all of it, so that no error follows a side effect
            return PlanExecutable(plan, block, signature, bound, mover)

        super().__init__(compile_all)
        list(plan.lowerings())  # now, while a failure can still send the whole call to the CPU
        self._plan = plan
        avals, results = list(signature.arguments), signature.results
        self.compile_args = {  # JAX's Lowered reads these
            "global_in_avals": avals,
            "all_args_info": types.SimpleNamespace(in_avals=avals),
            "kept_var_idx": set(range(len(avals))),
            "global_out_avals": [result.aval for result in results],
            "out_shardings": [result.sharding or UNSPECIFIED for result in results],
            "out_layouts": [None] * len(results),
        }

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
        return self._only_lowering().stablehlo()

    def cost_analysis(self) -> Any:
        return plan_cost(self._plan)


def memory_of(block: Block) -> Any:
    """In the form of `Compiled.memory_analysis`, which would crash jax-metal. It is an estimate from the shapes."""
    arguments, results = (sum(value.nbytes for value in side) for side in (block.inputs, block.outputs))
    temporary = max(peak_bytes(block) - results, 0)
    sizes = {"argument": arguments, "output": results, "temp": temporary, "alias": 0, "generated_code": 0}
    return types.SimpleNamespace(
        **{f"{name}_size_in_bytes": size for name, size in sizes.items()},
        **{f"host_{name}_size_in_bytes": 0 for name in sizes},
        peak_memory_in_bytes=arguments + results + temporary,
    )


def plan_cost(plan: Step) -> dict[str, float]:
    return cost_of(lowering for _, lowering in plan.lowerings())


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
    stored = array_type(*stored_type(aval)) if has_keys else aval
    is_plain = not (has_keys or aval.weak_type or result.committed or mesh_in(aval))

    is_small = stored.size * stored.dtype.itemsize <= SMALL_BYTES

    def finish(datum: Datum) -> Any:
        # A large NumPy argument that is only copied, as by `jnp.array`, starts on the GPU.
        is_on_cpu = datum.gpu is None and (is_small or datum.cpu is not None or not datum.borrowed)
        stays = result.anywhere and (is_on_cpu or not mover.is_plain(datum.dtype))
        array = mover.hand_over(datum, mover.cpu if stays else result.device)
        if is_plain and not stays and result.device is mover.gpu:
            return array
        array = relabel(array, stored, unnamed_sharding(mover.cpu) if stays else result.sharding, result.committed)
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
