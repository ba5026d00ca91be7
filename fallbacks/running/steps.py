"""The steps of a plan. Each takes and gives `Datum`s, and keeps nothing from a call, so threads can share it."""

import abc
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend.lowering import GpuCode, lower_for_cpu
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.compat.lowering import runner
from metalsafe.fallbacks.running import callbacks
from metalsafe.guard.history import Avoid, Record
from metalsafe.guard.lifecycle import Lifecycle
from metalsafe.guard.paired_call import CpuSide
from metalsafe.ir.effects import calls, has_effects
from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.reports.counters import COUNTERS
from metalsafe.reports.steps import Stage

LARGE_BYTES = 32 << 20  # to free this much sooner is worth a call and a wait
Data = Sequence[Datum]
Replace = Callable[[GpuCode, Stage, Avoid], "Step"]


class Step(abc.ABC):
    stage: Stage | None = None  # how `explain` shows it

    @abc.abstractmethod
    def run(self, inputs: Data) -> Data: ...

    def take(self, datum: Datum) -> None:  # noqa: B027
        """Gets an input that no later step needs, and may free its copy on the other device."""

    def parts(self) -> Sequence["Step"]:
        return ()

    def compile(self) -> None:
        for part in self.parts():
            part.compile()

    def lowerings(self) -> Iterator[tuple[str, Any]]:
        """The device and JAX's lowering of each compiled program."""
        for part in self.parts():
            yield from part.lowerings()

    def stages(self) -> list[Stage]:
        inner = [stage for part in self.parts() for stage in part.stages()]
        return [self.stage.holding(inner)] if self.stage else inner


class Plan(Step):
    """Runs steps in order, and drops each value after its last use."""

    def __init__(
        self,
        inputs: Sequence[Value],
        steps: Sequence[tuple[Step, Sequence[Value], Sequence[Value]]],
        outputs: Sequence[Value],
        mover: Mover,
    ) -> None:
        slots = {value: index for index, value in enumerate(inputs)}
        self._rest: list[Datum | None] = []  # the slots after the inputs, with the constants in theirs

        def slot(value: Value) -> int:
            if value not in slots:
                slots[value] = len(inputs) + len(self._rest)
                self._rest.append(None if value.constant is None else mover.borrow(value.constant, value.dtype))
            return slots[value]

        wired = [(step, list(map(slot, reads)), list(map(slot, writes))) for step, reads, writes in steps]
        self._outputs = list(map(slot, outputs))
        last = {index: number for number, (_, reads, writes) in enumerate(wired) for index in (*reads, *writes)}
        freed: list[list[int]] = [[] for _ in wired]
        for index in last.keys() - set(self._outputs):
            freed[last[index]].append(index)
        sizes = {slots[value]: value.nbytes for _, _, writes in steps for value in writes}
        following = [*(step for step, _, _ in wired[1:]), None]
        self._steps = []
        for (step, reads, writes), done, after in zip(wired, freed, following):
            own = [index for index in set(done).intersection(reads) if index in sizes]
            taken = own if sum(sizes[index] for index in own) >= LARGE_BYTES else []
            # A queued GPU call has its results' memory before the one ahead of it has let go of its operands.
            waits = bool(taken) and isinstance(step, GpuSegment) and isinstance(after, GpuSegment)
            self._steps.append((step, reads, writes, done, taken, waits))

    def parts(self) -> Sequence[Step]:
        return [step for step, *_ in self._steps]

    def run(self, inputs: Data) -> Data:
        slots: list[Any] = [*inputs, *self._rest]
        for step, reads, writes, freed, taken, waits in self._steps:
            if taken:
                for index in taken:
                    step.take(slots[index])
                gc.collect(0)  # jaxlib lets go of the NumPy arrays behind its buffers when Python collects
            for index, result in zip(writes, step.run([slots[index] for index in reads])):
                slots[index] = result
            result = None  # type: ignore[assignment]
            if waits:
                jax.block_until_ready([slots[index] for index in writes])
            for index in freed:
                slots[index] = None
        return [slots[index] for index in self._outputs]


