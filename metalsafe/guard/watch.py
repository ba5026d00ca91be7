"""Meets crashes, hangs and refusals: it marks a program's compilation and first run, and acts on what marks tell."""

import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.target import Target
from metalsafe.errors import FallbackError, RuleError, first_line
from metalsafe.guard import after_crash, crash_marks, history, waiting
from metalsafe.guard.history import Avoid, Record, fingerprint
from metalsafe.guard.signals import Ending
from metalsafe.reasons import Reason, Why
from metalsafe.system.store import Store

if TYPE_CHECKING:
    from metalsafe.guard.suspects import Fetch

T = TypeVar("T")
_OLDER_NAME_LENGTH = 32


class Rerouted(Exception):
    """The program must be planned again, with these operations on the CPU."""

    def __init__(self, avoid: Avoid) -> None:
        super().__init__()
        self.avoid = avoid


def record_of(code: GpuCode) -> Record:
    """What is known of a program, as far as it counts under these settings."""
    target = code.target
    if (store := target.store or (target.memory if target.times_both else None)) is None:
        return Record()
    if target.store:
        _read_marks(store, target.settings.probe_timeout)
    record = history.read(store, fingerprint(code))
    if record is None and (store.holds("programs") or store.holds("suspects")):
        from metalsafe.guard import migration

        record = history.update(store, fingerprint(code), **migration.fields_for(code, store))
    record = record or Record()
    if not target.store:
        return Record(record.device, record.seconds)
    if record.died and target.settings.guard == "probe":  # the child can look for the operation at fault
        return dataclasses.replace(record, died=None, tried=False, checked=None)
    if record.checked and history.is_outdated(code, store, record.checked):
        return dataclasses.replace(record, spent_at_check=0.0, check_seconds=0.0)  # so a check is due
    return record


def _read_marks(store: Store, hang_seconds: float) -> None:
    """A program in which a process ended is only suspected. Its next run tries it in the child, which decides."""
    for death in crash_marks.deaths(store):
        program, activity = death.program, "compile" if death.activity == "compile" else "run"
        ending = Ending.UNKNOWN if death.ending is Ending.CRASH and not death.is_alone else death.ending
        if death.ending is Ending.CRASH:
            after_crash.begin(store)
        if ending is Ending.STOP and death.seconds < hang_seconds:
            is_saved = True
        elif len(program) == _OLDER_NAME_LENGTH:  # migration.py finds it there
            is_saved = store.write("suspects", program, {"activity": activity, "ending": ending.value})
        else:
            _suspect(store, program, activity, ending)
            is_saved = history.is_saved(store, program)
        if is_saved:
            crash_marks.bury(death)


def _suspect(store: Store, program: str, activity: str, ending: Ending) -> None:
    """A stop is no crash. But it is how people end a hang, so one that came late earns a program its one trial."""
    record = history.read(store, program) or Record()
    if ending is Ending.CRASH and record.cleared:
        history.update(store, program, died=activity)  # it crashes, but not in the child
    elif ending is not Ending.STOP or not record.tried:
        history.update(store, program, activity=activity, ending=ending.value)


def engine_failure(error: Exception, target: Target) -> Reason | None:
    """The reason to use the CPU after this error, or None if the user must see the error itself."""
    if isinstance(error, FallbackError | RuleError | Warning) or target.settings.fallback == "error":
        return None
    reason = Reason.of(Why.ENGINE_FAILED, error=f"{type(error).__name__}: {first_line(error)}")
    return reason.with_details(traceback="".join(traceback.format_exception(error)))


class Watch:
    """Of one program. Its methods raise `Rerouted` in place of a fault of the plugin's. Callers take turns."""

    def __init__(self, code: GpuCode, record: Record, *, may_probe: bool = True) -> None:
        self._code, self._store = code, code.target.store
        self._trial: Any = None
        if self._store and code.block.ops and self._needs_trial(self._store, record, may_probe):
            from metalsafe.guard import suspects

            self._trial = suspects.ChildTrial(code, self._store, record)

    def _needs_trial(self, store: Store, record: Record, may_probe: bool) -> bool:
        if record.ending or self._code.target.settings.guard == "probe":
            return bool(record.ending) or not record.tried
        is_new = may_probe and not (record.tried or record.checked)
        return is_new and after_crash.takes(store, (op.name for op in self._code.block.walk()))

    def compile(self, compile_here: Callable[[], T]) -> T:
        return self._watched("compile", compile_here, None)

    def run(self, call: Callable[[], T], arguments: Callable[[], list[Any]]) -> T:
        """`call` must wait for its results. `arguments` gives the inputs of the code's block as NumPy arrays."""
        return self._watched("run", call, arguments)

    @contextlib.contextmanager
    def marked(self, activity: str) -> Iterator[None]:
        if (store := self._store) is None:
            yield
            return
        waiting.prepare()
        with crash_marks.marked(store, fingerprint(self._code), activity):
            start = time.monotonic()
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                if time.monotonic() - start >= self._code.target.settings.probe_timeout:
                    _suspect(store, fingerprint(self._code), activity, Ending.STOP)
                raise

    def _watched(self, activity: str, action: Callable[[], T], fetch: "Fetch") -> T:
        if (store := self._store) is None:
            return action()
        if (trial := self._trial) and not trial.is_over:
            self.failing_safe(lambda: trial.make(fetch))
        with self.marked(activity):
            try:
                return waiting.interruptibly(action)
            except Exception as error:
                from metalsafe.guard.suspects import after_error

                self.failing_safe(functools.partial(after_error, self._code, store, error, fetch))
                raise

    def failing_safe(self, find_faults: Callable[[], Avoid]) -> None:
        """If the guard itself fails, the program is in doubt and stays so, and the CPU takes it."""
        try:
            with jax.transfer_guard("allow"):  # these transfers are not the user's
                avoid = find_faults()
        except Exception as error:
            reason = engine_failure(error, self._code.target)
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                reason = Reason.of(Why.CANNOT_CHECK, problem="there is too little memory")
            if reason is None:
                raise
            avoid = history.everything(self._code.block, reason)
        if avoid:
            raise Rerouted(avoid)
