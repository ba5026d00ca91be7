"""A program that is all on the CPU, whose uncommitted arguments may be on the GPU."""

from collections.abc import Sequence
from typing import Any

from metalsafe.backend.target import Target
from metalsafe.dispatch.call import Call
from metalsafe.dispatch.held import HeldExecutable
from metalsafe.fallbacks.running.fetching import Fetching
from metalsafe.fallbacks.running.replaceable import Replaceable
from metalsafe.reports.choices import CPU


class OnCpu:
    """Passes for the lowering, but fetches those arguments itself. JAX's copy would meet the user's transfer guard."""

    def __init__(self, lowering: Any, call: Call, target: Target) -> None:
        self._lowering = lowering
        self._fetching = Fetching(CPU, target, call.options["donated_invars"])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowering, name)

    def lowering_for(self, arguments: Sequence[Any]) -> Any:
        return self if self._fetching.is_needed(arguments) else self._lowering

    def compile(self, *options: Any, **named: Any) -> HeldExecutable:
        return HeldExecutable(Replaceable(self._lowering.compile(*options, **named), self._fetching))
