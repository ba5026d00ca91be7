"""What the guard knows of one GPU program: whether it was compared with the CPU, when, and how closely they agreed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from metalsafe.formatting import counted, time_text
from metalsafe.ir.source_lines import Place

_UNCHECKED = {
    "new": "not yet: its first call will be",
    "suspect": "not yet: a process ended in it, so a child process tries it first",
    "moved": "it was found at fault, and has left the GPU",
    "slower": "no need: it is faster on the CPU",
    "off": "never, since METALSAFE_GUARD=off",
}


@dataclasses.dataclass(eq=False, slots=True)
class Check:
    name: str
    place: Place | None
    state: str = "new"  # or suspect, trusted, moved, slower or off
    time: float | None = None  # of the latest comparison that passed
    extent: str = ""  # of that comparison
    difference: float | None = None  # the largest, as a share of the size of the results
    count: int = 0

    @property
    def text(self) -> str:
        if self.state != "trusted" or self.time is None:
            return _UNCHECKED[self.state]
        agreement = f"within {self.difference:.0e}" if self.difference else "equal"
        return f"{self.extent}: {agreement}; {counted(self.count, 'check')}, the last at {time_text(self.time)}"

    def to_dict(self) -> dict[str, Any]:
        place = self.place._asdict() if self.place else {"filename": None, "lineno": None}
        return {name: getattr(self, name) for name in self.__slots__ if name != "place"} | place


def check_table(checks: Sequence[Check]) -> list[list[str]]:
    rows = [[check.name, str(check.place or ""), check.text] for check in checks]
    return [["On the GPU", "Line", "Compared with the CPU"], *rows]
