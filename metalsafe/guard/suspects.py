"""Decides on a program that may crash or hang, or that the plugin has refused. It is loaded only when there is one."""

from collections.abc import Callable
from typing import Any

from metalsafe.backend.lowering import GpuCode
from metalsafe.guard import after_crash, bisection, child, history
from metalsafe.guard.child import Failure, Symptom, Unavailable
from metalsafe.guard.child_tasks import is_refusal
from metalsafe.guard.history import Avoid, Record, everything, fingerprint
from metalsafe.guard.trials import Depth, Trial
from metalsafe.ir.nodes import Op
from metalsafe.reasons import Reason, Why
from metalsafe.reports import probing
from metalsafe.system.store import Store

Fetch = Callable[[], list[Any]] | None  # gives the inputs as NumPy arrays; None while the program is being compiled
MOST_BYTES = 256 << 20  # of a program's arguments and results, for a run that is only a precaution


class ChildTrial:
    """Its reason is that the user asked for `probe`, or that a process ended in it, or else a crash in another."""

    def __init__(self, code: GpuCode, store: Store, record: Record) -> None:
        self._code, self._store, self._record = code, store, record
        self._is_asked_for, self._has_crashed = code.target.settings.guard == "probe", record.ending == "crash"
        self._depth = Depth.THOROUGH if self._is_asked_for or record.ending else Depth.BRIEF
        self.is_over = False

    def make(self, fetch: Fetch) -> Avoid:
        """It is made once before the compilation and, unless it is over by then, once before the first run."""
        with probing.timed(is_new_program=fetch is None):
            try:
                return self._try(fetch)
            except Unavailable as error:
                if self._has_crashed and not self._is_asked_for:
                    return self._uphold_crash()
                return everything(self._code.block, Reason.of(Why.CANNOT_PROBE, problem=str(error)))

    def _try(self, fetch: Fetch) -> Avoid:
        code, arguments = self._code, fetch and fetch()
        trial = Trial(code, self._depth)
        if failure := trial.failure(arguments):
            fault = bisection.narrow(code, arguments, failure, lambda part: Trial(part, self._depth).failure)
            return self._convict(bisection.reasons(code, fault), fault.failure, fault.ops)
        if arguments is not None and self._depth is Depth.THOROUGH and trial.cut is not trial:
            # The fault may lie in a later trip, or in how a loop ends.
            trial = Trial(code, Depth.TO_ITS_END if self._is_asked_for else Depth.UNCUT)
            if failure := trial.failure(arguments):
                return self._convict(everything(code.block, bisection.at_fault(code, failure)), failure, [])
        if trial.is_inconclusive and self._is_asked_for:
            raise Unavailable("the child failed to run it even on the CPU")
        if trial.is_inconclusive and self._has_crashed:
            return self._uphold_crash()
        if arguments is not None or trial.is_inconclusive or not self._needs_run():
            self._close(tried=True, cleared=self._has_crashed, died=None)
        return {}

    def _needs_run(self) -> bool:
        if self._depth is Depth.THOROUGH:
            return self._is_asked_for or self._record.activity == "run"
        return sum(value.nbytes for value in (*self._code.block.inputs, *self._code.block.outputs)) <= MOST_BYTES

    def _convict(self, avoid: Avoid, failure: Failure, culprits: list[Op]) -> Avoid:
        history.convict(self._code, self._store, avoid)
        if failure.symptom in (Symptom.CRASHED, Symptom.HUNG) and not self._is_asked_for:
            after_crash.renew(self._store, [op.name for op in culprits[-1:]])
        return avoid

    def _uphold_crash(self) -> Avoid:
        """A crash is evidence, which stands unless the program is seen to pass."""
        return self._close(died=self._record.activity).avoid(self._code.block)

    def _close(self, **outcome: Any) -> Record:
        self.is_over = True
        return history.update(self._store, fingerprint(self._code), activity=None, ending=None, **outcome)


def after_error(code: GpuCode, store: Store, error: Exception, fetch: Fetch) -> Avoid:
    """After the program has raised an error in this process. Empty if that is no refusal of it by the plugin."""
    if not is_refusal(error) or not code.block.ops:
        return {}
    failure, arguments = child.refusal(error), fetch and fetch()
    if Trial(code, Depth.HERE).failure(arguments) is None:
        # It may not happen again, so nothing is stored.
        return everything(code.block, bisection.at_fault(code, failure))
    fault = bisection.narrow(code, arguments, failure, lambda part: Trial(part, Depth.HERE).failure)
    history.convict(code, store, avoid := bisection.reasons(code, fault))
    return avoid
