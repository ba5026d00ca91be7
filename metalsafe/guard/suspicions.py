"""A program in which a process ended is only suspected. Its next run tries it in the child, which decides."""

from pathlib import Path
from typing import Any, NamedTuple

from metalsafe.guard import crash_marks, probation, verdicts
from metalsafe.guard.last_words import Ending
from metalsafe.guard.verdicts import Verdict
from metalsafe.system.store import Store


class Suspicion(NamedTuple):
    activity: str  # "compile" or "run"
    ending: Ending


_unsaved: dict[tuple[Path, str], Suspicion] = {}  # a full disk must not hide a crash


def collect(store: Store, hang_seconds: float) -> None:
    """Draws what follows from the marks of dead processes."""
    for death in crash_marks.deaths(store):
        activity, ending = "compile" if death.activity == "compile" else "run", death.ending
        if ending is Ending.CRASH:
            probation.begin(store)
        if ending is Ending.STOP:
            is_saved = note_stop(store, death.program, activity, death.seconds, hang_seconds)
        elif ending is not Ending.CRASH or not death.is_alone:
            is_saved = _save(store, death.program, Suspicion(activity, Ending.UNKNOWN))
        elif (verdict := verdicts.load(store, death.program)) and verdict.cleared:
            is_saved = verdicts.save(store, death.program, Verdict(died=activity))  # it crashes, but not in the child
        else:
            is_saved = _save(store, death.program, Suspicion(activity, ending))
        if is_saved:
            crash_marks.bury(death)


def note_stop(store: Store, program: str, activity: str, seconds: float, hang_seconds: float) -> bool:
    """A stop is no crash. But it is how people end a hang, so one that came late earns a program its one trial."""
    if seconds < hang_seconds or verdicts.load(store, program):
        return True
    return _save(store, program, Suspicion(activity, Ending.STOP))


def load(store: Store, program: str) -> Suspicion | None:
    return _unsaved.get((store.folder, program)) or store.read("suspects", program, _parse)


def move(store: Store, old: str, new: str) -> None:
    if (suspicion := load(store, old)) and _save(store, new, suspicion):
        drop(store, old)


def drop(store: Store, program: str) -> None:
    _unsaved.pop((store.folder, program), None)
    store.remove("suspects", program)


def _save(store: Store, program: str, suspicion: Suspicion) -> bool:
    if store.write("suspects", program, {"activity": suspicion.activity, "ending": suspicion.ending.value}):
        return True
    _unsaved[store.folder, program] = suspicion
    return False


def _parse(record: dict[str, Any]) -> Suspicion:
    if record["activity"] not in ("compile", "run"):
        raise ValueError("a suspect's record is malformed")
    return Suspicion(record["activity"], Ending(record["ending"]))
