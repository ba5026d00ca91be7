"""A plan in the shape of JAX's lowering and executable."""

import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend import copies
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.compat.analysis import as_compiled, cost_of
from metalsafe.compat.arrays import SMALL_BYTES, in_rows, relabel, unnamed_sharding
from metalsafe.compat.jaxprs import array_type
from metalsafe.compat.keys import is_key, wrap_keys
from metalsafe.compat.meshes import mesh_in
from metalsafe.compat.names import UNSPECIFIED
from metalsafe.dispatch.executable import Executable, Lowering, Result, Signature, memory_of, stored_array
from metalsafe.fallbacks.running.steps import Step
from metalsafe.ir.expansions import stored_type
from metalsafe.ir.nodes import Block
from metalsafe.reports.counters import COUNTERS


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


def plan_cost(plan: Step) -> dict[str, float]:
    return cost_of(lowering for _, lowering in plan.lowerings())


def plan_text(plan: Step, dialect: str | None = None, **options: Any) -> str:
    parts = [
        f"// metalsafe segment {number}, on the {device}\n{lowering.as_text(dialect, **options)}"
        for number, (device, lowering) in enumerate(plan.lowerings(), 1)
    ]
    return "\n".join(parts) or "// metalsafe runs this program on the host alone\n"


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
