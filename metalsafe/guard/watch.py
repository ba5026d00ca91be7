"""The seam around each GPU program's compilation and first run."""

import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from metalsafe.backend.lowering import GpuCode
from metalsafe.errors import FallbackError, RuleError, first_line
from metalsafe.guard import crash_marks, last_words, probation, released, suspicions, verdicts, waiting
from metalsafe.guard.verdicts import fingerprint
from metalsafe.ir.nodes import Op
from metalsafe.reasons import Reason, Why
from metalsafe.system.store import Store

if TYPE_CHECKING:
    from metalsafe.guard.hearing import Fetch, Hearing

T = TypeVar("T")


class Rerouted(Exception):
    """The program must be planned again, with these operations on the CPU."""

    def __init__(self, avoid: dict[Op, Reason]) -> None:
        super().__init__()
        self.avoid = avoid


def known_faults(code: GpuCode) -> dict[Op, Reason]:
    """The operations that an earlier process found at fault, and why."""
    if (store := code.target.store) is None:
        return {}
    suspicions.collect(store, code.target.settings.probe_timeout)
    verdict = verdicts.load(store, fingerprint(code)) or released.verdict_against(code, store)
    if verdict is None or (verdict.died and code.target.settings.guard == "probe"):
        return {}
    return verdict.avoid(code.block)


class Watch:
    """Of one program. Both methods raise `Rerouted` in place of a fault of the plugin's."""

    def __init__(self, code: GpuCode, store: Store) -> None:
        self._code, self._store = code, store
        self._lock = threading.Lock()
        self._hearing: Hearing | None = None
        self._avoid: dict[Op, Reason] = {}

    def compile(self, compile_here: Callable[[], T]) -> T:
        self._hearing = self._hearing_if_in_doubt()
        # XLA starts threads as it compiles, and runs no callback then.
        return self._watched("compile", last_words.stops_elsewhere()(compile_here), None)

    def first_run(self, run: Callable[[], T], arguments: Callable[[], list[Any]]) -> T:
        """`arguments` gives the inputs of the code's block as NumPy arrays."""
        # It may crash or be refused after its dispatch has returned.
        return self._watched("run", lambda: jax.block_until_ready(run()), arguments)

    def _hearing_if_in_doubt(self) -> "Hearing | None":
        code, store = self._code, self._store
        if not code.block.ops:
            return None
        suspicion, verdict = suspicions.load(store, fingerprint(code)), verdicts.load(store, fingerprint(code))
        if suspicion is None and code.target.settings.guard == "probe":
            if verdict and verdict.compared:
                return None
        elif suspicion is None and (verdict or not probation.takes(store, (op.name for op in code.block.walk()))):
            return None
        from metalsafe.guard.hearing import Hearing

        return Hearing(code, store, suspicion)

    def _watched(self, activity: str, action: Callable[[], T], fetch: "Fetch") -> T:
        code, store = self._code, self._store
        with self._lock:  # other threads that make a first call wait for the verdict
            if (hearing := self._hearing) and not hearing.is_over and not self._avoid:
                self._avoid = self._failing_safe(lambda: hearing.hold(fetch))
        if self._avoid:
            raise Rerouted(self._avoid)
        # The thread comes first: while it starts, a stop goes to one of XLA's threads, which cannot write in the mark.
        with waiting.caller() as interruptibly, crash_marks.marked(store, fingerprint(code), activity):
            start = time.monotonic()
            try:
                return interruptibly(action)
            except (KeyboardInterrupt, SystemExit):
                seconds = time.monotonic() - start
                suspicions.note_stop(store, fingerprint(code), activity, seconds, code.target.settings.probe_timeout)
                raise
            except Exception as error:
                from metalsafe.guard.hearing import after_error

                if avoid := self._failing_safe(functools.partial(after_error, code, store, error, fetch)):
                    raise Rerouted(avoid) from None
                raise

    def _failing_safe(self, decide: Callable[[], dict[Op, Reason]]) -> dict[Op, Reason]:
        """If the guard itself fails, the program is in doubt and stays so, and the CPU takes it."""
        try:
            with jax.transfer_guard("allow"):  # these transfers are not the user's
                return decide()
        except (FallbackError, RuleError, Warning):
            raise
        except Exception as error:
            if self._code.target.settings.fallback == "error":
                raise
            reason = Reason.of(Why.ENGINE_FAILED, error=f"{type(error).__name__}: {first_line(error)}")
            return verdicts.everything(self._code.block, reason)
