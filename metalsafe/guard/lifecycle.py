"""The life of one GPU program. One paired call decides both whether it is right and whether it is faster.

| State   | What a call does                                     | It ends when                           |
| new     | A paired call                                        | The pair is judged                     |
| suspect | A trial in the child, and then as new                | The trial ends                         |
| trusted | It runs unwatched, and now and then as a paired call | Such a spot check differs              |
| moved   | The operations at fault run on the CPU               | Versions change, or `metalsafe forget` |
| slower  | All of it runs on the CPU                            | The same                               |
"""

import abc
import contextlib
import dataclasses
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.guard import history, residents, watch
from metalsafe.guard.history import Avoid, Record, fingerprint
from metalsafe.guard.paired_call import CpuSide, faster_side, timed
from metalsafe.guard.schedule import MOST_CREDIT, Schedule
from metalsafe.reports.choices import CPU, GPU, Side
from metalsafe.reports.steps import Stage
from metalsafe.system import clock
from metalsafe.system.store import Store


class Lifecycle(abc.ABC):
    """A subclass gives the program its form: a step of a plan, or an executable of JAX's."""

    extent = "whole"  # what a paired call covers

    def __init__(self, code: GpuCode, record: Record, stage: Stage, mover: Mover) -> None:
        self.code, self.record, self.stage, self.mover = code, record, stage, mover
        self.schedule = Schedule(record.spent, record.spent_at_check, record.check_seconds)
        self.settled: Any = None  # the program, once its calls need only be counted
        self.avoid: Avoid | None = None  # set once it must leave the GPU; empty if only for speed
        self.check_seconds = math.inf  # of the latest check in this process, beyond the compiling that it needs once
        self._lock = threading.RLock()
        self._program: Any = None  # None until it is compiled, and after it is released
        self._watch: watch.Watch | None = None
        self._cpu: CpuSide | None = None
        self._finalizer: Any = None
        self._watched_from = 0.0  # when this much time has been spent in it, a call is watched again
        self._checked_call, self._is_replaced = 0, False

    @abc.abstractmethod
    def compile_for_gpu(self) -> Any: ...

    @abc.abstractmethod
    def replacement(self, avoid: Avoid, cpu: CpuSide | None) -> Any:
        """The compiled program that keeps these operations off the GPU. With none, it is all on the CPU."""

    @abc.abstractmethod
    def invoke(self, program: Any, arguments: Sequence[Any], *, donates: bool = True) -> Any: ...

    def as_data(self, arrays: Sequence[Any], values: Sequence[Any]) -> Sequence[Datum]:
        return arrays

    def share_of_trips(self, inputs: Sequence[Datum]) -> float:
        return 1.0

    def is_too_long(self, seconds: float) -> bool:
        """Whether the caller will discard a call that took this long, which is then not held against the program."""
        return False

    def unseen_seconds(self, inputs: Sequence[Datum], outputs: Sequence[Datum]) -> dict[Side, float]:
        """What each side's later calls will take beyond the time of its paired call."""
        machine, kinds = self.code.target.machine, {value.type for value in self.code.block.outputs}
        # An argument that is like a result probably comes from the call before, and so follows the program.
        only_on_gpu = [x for x, datum in zip(self.code.block.inputs, inputs) if datum.host is datum.cpu is None]
        fetched = sum(value.nbytes for value in only_on_gpu if value.type not in kinds)
        return {GPU: -machine.crossing, CPU: fetched / machine.transfer_bandwidth}

    @property
    def is_quiet(self) -> bool:
        """Whether the next call need only be counted."""
        return self.settled is not None and self.schedule.spent < self._watched_from

    def guarded_call(self, arguments: Sequence[Any]) -> Any:
        if (program := self.settled) is not None and self.schedule.spent < self._watched_from:
            self.schedule.count()
            return self.invoke(program, arguments)
        jax.block_until_ready(arguments)  # their errors are not this program's, and their callbacks may call it
        with self._lock:
            program = self.program()
            if self.avoid is None and self._watched_from < math.inf:
                try:
                    with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
                        return self._watched_call(program, arguments)
                except watch.Rerouted as rerouted:
                    self.avoid = rerouted.avoid
                program = self.program()
        return self.invoke(program, arguments)

    def program(self) -> Any:
        """The compiled program that calls go to now."""
        with self._lock:
            if self._program is None and self.avoid is None:
                try:
                    self._compile()
                except watch.Rerouted as rerouted:
                    self.avoid = rerouted.avoid
            if self.avoid is not None and not self._is_replaced:
                self._move(self.avoid)
            return self._program

    @property
    def needs_pair(self) -> bool:
        is_due = self.record.checked is None or self.schedule.spent >= self.schedule.due
        return self.avoid is None and (self._needs_timing or (is_due and self.code.target.store is not None))

    @property
    def _needs_timing(self) -> bool:
        return self.code.target.times_both and self.record.device is None

    def marked(self) -> contextlib.AbstractContextManager[None]:
        """A crash in here counts against this program."""
        self.program()
        return self._watch.marked("run") if self._watch and self.avoid is None else contextlib.nullcontext()

    def demand_check(self) -> None:
        self.schedule.due = self._watched_from = 0.0
        self.schedule.recall()

    def leave_gpu(self, avoid: Avoid) -> None:
        """For this process only."""
        with self._lock:
            self.avoid = avoid if self.avoid is None else self.avoid
            self.program()

    def release(self) -> bool:
        """Frees the compiled programs, unless a call is being watched. The next call compiles them again."""
        if is_free := self._lock.acquire(blocking=False):
            self.settled = self._program = self._cpu = None
            self.schedule.recall()
            self._lock.release()
        return is_free

    def _compile(self) -> None:
        was_released = self._watch is not None
        self._watch = self._watch or watch.Watch(self.code, self.record)
        self._program = self._watch.compile(self.compile_for_gpu)
        residents.add(self, was_released=was_released)
        if was_released:
            self._check_if_outdated()
        if not (self.code.target.store or self._needs_timing):
            self.settled, self._watched_from, self.schedule.due = self._program, math.inf, math.inf

    def _move(self, avoid: Avoid) -> None:
        """If the user's settings turn its warning into an error, the next call comes here again."""
        self.settled = self._program = None
        self.schedule.recall()
        residents.remove(self)
        for other in residents.all_programs() if avoid else ():
            other._check_if_outdated()
        show(self.stage, self.code, self.record, "moved" if avoid else "slower")
        self.settled = self._program = self.replacement(avoid, self._cpu)
        self.schedule.due = self._watched_from = math.inf
        self._cpu, self._is_replaced = None, True

    def _check_if_outdated(self) -> None:
        store, checked = self.code.target.store, self.record.checked
        if store and checked and history.is_outdated(self.code, store, checked):
            self.demand_check()

    def _watched_call(self, program: Any, arguments: Sequence[Any]) -> Any:
        """A first call, a spot check, or one that is only timed."""
        assert self._watch is not None
        schedule, inputs, start = self.schedule, self.as_data(arguments, self.code.block.inputs), clock.now()
        on_gpu = functools.partial(timed, lambda: self.invoke(program, arguments, donates=False))
        runs = [self._watch.run(on_gpu, lambda: list(map(self.mover.peek, inputs)))]
        if self.needs_pair:
            self.settled = None
            if self.is_too_long(runs[0][1]):
                results, schedule.call_seconds = runs.pop()
                return results
            with self.marked():
                self._watch.failing_safe(lambda: self._pair(inputs, runs, on_gpu, start))
            if self.avoid is not None:
                raise watch.Rerouted(self.avoid)
        results, seconds = runs.pop()
        # The first time includes warming up, so the next call in Python is timed too.
        is_first, schedule.call_seconds = not schedule.calls, min(schedule.call_seconds or seconds, seconds)
        schedule.count()
        if (store := self.code.target.store) is None:
            schedule.due = math.inf
        elif not self._finalizer:
            self._finalizer = weakref.finalize(self, _save_time_spent, store, fingerprint(self.code), schedule)
        self._watched_from = 0 if is_first and store else schedule.due
        self.settled = program
        return results

    def _pair(self, inputs: Sequence[Datum], runs: list[Any], on_gpu: Callable[[], Any], start: float) -> Avoid:
        """`runs` holds the GPU's latest results and their time, and nothing else does, so a rerun can free them."""
        code, agreement = self.code, None
        cpu = self._cpu = self._cpu or CpuSide(code)
        compiling = cpu.compile_seconds

        def outputs() -> Sequence[Datum]:
            return self.as_data(runs[0][0], code.block.outputs)

        def gpu_again() -> float:
            runs.clear()
            runs.append(on_gpu())
            return runs[0][1]

        if cpu.is_affordable(self.share_of_trips(inputs)):
            arguments = cpu.arguments(inputs)
            expected, seconds = cpu.run(arguments)
            if self._needs_timing:
                times, again = {GPU: runs[0][1], CPU: seconds}, {GPU: gpu_again, CPU: lambda: cpu.run(arguments)[1]}
                self._place(faster_side(times, again, self.unseen_seconds(inputs, outputs())), times)
            if self.avoid is None and code.target.store:
                agreement = cpu.compare(arguments, outputs(), expected)
            arguments.clear()
        elif self._needs_timing:
            self._place(GPU, {GPU: runs[0][1]})
        if self.avoid is not None or not code.target.store:
            return {}
        extent, difference = self.extent, agreement.difference if agreement else 0.0
        if not (agreement and agreement.is_close):
            with cpu.compiling():
                from metalsafe.guard import diagnosis

            avoid, by_operation = diagnosis.faults_in(code, cpu, inputs, outputs(), samples=not agreement)
            if avoid:
                return self._with_doubt(avoid)
            extent, difference = (f"{extent}, and by operation", difference) if agreement else ("sample", by_operation)
        self.check_seconds = max(clock.now() - start - runs[0][1] - (cpu.compile_seconds - compiling), 0)
        self._trust(extent, difference, self.check_seconds + cpu.compile_seconds)
        return {}

    def _place(self, side: Side, seconds: dict[Side, float]) -> None:
        self._save(device=watch.record_of(self.code).device or side, seconds=seconds)  # the first choice stands
        self.avoid = {} if self.record.device == CPU else None
        if self.stage.choice:
            self.stage.choice.calls += 1

    def _trust(self, extent: str, difference: float, cost: float) -> None:
        spent, self._checked_call = self.schedule.spent, round(self.schedule.calls) + 1
        if self.record.checked is None:
            self.schedule.credit = min(cost, MOST_CREDIT)
        self.schedule.plan(spent, self.check_seconds)
        outcome = {"extent": extent, "difference": difference, "checks": self.record.checks + 1}
        self._save(checked=time.time(), check_seconds=cost, spent=spent, spent_at_check=spent, **outcome)

    def _with_doubt(self, avoid: Avoid) -> Avoid:
        """Adds since when the results that the user has had are in doubt, if there are any."""
        sure_calls = self._checked_call - (self.extent != "whole")
        has_others = self.schedule.has_uncounted_calls or self.schedule.calls > sure_calls or not self._checked_call
        if self.record.checked is None or not has_others:
            return avoid
        since = {"since_call": self._checked_call, "since_time": self.record.checked}
        return {op: reason.with_details(**since) for op, reason in avoid.items()}

    def _save(self, **changes: Any) -> None:
        assert self.code.target.memory is not None
        history.update(self.code.target.memory, fingerprint(self.code), **changes)
        self.record = dataclasses.replace(self.record, **changes)
        show(self.stage, self.code, self.record)


def _save_time_spent(store: Store, program: str, schedule: Schedule) -> None:
    """As a program is dropped or the process ends, so that many short runs add up to a spot check."""
    if (record := history.read(store, program)) and schedule.spent > record.spent + record.check_seconds / 20:
        history.update(store, program, spent=schedule.spent)


def show(stage: Stage, code: GpuCode, record: Record, state: str | None = None) -> None:
    """Brings what reports say of a segment up to date."""
    if check := stage.check:
        check.state = state or ("off" if code.target.settings.guard == "off" else record.state)
        check.time, check.extent, check.count = record.checked, record.extent, record.checks
        check.difference = record.difference if record.checked else None
    if (choice := stage.choice) and record.seconds:
        choice.seconds, choice.measured = choice.seconds | record.seconds, frozenset(record.seconds)
