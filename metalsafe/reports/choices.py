"""A choice of device that was made for speed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from metalsafe.formatting import seconds_text
from metalsafe.ir.source_lines import Place

Side = str
GPU, CPU, SPLIT = "GPU", "CPU", "split"


@dataclasses.dataclass(eq=False)
class Choice:
    """Of a whole program or of a part. It changes when a paired call has timed both devices."""

    name: str
    place: Place
    device: Side
    seconds: dict[Side, float]  # of one call, each way
    measured: frozenset[Side] = frozenset()  # the other times are estimates
    calls: int = 0  # those of this process that were made on both devices to choose

    @property
    def basis(self) -> str:
        return "measured" if len(self.measured) > 1 else "estimated"

    @property
    def times_text(self) -> str:
        return ", ".join(
            f"{side} {seconds_text(seconds)} {'measured' if side in self.measured else 'estimated'}"
            for side, seconds in sorted(self.seconds.items(), key=lambda item: item[1])
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            **self.place._asdict(),
            "device": self.device,
            "basis": self.basis,
            "seconds": dict(self.seconds),
            "measured": sorted(self.measured),
            "calls": self.calls,
        }


def choice_table(choices: Sequence[Choice]) -> list[list[str]]:
    rows = [[choice.device, choice.name, str(choice.place), choice.times_text] for choice in choices]
    return [["Chosen", "For", "Line", "One call"], *rows]
