"""What the user is told when work leaves the GPU."""

import contextlib
import sys
import warnings
from typing import Any


class _Fallback(Exception):
    _VERB = ""

    def __init__(self, operation: str, filename: str, lineno: int, reason: str, traceback: str | None = None) -> None:
        super().__init__(operation, filename, lineno, reason, traceback)
        self.traceback = traceback  # where the reason is a failure of metalsafe itself
        self.operation, self.filename, self.lineno, self.reason = operation, filename, lineno, reason

    def __str__(self) -> str:
        return f"{self.operation} at {self.filename}:{self.lineno} {self._VERB}: {self.reason}"


class FallbackWarning(_Fallback, UserWarning):
    """An operation runs on the CPU. The fields are `operation`, `filename`, `lineno`, `reason` and `traceback`."""

    _VERB = "runs on the CPU"


class FallbackError(_Fallback, RuntimeError):
    """An operation needs the CPU, and METALSAFE_FALLBACK=error forbids that. It has the warning's fields."""

    _VERB = "needs the CPU, which fallback=error forbids"


def first_line(error: object) -> str:
    """As much of an error's text as fits in a reason."""
    return str(error).strip().partition("\n")[0][:200]


class RuleError(ValueError):
    """A rule is at fault: it failed, gave results of other types than the operation's, or never ends."""

    def __init__(self, rule: str, problem: Any) -> None:
        super().__init__(rule, problem)

    def __str__(self) -> str:
        return f"the rule {self.args[0]} {self.args[1]}"


def warn(message: str) -> None:
    with progress_bars_aside():
        warnings.warn(f"metalsafe: {message}", RuntimeWarning, stacklevel=2)


def progress_bars_aside() -> Any:
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return bars.external_write_mode(file=sys.stderr) if bars else contextlib.nullcontext()
