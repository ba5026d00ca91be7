"""What is known of each program, under a fingerprint that is the same in every process and holds none of its data."""

import dataclasses
import hashlib
import re
import weakref
from typing import Any

from metalsafe.backend.costs import flops
from metalsafe.backend.lowering import GpuCode
from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.reasons import Reason, Why
from metalsafe.system.store import Store

_fingerprints: "weakref.WeakKeyDictionary[GpuCode, str]" = weakref.WeakKeyDictionary()
_ADDRESS = re.compile(r"0x[0-9a-f]+")


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`faults` has the reason for each operation to avoid, by its position in the program. Empty means sound."""

    faults: dict[int, str] = dataclasses.field(default_factory=dict)
    died: str | None = None  # what a process was doing when it died; nobody has looked for the operation yet
    compared: bool = False  # whether its values were checked, and not only that it survives

    def avoid(self, block: Block) -> dict[Op, Reason]:
        ops = list(block.walk())
        if self.died is None:
            return {
                ops[index]: Reason.of(Why.REMEMBERED, finding=text)
                for index, text in self.faults.items()
                if index < len(ops)
            }
        reason = Reason.of(Why.DIED, activity="compiled" if self.died == "compile" else "first ran")
        return (
            dict.fromkeys(ops, Reason(Why.FOLLOWS)) | {max(ops, key=flops): reason} if ops else {}
        )  # one warning is enough


def load(store: Store, program: str) -> Verdict | None:
    return store.read("programs", program, _parse)


def save(store: Store, program: str, verdict: Verdict) -> bool:
    reasons = list(dict.fromkeys(verdict.faults.values()))
    faults = [{"reason": text, "operations": [i for i, x in verdict.faults.items() if x == text]} for text in reasons]
    return store.write("programs", program, {"faults": faults, "died": verdict.died, "compared": verdict.compared})


def note_crash(store: Store) -> None:
    store.write("machine", "crashed", {})


def has_crashed(store: Store) -> bool:
    return bool(store.read("machine", "crashed", bool))


def _parse(record: dict[str, Any]) -> Verdict:
    faults = {index: fault["reason"] for fault in record["faults"] for index in fault["operations"]}
    valid = all(type(index) is int and index >= 0 and isinstance(reason, str) for index, reason in faults.items())
    if not valid or record["died"] not in (None, "compile", "run"):
        raise ValueError("a program's record is malformed")
    return Verdict(faults, record["died"], record["compared"] is True)


def fingerprint(code: GpuCode) -> str:
    """Of the user's operations, which a verdict counts, and of the repaired ones, which the plugin gets."""
    if code not in _fingerprints:
        words = [op.name for op in code.block.walk()]
        _describe(code.repair.block, {}, words)
        _fingerprints[code] = hashlib.sha256(_ADDRESS.sub("", "\n".join(words)).encode()).hexdigest()[:32]
    return _fingerprints[code]


def _describe(block: Block, numbers: dict[Value, int], words: list[str]) -> None:
    def named(values: list[Value]) -> list[Any]:
        return [(x.shape, x.dtype.char, x.constant is None and numbers.setdefault(x, len(numbers))) for x in values]

    words.append(str(named(block.inputs)))
    for op in block.ops:
        words.append(f"{op.name}{named(op.inputs)}{named(op.outputs)}{op.params if op.params else ''}")
        for inner in op.blocks:
            _describe(inner, numbers, words)
    words.append(str(named(block.outputs)))
