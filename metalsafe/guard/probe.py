"""Has a long-lived child process compile and run modules, so that a crash or a hang costs only the child."""

from collections.abc import Sequence
from typing import Any

from metalsafe.errors import first_line
from metalsafe.system import worker

CHILD = worker.Worker("metalsafe.guard.probe_child", prepare="start")


class Failure(Exception):
    """The plugin refused the module, crashed or hung. The text completes "jax-metal ..."."""


class Unavailable(Exception):
    """The child cannot do its work, which says nothing of the module."""


def ask(platform: str, module: str, arguments: Sequence[Any] | None, seconds: float | None) -> list[Any]:
    """Compiles a StableHLO module, and unless `arguments` is None gives its results for them."""
    try:
        refusal, results = CHILD.ask("run", platform, module, arguments, seconds=seconds)
    except worker.TimedOut as late:
        raise Failure(f"gave {late} (METALSAFE_PROBE_TIMEOUT sets the limit)") from None
    except worker.Died as died:
        raise Failure(f"crashed ({died})") from None
    except worker.WorkerError as error:
        raise Unavailable(first_line(error)) from None
    if refusal is not None:
        raise Failure(refusal_text(refusal))
    return results


def refusal_text(error: Any) -> str:
    return f"refused it with {first_line(error)!r}"
