"""Why a part of a program runs where it does, as a record. Only `reports/` turns one into text."""

import dataclasses
import enum
from typing import Any


class Why(enum.Enum):
    """reports/wording.py has the sentence for each, which shows the fields that it needs."""

    # The GPU cannot take it.
    NO_TYPE = enum.auto()
    NO_LOWERING = enum.auto()
    UNTRUSTED = enum.auto()
    DEFECT = enum.auto()
    CURE_FAILED = enum.auto()
    UNREADABLE = enum.auto()
    ENGINE_FAILED = enum.auto()
    SEVERAL_DEVICES = enum.auto()
    BYPASSED = enum.auto()
    TOO_LONG = enum.auto()
    # The guard moved it.
    AT_FAULT = enum.auto()
    DIED = enum.auto()
    REMEMBERED = enum.auto()
    CANNOT_PROBE = enum.auto()
    CANNOT_CHECK = enum.auto()
    FOLLOWS = enum.auto()  # it moves with another operation, whose reason is the one to show
    # The user asked for the CPU.
    PINNED = enum.auto()
    SETTING = enum.auto()
    # It was chosen for speed.
    FASTER_ON_CPU = enum.auto()
    FASTER_ON_GPU = enum.auto()
    # The host takes part.
    CALLBACK = enum.auto()
    FLAGGED_CALLBACK = enum.auto()
    CALLS_BACK = enum.auto()
    RUNS_AHEAD = enum.auto()
    HOLDS_CPU_WORK = enum.auto()
    LONG_TRIPS = enum.auto()
    HOST_CONVERSION = enum.auto()


FAULTS = frozenset({Why.AT_FAULT, Why.DIED, Why.REMEMBERED, Why.CANNOT_PROBE, Why.CANNOT_CHECK})


@dataclasses.dataclass(frozen=True)
class Reason:
    """Reasons that differ only in their `details`, such as times and paths, are shown as one."""

    why: Why
    facts: tuple[tuple[str, Any], ...] = ()
    details: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(why: Why, **facts: Any) -> "Reason":
        return Reason(why, tuple(facts.items()))

    def with_details(self, **details: Any) -> "Reason":
        return Reason(self.why, self.facts, (*self.details, *details.items()))

    @property
    def kind(self) -> "Reason":
        return Reason(self.why, self.facts)

    def fact(self, name: str) -> Any:
        return dict((*self.facts, *self.details)).get(name)
