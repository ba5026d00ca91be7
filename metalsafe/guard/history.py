"""The one record of each program, under a fingerprint that is the same in every process."""

import dataclasses
import math
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from metalsafe.backend.costs import flops
from metalsafe.backend.lowering import GpuCode
from metalsafe.ir.digest import digest
from metalsafe.ir.nodes import Block, Op
from metalsafe.reasons import Reason, Why
from metalsafe.reports.choices import CPU, GPU, SPLIT
from metalsafe.reports.wording import reason_text, remembered
from metalsafe.system.store import Store

Avoid = dict[Op, Reason]  # the operations to move to the CPU
_DAY = 86400
_lock = threading.RLock()
_fingerprints: "weakref.WeakKeyDictionary[GpuCode, str]" = weakref.WeakKeyDictionary()
_unsaved: dict[tuple[Path, str], "Record"] = {}  # a full disk must not hide a crash, nor change a device


@dataclasses.dataclass(frozen=True)
class Record:
    """docs/architecture.md explains each field."""

    device: str | None = None
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    checked: float | None = None
    extent: str = ""
    difference: float = 0.0
    checks: int = 0
    check_seconds: float = 0.0
    spent: float = 0.0
    spent_at_check: float = 0.0
    faults: dict[int, str] = dataclasses.field(default_factory=dict)  # by position; with no text, it follows another
    died: str | None = None
    activity: str | None = None
    ending: str | None = None
    tried: bool = False
    cleared: bool = False

    @property
    def state(self) -> str:
        if self.faults or self.died:
            return "moved"
        return "suspect" if self.ending else "new" if self.checked is None else "trusted"

    def avoid(self, block: Block) -> Avoid:
        if self.died is not None:
            activity = "compiled" if self.died == "compile" else "first ran"
            return everything(block, Reason.of(Why.DIED, activity=activity))
        return {
            op: remembered(text) if text else Reason(Why.FOLLOWS)
            for index, op in enumerate(block.walk() if self.faults else ())
            if (text := self.faults.get(index)) is not None
        }


def everything(block: Block, reason: Reason) -> Avoid:
    """Moves a whole program. Only its heaviest operation has the reason, since one warning is enough."""
    ops = list(block.walk())
    return dict.fromkeys(ops, Reason(Why.FOLLOWS)) | {max(block.ops, key=flops): reason} if ops else {}


def fingerprint(code: GpuCode) -> str:
    """Of the user's operations, which a record counts, and of the repaired ones, which the plugin gets."""
    if code not in _fingerprints:
        _fingerprints[code] = digest(code.repair.block, [op.name for op in code.block.walk()], constants=True)
    return _fingerprints[code]


def read(store: Store, program: str) -> Record | None:
    return _unsaved.get((store.folder, program)) or store.read("history", program, _parse)


def update(store: Store, program: str, **changes: Any) -> Record:
    """It starts from what is stored now, since another process may have learned something."""
    with _lock:
        record = dataclasses.replace(read(store, program) or Record(), **changes)
        if store.write("history", program, vars(record)):
            _unsaved.pop((store.folder, program), None)
        else:
            _unsaved[store.folder, program] = record
        return record


def is_saved(store: Store, program: str) -> bool:
    return (store.folder, program) not in _unsaved


def convict(code: GpuCode, store: Store, avoid: Avoid) -> None:
    found = {index: avoid[op] for index, op in enumerate(code.block.walk()) if op in avoid}
    faults = {i: "" if reason.why == Why.FOLLOWS else reason_text(reason) for i, reason in found.items()}
    update(store, fingerprint(code), faults=faults, died=None, activity=None, ending=None)


def note_wrong(store: Store, operations: Iterable[str]) -> None:
    """Every program with one of these is checked again, but only once for all the faults of one day."""
    known, now = store.read("machine", "wrong", _parse_times) or {}, time.time()
    news = {name: now for name in operations if known.get(name, 0) < now - _DAY}
    store.write("machine", "wrong", {"operations": known | news})


def is_outdated(code: GpuCode, store: Store, checked: float) -> bool:
    """Whether one of its operations was found wrong in another program after this time."""
    since = {name for name, when in (store.read("machine", "wrong", _parse_times) or {}).items() if when > checked}
    return bool(since) and any(op.name in since for block in (code.block, code.repair.block) for op in block.walk())


def _parse_times(stored: dict[str, Any]) -> dict[str, float]:
    return {name: float(when) for name, when in dict(stored["operations"]).items()}


def _parse(stored: dict[str, Any]) -> Record:
    record = Record(**{name: stored[name] for name in vars(Record())})
    seconds, faults = dict(record.seconds), {int(index): text for index, text in dict(record.faults).items()}
    figures = (record.checked or 0, record.difference, record.checks, record.check_seconds, record.spent)
    if not (
        all(0 <= figure < math.inf for figure in (*figures, record.spent_at_check, *seconds.values()))
        and all(isinstance(text, str) for text in (record.extent, *faults.values()))
        and record.device in (None, GPU, CPU, SPLIT)
        and {record.died, record.activity} <= {None, "compile", "run"}
        and record.ending in (None, "stop", "crash", "unknown")
    ):
        raise ValueError("a program's record is malformed")
    return dataclasses.replace(record, seconds=seconds, faults=faults)
