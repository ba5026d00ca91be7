"""Tries a program that is in doubt, decides, and stores the verdict. It is imported only when there is one."""

from collections.abc import Callable
from typing import Any

from metalsafe.backend.lowering import GpuCode
from metalsafe.errors import warn
from metalsafe.guard import probation, probe, search, suspicions, verdicts
from metalsafe.guard.last_words import Ending
from metalsafe.guard.probe import Failure, Symptom, Unavailable
from metalsafe.guard.probe_child import is_refusal
from metalsafe.guard.suspicions import Suspicion
from metalsafe.guard.trials import Depth, Trial
from metalsafe.guard.verdicts import Verdict, everything, fingerprint
from metalsafe.ir.nodes import Op
from metalsafe.reasons import Reason, Why
from metalsafe.reports import probing
from metalsafe.system.store import Store

Avoid = dict[Op, Reason]  # the operations to move to the CPU
Fetch = Callable[[], list[Any]] | None  # gives the inputs as NumPy arrays; None while the program is being compiled
MOST_BYTES = 256 << 20  # of a program's arguments and results, for a run that is only a precaution


class Hearing:
    """Its reason is that the user asked for `probe`, or a suspicion, or else the probation after a crash."""

    def __init__(self, code: GpuCode, store: Store, suspicion: Suspicion | None) -> None:
        self._code, self._store, self._suspicion = code, store, suspicion
        self._is_asked_for = code.target.settings.guard == "probe"
        self._has_crashed = bool(suspicion and suspicion.ending is Ending.CRASH)
        self._depth = Depth.VALUES if self._is_asked_for else Depth.THOROUGH if suspicion else Depth.BRIEF
        self.is_over = False

    def hold(self, fetch: Fetch) -> Avoid:
        """It is held once before the compilation and, unless it is over by then, once before the first run."""
        with probing.timed(is_new_program=fetch is None):
            try:
                avoid = self._try(fetch)
            except Unavailable as error:
                self.is_over = True
                return self._without_trial(str(error))
        self.is_over |= bool(avoid)
        return avoid

    def _try(self, fetch: Fetch) -> Avoid:
        code, arguments = self._code, fetch and fetch()
        trial = Trial(code, self._depth)
        if (failure := trial.failure(arguments)) and (fault := search.narrow(code, arguments, self._depth, failure)):
            return self._convict(search.reasons(code, fault), fault.failure, fault.ops)
        if arguments is not None and self._depth is Depth.THOROUGH and trial.cut is not trial:
            trial = Trial(code, Depth.UNCUT)  # the fault may lie in a later trip, or in how a loop ends
            if failure := trial.failure(arguments):
                return self._convict(everything(code.block, _at_fault(code, failure)), failure, [])
        if trial.is_inconclusive and self._is_asked_for:
            raise Unavailable("the child failed to compile it even for the CPU")
        if trial.is_inconclusive and self._has_crashed:
            return self._uphold_crash()
        if arguments is not None or trial.is_inconclusive or not self._needs_run():
            self._close(Verdict(compared=self._is_asked_for, cleared=self._has_crashed))
        return {}

    def _needs_run(self) -> bool:
        if self._is_asked_for or self._suspicion:
            return self._is_asked_for or bool(self._suspicion and self._suspicion.activity == "run")
        return sum(value.nbytes for value in (*self._code.block.inputs, *self._code.block.outputs)) <= MOST_BYTES

    def _convict(self, avoid: Avoid, failure: Failure, culprits: list[Op]) -> Avoid:
        self._close(Verdict.against(avoid, self._code.block))
        if failure.symptom in (Symptom.CRASHED, Symptom.HUNG) and not self._is_asked_for:
            probation.renew(self._store, [op.name for op in culprits[-1:]])
        return avoid

    def _uphold_crash(self) -> Avoid:
        """A crash is evidence, which stands unless the program is seen to pass."""
        assert self._suspicion is not None
        self._close(verdict := Verdict(died=self._suspicion.activity))
        return verdict.avoid(self._code.block)

    def _without_trial(self, problem: str) -> Avoid:
        if self._has_crashed and not self._is_asked_for:
            return self._uphold_crash()
        if self._is_asked_for or (self._suspicion and self._suspicion.ending is not Ending.STOP):
            return everything(self._code.block, Reason.of(Why.CANNOT_PROBE, problem=problem))
        warn(f"cannot probe a program ({problem}). Nothing is known against it, so it runs on the GPU")
        self._close(Verdict())
        return {}

    def _close(self, verdict: Verdict) -> None:
        self.is_over = True
        verdicts.save(self._store, fingerprint(self._code), verdict)
        if self._suspicion:
            suspicions.drop(self._store, fingerprint(self._code))


def after_error(code: GpuCode, store: Store, error: Exception, fetch: Fetch) -> Avoid:
    """After the program has raised an error in this process. Empty if that is no refusal of it by the plugin."""
    if not is_refusal(error) or not code.block.ops:
        return {}
    failure = probe.refusal(error)
    try:
        arguments = fetch and fetch()
    except Exception:  # the error came with an argument, from an earlier program
        return {}
    if arguments is not None and Trial(code, Depth.HERE).failure(arguments) is None:
        return everything(code.block, _at_fault(code, failure))  # it may not happen again, so nothing is stored
    avoid = search.reasons(
        code, search.narrow(code, arguments, Depth.HERE, failure) or search.Fault(code.block.ops, failure)
    )
    verdicts.save(store, fingerprint(code), Verdict.against(avoid, code.block))
    return avoid


def _at_fault(code: GpuCode, failure: Failure) -> Reason:
    return code.target.profile.reason(Why.AT_FAULT, symptom=str(failure))
