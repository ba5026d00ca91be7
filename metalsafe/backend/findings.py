"""What `metalsafe selftest` found on this machine."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from metalsafe.backend.rates import Machine
from metalsafe.system.store import Store


@dataclasses.dataclass(frozen=True, eq=False)
class Findings:
    failed_rules: frozenset[str] = frozenset()  # what they would cure goes to the CPU
    defects: frozenset[str] = frozenset()  # seen here, whatever the profile says
    figures: Mapping[str, float] = dataclasses.field(default_factory=dict)  # for the cost model

    @property
    def machine(self) -> Machine:
        return Machine().with_figures(self.figures)


def load(store: Store | None) -> Findings:
    return (store and store.read("machine", "selftest", _parse)) or Findings()


def save(store: Store, findings: Findings) -> bool:
    lists = {"failed_rules": sorted(findings.failed_rules), "defects": sorted(findings.defects)}
    return store.write("machine", "selftest", {**lists, "figures": dict(findings.figures)})


def _parse(record: dict[str, Any]) -> Findings:
    failed, defects, figures = record["failed_rules"], record["defects"], dict(record["figures"])
    plausible = all(isinstance(figure, float | int) and 0 < figure < 1e18 for figure in figures.values())
    if not (isinstance(failed, list) and isinstance(defects, list) and plausible):
        raise ValueError("the selftest's record is malformed")
    return Findings(frozenset(map(str, failed)), frozenset(map(str, defects)), figures)
