"""Has a child process compile and run programs, so that a crash or a hang costs only the child."""

import enum
import time
from typing import Any

from metalsafe.errors import first_line
from metalsafe.system import worker

_IDLE_SECONDS = 120  # then the child gives its memory back
_PAUSE_SECONDS = 60  # after a failed start, so that each of a script's programs does not wait for another
CHILD = worker.Worker("metalsafe.guard.child_tasks", prepare="start", idle_seconds=_IDLE_SECONDS)
_failed_start = (-float("inf"), "")  # when, and why


class Symptom(enum.Enum):
    REFUSED = "refused it"
    CRASHED = "crashed"
    HUNG = "hung"
    WRONG = "computed it wrongly"


class Failure(Exception):
    """What the plugin did with a program. The text completes "jax-metal ..."."""

    def __init__(self, symptom: Symptom, text: str = "") -> None:
        super().__init__(text or symptom.value)
        self.symptom = symptom


class Unavailable(Exception):
    """The child cannot do its work, which says nothing of the program."""


def refusal(error: object) -> Failure:
    return Failure(Symptom.REFUSED, f"refused it with {first_line(error)!r}")


def ask(task: str, *arguments: Any, seconds: float | None) -> Any:
    """The result of one of the functions of child_tasks.py."""
    global _failed_start
    if time.monotonic() < _failed_start[0] + _PAUSE_SECONDS:
        raise Unavailable(_failed_start[1])
    try:
        refused, result = CHILD.ask_again_if_killed("attempt", task, *arguments, seconds=seconds)
    except worker.TimedOut as late:
        raise Failure(Symptom.HUNG, f"gave {late} (METALSAFE_PROBE_TIMEOUT sets the limit)") from None
    except worker.Died as died:
        if died.was_killed:
            raise Unavailable(f"the child was killed twice ({died}), perhaps for want of memory") from None
        raise Failure(Symptom.CRASHED, f"crashed ({died})") from None
    except worker.NotStarted as error:
        _failed_start = time.monotonic(), first_line(error)
        raise Unavailable(first_line(error)) from None
    except worker.Raised as error:
        raise Unavailable(first_line(error)) from None
    if refused is not None:
        raise refusal(refused)
    return result
