"""What crashed or hung one program is probably in others too, so for a while new ones are first tried in the child."""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any

from metalsafe.errors import warn
from metalsafe.reports import probing
from metalsafe.system.store import Store

PROGRAMS = 20
# A script may run many small programs before the next one with the fault, so those that may have it count apart.
ALIKE_PROGRAMS = 50
DAYS = 7


@dataclasses.dataclass
class Probing:
    until: float = dataclasses.field(default_factory=lambda: time.time() + DAYS * 86400)
    programs_left: int = PROGRAMS
    alike_left: int = ALIKE_PROGRAMS
    operations: list[str] = dataclasses.field(default_factory=list)  # the names of those that were found at fault
    announced: bool = False


def begin(store: Store) -> None:
    """After a crash of the user's process."""
    _save(store, Probing(operations=(_load(store) or Probing()).operations))


def renew(store: Store, operations: Iterable[str]) -> None:
    """After a crash or a hang of the child, in these operations."""
    old = _load(store) or Probing()
    _save(store, Probing(operations=sorted({*old.operations, *operations}), announced=old.announced))


def takes(store: Store, operations: Iterable[str]) -> bool:
    """Whether a new program with these operations is to be tried, which then counts against the limit."""
    if (now := _load(store)) is None:
        return False
    if now.programs_left > 0:
        now.programs_left -= 1
    elif now.alike_left > 0 and not set(now.operations).isdisjoint(operations):
        now.alike_left -= 1
    else:
        return False
    is_news, now.announced = not now.announced, True
    if not _save(store, now):  # it could never end
        return False
    probing.note_crash(now.programs_left + now.alike_left * bool(now.operations))
    if is_news:
        warn(
            f"the GPU has crashed or hung on this machine, so the next {PROGRAMS} new programs, and {ALIKE_PROGRAMS} "
            "more that use an operation found at fault, are first probed briefly in a child process. That slows their "
            f"first calls. It ends by itself, within {DAYS} days; `metalsafe forget` ends it now."
        )
    return True


def _load(store: Store) -> Probing | None:
    found = store.read("machine", "crashed", _parse)
    return found if found and time.time() < found.until else None


def _save(store: Store, probation: Probing) -> bool:
    return store.write("machine", "crashed", dataclasses.asdict(probation))


def _parse(record: dict[str, Any]) -> Probing:
    """The first release wrote none of the fields, so its count starts when it is first read."""
    fields = dataclasses.asdict(Probing()) | record
    return Probing(
        float(fields["until"]),
        int(fields["programs_left"]),
        int(fields["alike_left"]),
        list(map(str, fields["operations"])),
        fields["announced"] is True,
    )
