"""The seam around each GPU program's compilation and first run."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from metalsafe.fallbacks.code import GpuCode
from metalsafe.guard import crash_marks, verdicts
from metalsafe.guard.store import Store
from metalsafe.guard.verdicts import Verdict, fingerprint
from metalsafe.ir import Op

T = TypeVar("T")


class Rerouted(Exception):
    """The program must be planned again, with these operations on the CPU."""

    def __init__(self, avoid: dict[Op, str]) -> None:
        super().__init__()
        self.avoid = avoid


def known_faults(code: GpuCode) -> dict[Op, str]:
    """The operations that an earlier process found at fault, and why."""
    if (store := code.target.store) is None:
        return {}
    program, verdict = fingerprint(code), None
    for dead, activity in crash_marks.take_dead(store):
        found = Verdict(died="compile" if activity == "compile" else "run")
        verdicts.save(store, dead, found)
        verdict = found if dead == program else verdict
    verdict = verdict or verdicts.load(store, program)
    if verdict is None or (verdict.died and code.target.settings.guard == "probe"):
        return {}
    return verdict.avoid(code.block)


def compiled(code: GpuCode, compile_here: Callable[[], T]) -> T:
    if (store := code.target.store) is None:
        return compile_here()
    if _needs_probe(code, store):
        from metalsafe.guard import search

        _act_on(search.probe_compilation(code), code, store)
    with crash_marks.marked(store, fingerprint(code), "compile"):
        try:
            return compile_here()
        except jax.errors.JaxRuntimeError as error:
            from metalsafe.guard import search

            _act_on(search.narrow_refusal(code, error), code, store)
            raise


def first_run(code: GpuCode, run: Callable[[], T], arguments: Callable[[], list[Any]]) -> T:
    """`arguments` gives the inputs of the code's block as NumPy arrays."""
    if (store := code.target.store) is None:
        return run()
    if _needs_probe(code, store):
        from metalsafe.guard import search

        _act_on(search.probe_run(code, arguments()), code, store)
        verdicts.save(store, fingerprint(code), Verdict())
    with crash_marks.marked(store, fingerprint(code), "run"):
        return jax.block_until_ready(run())  # it may crash after its dispatch has returned


def _needs_probe(code: GpuCode, store: Store) -> bool:
    return code.target.settings.guard == "probe" and verdicts.load(store, fingerprint(code)) != Verdict()


def _act_on(faults: dict[Op, str], code: GpuCode, store: Store) -> None:
    if faults:
        positions = {index: faults[op] for index, op in enumerate(code.block.walk()) if op in faults}
        verdicts.save(store, fingerprint(code), Verdict(positions))
        raise Rerouted(faults)
