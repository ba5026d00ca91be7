"""What is known of each program, under a fingerprint that is the same in every process and holds none of its data."""

import dataclasses
import weakref
from typing import Any

from metalsafe.backend.costs import flops
from metalsafe.backend.lowering import GpuCode
from metalsafe.ir.digest import digest
from metalsafe.ir.nodes import Block, Op
from metalsafe.reasons import Reason, Why
from metalsafe.reports.wording import reason_text
from metalsafe.system.store import Store

_fingerprints: "weakref.WeakKeyDictionary[GpuCode, str]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`faults` has the reason for each operation to avoid, by its position in the program. Empty means sound."""

    faults: dict[int, str] = dataclasses.field(default_factory=dict)  # with no text, it follows another
    died: str | None = None  # what a process was doing when it crashed, where no operation was found at fault
    compared: bool = False  # whether its values were checked, and not only that it survives
    cleared: bool | None = False  # whether it passed in the child after a crash; the first release does not say

    @staticmethod
    def against(faults: dict[Op, Reason], block: Block) -> "Verdict":
        found = {index: faults[op] for index, op in enumerate(block.walk()) if op in faults}
        return Verdict({i: "" if reason.why == Why.FOLLOWS else reason_text(reason) for i, reason in found.items()})

    def avoid(self, block: Block) -> dict[Op, Reason]:
        if self.died is not None:
            return everything(
                block, Reason.of(Why.DIED, activity="compiled" if self.died == "compile" else "first ran")
            )
        return {
            op: Reason.of(Why.REMEMBERED, finding=text) if text else Reason(Why.FOLLOWS)
            for index, op in enumerate(block.walk())
            if (text := self.faults.get(index)) is not None
        }


def everything(block: Block, reason: Reason) -> dict[Op, Reason]:
    """Moves a whole program. Only its heaviest operation has the reason, since one warning is enough."""
    ops = list(block.walk())
    return dict.fromkeys(ops, Reason(Why.FOLLOWS)) | {max(block.ops, key=flops): reason} if ops else {}


def load(store: Store, program: str) -> Verdict | None:
    return store.read("programs", program, _parse)


def save(store: Store, program: str, verdict: Verdict) -> bool:
    reasons = list(dict.fromkeys(verdict.faults.values()))
    faults = [{"reason": text, "operations": [i for i, x in verdict.faults.items() if x == text]} for text in reasons]
    return store.write("programs", program, dataclasses.asdict(verdict) | {"faults": faults})


def _parse(record: dict[str, Any]) -> Verdict:
    faults = {index: fault["reason"] for fault in record["faults"] for index in fault["operations"]}
    valid = all(type(index) is int and index >= 0 and isinstance(reason, str) for index, reason in faults.items())
    if not valid or record["died"] not in (None, "compile", "run"):
        raise ValueError("a program's record is malformed")
    return Verdict(faults, record["died"], record["compared"] is True, record.get("cleared"))


def fingerprint(code: GpuCode) -> str:
    if code not in _fingerprints:
        _fingerprints[code] = fingerprint_of(code.block, code.repair.block)
    return _fingerprints[code]


def fingerprint_of(block: Block, repaired: Block) -> str:
    """Of the user's operations, which a verdict counts, and of the repaired ones, which the plugin gets."""
    return digest(repaired, [op.name for op in block.walk()])
