"""Runs many programs in a child process, which is replaced after a crash and before it has grown large."""

import collections
import contextlib
import dataclasses
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

import metalsafe
from metalsafe.backend import findings
from metalsafe.dispatch import routing
from metalsafe.emulator import device
from metalsafe.fallbacks.planning import memory_cuts
from metalsafe.fallbacks.running import steps
from metalsafe.rewrites.algorithms import geometry
from metalsafe.rewrites.rules.library import RULES

from .generator import generate
from .judge import FAULTS, Outcome, judge, judge_compilation
from .large import GENERATORS, LOW_LIMITS
from .program import Program
from .shrinker import shrink

PROGRAMS_PER_PROCESS = 150  # XLA never frees all of a compiled program
TIME_LIMIT = 300  # seconds, for one stage of a program


@dataclasses.dataclass(frozen=True)
class Options:
    """The command's help explains each."""

    seed: int
    macos: int
    disable: str
    attempts: int
    split: bool
    placement: str
    sizes: str


def _serve(pipe: Any, numbers: Sequence[int], options: Options) -> None:
    """Before each stage of a program it sends the outcome and source that hold if it dies there; then None."""
    is_large = options.sizes == "large"
    if is_large:  # the emulator has XLA compile each program too, which would work out large constants for minutes
        os.environ["XLA_FLAGS"] = "--xla_disable_hlo_passes=constant_folding"
    device.install(macos=options.macos, depth="compile" if is_large else "values")
    jax.config.update("jax_disable_most_optimizations", True)  # compiling takes the time, not running
    metalsafe.configure(placement=options.placement, guard="off", fallback="warn", disable=options.disable)
    if options.sizes == "low-limits":
        geometry.MOST_AXES, geometry.MOST_BYTES = LOW_LIMITS
    if options.split:  # so that small programs are cut for memory too
        steps.LARGE_BYTES, memory_cuts.LARGE_BYTES, memory_cuts.MOST_MEMORY = 8, 8, 1.0
    failed = random.Random(numbers[0]).sample(sorted(RULES), len(RULES) // 2) if options.split else ()
    for number in numbers:
        program = generate(options.seed, number, GENERATORS[options.sizes])
        with routing.assuming(findings.Findings(frozenset(failed))):
            _try(program, pipe.send, judge_compilation if is_large else judge, 0 if is_large else options.attempts)
        pipe.send(None)
        device.compilations.clear()


def _try(program: Program, send: Callable[[Any], None], judge: Callable[..., Outcome], attempts: int) -> None:
    source = program.source()
    send((Outcome("invalid", "XLA's own CPU compiler ends the process"), source))
    outcome = judge(program, after_cpu=lambda: send((Outcome("crash", "the process dies or hangs"), source)))
    send((outcome, source))
    if outcome.kind in FAULTS and attempts:
        small = shrink(program, lambda candidate: judge(candidate).is_like(outcome), attempts)
        send((judge(small), small.source()))


def results(numbers: Sequence[int], options: Options) -> Iterator[tuple[int, Outcome, str]]:
    """The number, outcome and source of each program."""
    context = multiprocessing.get_context("spawn")
    while numbers:
        batch = numbers[:PROGRAMS_PER_PROCESS]
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(theirs, batch, options), daemon=True)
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
        if bug := next((reason for reason in outcome.fallbacks if "bug in metalsafe" in reason), None):
            outcome = Outcome("error", bug)  # the CPU has given the right values in its place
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
