"""Runs many programs in a child process, which is replaced after a crash and before it has grown large."""

import collections
import contextlib
import multiprocessing
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

import metalsafe
from metalsafe.backend import findings
from metalsafe.dispatch import routing
from metalsafe.emulator import device
from metalsafe.rewrites.rules.library import RULES

from .generator import generate
from .judge import FAULTS, Outcome, judge
from .program import Program
from .shrinker import shrink

PROGRAMS_PER_PROCESS = 150  # XLA never frees all of a compiled program
TIME_LIMIT = 300  # seconds, for one stage of a program


def _serve(
    pipe: Any, seed: int, numbers: Sequence[int], macos: int, disable: str, attempts: int, split: bool = False
) -> None:
    """Before each stage of a program it sends the outcome and source that hold if it dies there; then None."""
    device.install(macos=macos)
    jax.config.update("jax_disable_most_optimizations", True)  # compiling takes the time, not running
    metalsafe.configure(placement="gpu", guard="off", fallback="warn", disable=disable)
    failed = random.Random(numbers[0]).sample(sorted(RULES), len(RULES) // 2) if split else ()
    for number in numbers:
        with routing.assuming(findings.Findings(frozenset(failed))):
            _try(generate(seed, number), pipe.send, attempts)
        pipe.send(None)
        device.compilations.clear()


def _try(program: Program, send: Callable[[Any], None], attempts: int) -> None:
    source = program.source()
    send((Outcome("invalid", "XLA's own CPU compiler ends the process"), source))
    outcome = judge(program, after_cpu=lambda: send((Outcome("crash", "the process dies or hangs"), source)))
    send((outcome, source))
    if outcome.kind in FAULTS:
        small = shrink(program, lambda candidate: judge(candidate).is_like(outcome), attempts)
        send((judge(small), small.source()))


def results(seed: int, numbers: Sequence[int], *options: Any) -> Iterator[tuple[int, Outcome, str]]:
    """The number, outcome and source of each program."""
    context = multiprocessing.get_context("spawn")
    while numbers:
        batch = numbers[:PROGRAMS_PER_PROCESS]
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(theirs, seed, batch, *options), daemon=True)
        child.start()
        theirs.close()
        try:
            for number in batch:
                numbers = numbers[1:]
                latest, alive = _follow(ours)
                if latest is None:
                    raise RuntimeError(f"program {number} could not be made: see the error above")
                yield number, *latest
                if not alive:
                    break
        finally:
            child.kill()
            child.join()
            ours.close()


def _follow(pipe: Any) -> tuple[tuple[Outcome, str] | None, bool]:
    """The child's last word on one program, and whether the child goes on."""
    latest = None
    with contextlib.suppress(EOFError):
        while pipe.poll(TIME_LIMIT):
            if (message := pipe.recv()) is None:
                return latest, True
            latest = message
    return latest, False


def report(outcomes: Iterable[tuple[int, Outcome, str]]) -> bool:
    """Prints each fault as it comes, and then the totals. Returns whether there was none."""
    start = time.monotonic()
    kinds: collections.Counter[str] = collections.Counter()
    reasons = collections.defaultdict(list)
    fell_back = 0
    for number, outcome, source in outcomes:
        kinds[outcome.kind] += 1
        fell_back += bool(outcome.fallbacks)
        for reason in outcome.fallbacks:
            reasons[reason].append(number)
        if outcome.kind in FAULTS:
            print(f"# Program {number}: {outcome.kind}: {outcome.detail}\n{source}", flush=True)
    for reason, numbers in sorted(reasons.items(), key=lambda item: -len(item[1])):
        print(f"{len(numbers):5} on the CPU for {reason} (first in program {numbers[0]})")
    counts = ", ".join(f"{kinds[kind]} {kind}" for kind in ("right", "unsettled", "invalid", *FAULTS))
    print(f"{kinds.total()} programs in {time.monotonic() - start:.0f} s: {counts}; {fell_back} needed the CPU")
    return not any(kinds[kind] for kind in FAULTS)
