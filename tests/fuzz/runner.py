"""Runs many programs in a child process, which is replaced after a crash and before it has grown large."""

import collections
import multiprocessing
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import metalsafe
from metalsafe.emulator import device

from .generator import generate
from .judge import FAULTS, Outcome, judge
from .shrinker import shrink

PROGRAMS_PER_PROCESS = 150  # XLA never frees all of a compiled program
TIME_LIMIT = 300  # seconds, for one program or one shrinking


def _serve(pipe: Any, seed: int, numbers: Sequence[int], macos: int, disable: str, attempts: int) -> None:
    """Sends each program's source, its outcome, and after a fault the smallest program's source and outcome."""
    device.install(macos=macos)
    metalsafe.configure(placement="gpu", guard="off", fallback="warn", disable=disable)
    for number in numbers:
        program = generate(seed, number)
        pipe.send(program.source())
        outcome = judge(program)
        pipe.send(outcome)
        if outcome.kind in FAULTS:
            small = shrink(program, lambda candidate, outcome=outcome: judge(candidate).is_like(outcome), attempts)
            pipe.send((small.source(), judge(small)))
        device.compilations.clear()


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
                # An end here is a fault of the generator or the set-up, and the child has printed it.
                numbers, source, outcome = numbers[1:], _receive(ours), None
                try:
                    outcome = _receive(ours)
                    if outcome.kind in FAULTS:
                        source, outcome = _receive(ours)
                except (EOFError, TimeoutError) as error:
                    problem = "the process hangs" if isinstance(error, TimeoutError) else "the process died"
                    yield number, outcome or Outcome("crash", problem), source
                    break
                yield number, outcome, source
        finally:
            child.kill()
            child.join()
            ours.close()


def _receive(pipe: Any) -> Any:
    if not pipe.poll(TIME_LIMIT):
        raise TimeoutError
    return pipe.recv()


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