class GpuSegment(Lifecycle, Step):
    """One guarded GPU program. If it must leave the GPU, `replace` gives the step in its place."""

    stage: Stage

    def __init__(self, code: GpuCode, record: Record, stage: Stage, mover: Mover, replace: Replace) -> None:
        super().__init__(code, record, stage, mover)
        self._replace, self._lowering = replace, list[Any]()  # the lowering, until it is compiled

    def lowerings(self) -> Iterator[tuple[str, Any]]:
        if self.avoid is not None:
            yield from self.program().__self__.lowerings()
        else:
            self._lowering[:] = self._lowering or [self.code.lower()]
            yield "GPU", self._lowering[0]

    def compile(self) -> None:
        self.program()

    def take(self, datum: Datum) -> None:
        if self.avoid is None and not self.needs_pair:  # a paired call needs both copies
            self.mover.keep_only_on_gpu(datum)

    def run(self, inputs: Data) -> Data:
        return self.guarded_call(inputs)

    def compile_for_gpu(self) -> Callable[[Data], Data]:
        return self.code.compile(self._lowering.pop() if self._lowering else self.code.lower(), self.mover)

    def replacement(self, avoid: Avoid, cpu: CpuSide | None) -> Callable[[Data], Data]:
        step = self._replace(self.code, self.stage, avoid)
        if cpu and isinstance(step, CpuSegment):
            step.adopt(cpu.program)
        step.compile()
        return step.run

    def invoke(self, program: Any, arguments: Data, *, donates: bool = True) -> Data:
        if self.avoid is None:
            COUNTERS.add("gpu_runs")
        return program(arguments)


class CpuSegment(Step):
    def __init__(self, block: Block, mover: Mover, name: str, options: Sequence[tuple[str, Any]] = ()) -> None:
        self._block, self._mover, self._name, self._options = block, mover, name, options
        self._dtypes = [value.dtype for value in block.outputs]
        self._waits = any(calls(op) or has_effects(op) for op in block.ops)
        self._lowering: Any = None
        self._call: Any = None

    def lowerings(self) -> Iterator[tuple[str, Any]]:
        self._lowering = self._lowering or lower_for_cpu(self._block, self._mover.cpu, self._name)
        yield "CPU", self._lowering

    def compile(self) -> None:
        if self._call is None:
            ((_, lowering),) = self.lowerings()
            self._call = runner(lowering, lowering.compile(dict(self._options) or None))

    def adopt(self, program: Callable[..., Sequence[Any]]) -> None:
        """Takes its block as a paired call has compiled it."""
        self._call = program

    def take(self, datum: Datum) -> None:
        self._mover.keep_only_on_cpu(datum)

    def run(self, inputs: Data) -> Data:
        COUNTERS.add("cpu_runs")
        results = self._call(*map(self._mover.to_cpu, inputs))
        if self._waits:  # so that its callbacks, and their errors, come before the next step's
            jax.block_until_ready(results)
        return [Datum(dtype, cpu=result) for dtype, result in zip(self._dtypes, results)]


class Callback(Step):
    def __init__(self, op: Op, mover: Mover) -> None:
        self._op, self._mover = op, mover

    def run(self, inputs: Data) -> Data:
        COUNTERS.add("callbacks")
        for datum in inputs:
            datum.borrowed = True  # the callback may keep its arguments
        results = callbacks.call(self._op, [self._mover.to_cpu(datum) for datum in inputs], self._mover.cpu)
        return [Datum(result.dtype, result) for result in results]


class Conversion(Step):
    def __init__(self, dtype: Any, mover: Mover) -> None:
        self._dtype, self._mover = dtype, mover

    def run(self, inputs: Data) -> Data:
        with np.errstate(over="ignore"):
            return [Datum(self._dtype, self._mover.to_host(inputs[0]).astype(self._dtype))]


class Speculation(Step):
    """Runs a segment as if no callback fired. If one would have, it runs a careful plan from the same inputs."""

    def __init__(self, quiet: Step, make_careful: Callable[[], Step], mover: Mover, *, eager: bool) -> None:
        self._quiet, self._make_careful, self._mover, self._eager = quiet, make_careful, mover, eager
        self._careful: Step | None = None
        self._lock = threading.Lock()

    def parts(self) -> Sequence[Step]:
        return [self._quiet]

    def compile(self) -> None:
        super().compile()
        if self._eager:  # where there are side effects, no compile error may come after one
            self._careful_plan()

    def _careful_plan(self) -> Step:
        with self._lock:
            if self._careful is None:
                self._careful = self._make_careful()
            return self._careful

    def run(self, inputs: Data) -> Data:
        *results, fired = self._quiet.run(inputs)
        if not self._mover.to_host(fired):
            return results
        del results
        return self._careful_plan().run(inputs)
