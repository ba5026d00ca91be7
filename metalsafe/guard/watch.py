"""The seam around each GPU program's compilation and first run."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from metalsafe.backend.lowering import GpuCode
from metalsafe.errors import warn
from metalsafe.guard import crash_marks, verdicts
from metalsafe.guard.verdicts import Verdict, fingerprint
from metalsafe.ir.nodes import Op
from metalsafe.reasons import Reason
from metalsafe.reports.wording import reason_text
from metalsafe.system.store import Store

T = TypeVar("T")


class Rerouted(Exception):
    """The program must be planned again, with these operations on the CPU."""

    def __init__(self, avoid: dict[Op, Reason]) -> None:
        super().__init__()
        self.avoid = avoid


def known_faults(code: GpuCode) -> dict[Op, Reason]:
    """The operations that an earlier process found at fault, and why."""
    if (store := code.target.store) is None:
        return {}
    program, verdict = fingerprint(code), None
    for dead, activity in crash_marks.take_dead(store):
        found = Verdict(died="compile" if activity == "compile" else "run")
        verdicts.save(store, dead, found)
        verdicts.note_crash(store)
        verdict = found if dead == program else verdict
    verdict = verdict or verdicts.load(store, program)
    if verdict is None or (verdict.died and code.target.settings.guard == "probe"):
        return {}
    return verdict.avoid(code.block)


def compiled(code: GpuCode, compile_here: Callable[[], T]) -> T:
    if (store := code.target.store) is None:
        return compile_here()
    if _needs_probe(code, store):
        _probe(code, None, store)
    with crash_marks.marked(store, fingerprint(code), "compile"):
        try:
            return compile_here()
        except Exception as error:
            from metalsafe.guard import search

            _act_on(search.narrow_refusal(code, error), code, store)
            raise


def first_run(code: GpuCode, run: Callable[[], T], arguments: Callable[[], list[Any]]) -> T:
    """`arguments` gives the inputs of the code's block as NumPy arrays."""
    if (store := code.target.store) is None:
        return run()
    if _needs_probe(code, store) and _probe(code, arguments(), store):
        verdicts.save(store, fingerprint(code), Verdict(compared=code.target.settings.guard == "probe"))
    with crash_marks.marked(store, fingerprint(code), "run"):
        return jax.block_until_ready(run())  # it may crash after its dispatch has returned


def _needs_probe(code: GpuCode, store: Store) -> bool:
    """What crashed one program is probably in others too, so after a crash `remember` tries each in the child."""
    compares = code.target.settings.guard == "probe"
    if not (compares or verdicts.has_crashed(store)):
        return False
    verdict = verdicts.load(store, fingerprint(code))
    return verdict is None or (compares and not verdict.compared)


def _probe(code: GpuCode, arguments: list[Any] | None, store: Store) -> bool:
    """Whether the program was tried. With no arguments it is only compiled."""
    from metalsafe.guard import probe, search, trials

    depth = trials.Depth.VALUES if code.target.settings.guard == "probe" else trials.Depth.SURVIVAL
    try:
        faults = search.probe(code, arguments, depth)
    except probe.Unavailable as error:
        warn(f"cannot probe a program ({error}), so it runs unchecked")
        return False
    _act_on(faults, code, store)
    return True


def _act_on(faults: dict[Op, Reason], code: GpuCode, store: Store) -> None:
    if faults:
        positions = {index: reason_text(faults[op]) for index, op in enumerate(code.block.walk()) if op in faults}
        verdicts.save(store, fingerprint(code), Verdict(positions))
        raise Rerouted(faults)
