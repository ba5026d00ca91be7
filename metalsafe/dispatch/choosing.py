"""Lowers a program whose device is chosen by speed. JAX gets the winner's own executable once that is known."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import jax

from metalsafe.compat.later import embedding_constants, offer_cpp_dispatch_again, outline, without_data
from metalsafe.compat.names import enable_x64
from metalsafe.dispatch import forms, pipeline
from metalsafe.dispatch.call import Call, signature_on
from metalsafe.dispatch.executable import PlanLowering
from metalsafe.dispatch.held import HeldExecutable
from metalsafe.dispatch.weighing import Weighing
from metalsafe.fallbacks.planning.races import Race, race_for
from metalsafe.fallbacks.running.contest import Extra
from metalsafe.fallbacks.running.fetching import Fetching
from metalsafe.fallbacks.running.replaceable import Replaceable, Run
from metalsafe.fallbacks.running.timing import Compiler, Timing
from metalsafe.reports import stats
from metalsafe.reports.choices import CPU, Side


class Choosing:
    """All the calls of one program share it, wherever their uncommitted arguments are."""

    def __init__(self, prepared: pipeline.Prepared, call: Call) -> None:
        self._prepared, self._target = prepared, prepared.candidates.target
        self._call = dataclasses.replace(
            call,
            arguments=list(map(without_data, call.arguments, call.jaxpr.in_avals)),
            jaxpr=outline(call.jaxpr),
            options=embedding_constants(call.options),
        )
        self._signature = signature_on(call, self._target)
        self._weighing = Weighing(prepared, returns_to_gpu=call.committed)
        self._contest, self._lock = self._weighing.contest, threading.RLock()
        self._compile_options: tuple[Sequence[Any], dict[str, Any]] = (), {}
        self._compiler = Compiler(self._contest, self._compile)
        self._programs: dict[Side, Any] = {}
        self._lowerings: dict[Side, Any] = {}
        self._fetchers: dict[Side, Fetching | None] = {}
        self._race: Race | None = None
        self._raced: Any = None  # its lowering
        self._raced_calls, self._is_told = 0, False

    def lowering_for(self, arguments: Sequence[Any]) -> Any:
        extra = self._weighing.transfers(arguments)
        turn = self._contest.peek(extra)
        with self._lock:
            if not self._is_told:
                self._program(turn.side)
                if len(self._contest.estimates) > 1:
                    stats.record_choice(self._weighing.update_choice(extra))
                race = None if turn.final or not self._contest.is_new else race_for(self._prepared.candidates)
                if race and race.loop.contest.clear_winner({}) != CPU:
                    mover = self._program(turn.side).planner.mover
                    self._raced = PlanLowering(race.plan, self._signature, self._prepared.bound, mover)
                    self._race = race
                self._is_told = True
            if not self._race:
                lowering = self.lowering(turn.side)  # now, while a failure can still send the call to the CPU
                if turn.final and not ((fetching := self._fetching(turn.side)) and fetching.is_needed(arguments)):
                    return lowering
        return _OpenLowering(self, turn.side)

    def lowering(self, side: Side) -> Any:
        with self._lock, enable_x64(self._call.x64), jax.default_device(self._target.gpu):
            if side not in self._lowerings:
                self._lowerings[side] = forms.lowering_of(
                    self._program(side), self._prepared.bound, self._call, self._signature
                )
            return self._lowerings[side]

    def executable(self, side: Side, options: Sequence[Any], named: dict[str, Any]) -> HeldExecutable:
        self._compile_options = options, named
        if self._race:
            return HeldExecutable(Replaceable(self._raced.compile(), self))
        return HeldExecutable(Replaceable(self._compiler.get(side)[1], self._timing()))

    def observe(self, held: Replaceable[Any], program: Any, run: Run, arguments: Sequence[Any]) -> Any:
        """Watches the raced plan, and hands what it learns to the contest of the whole program."""
        extra = self._weighing.transfers(arguments)
        if (race := self._race) is None or self._is_worth_ending(race):
            self._race = None
            held.swap(program, lambda: self._compiler.get(self._contest.peek(extra).side)[1], self._timing())
            return held.call(run, arguments)
        results = run(program, arguments)
        self._raced_calls += 1
        loop, sides = race.loop.contest, self._contest.estimates
        if len(loop.record.seconds) > 1 or loop.peek({}).final:
            # The loop may need the CPU's help where the whole program is split in another way.
            with_gpu = min((side for side in sides if side != CPU), key=lambda side: sides[side].seconds)
            times = {
                side if side in sides else with_gpu: race.rest
                + sides[CPU if side == CPU else with_gpu].fixed
                + seconds * race.loop.trips
                for side, seconds in dict(loop.record.seconds).items()
            }
            self._contest.adopt(times, check_after=loop.record.check_after)
        self._tell(extra, False)
        return results

    def _is_worth_ending(self, race: Race) -> bool:
        """One program makes fewer calls than the raced plan, but must be compiled first."""
        machine, loop = self._target.machine, race.loop.contest
        lost = self._raced_calls * (2 * machine.gpu.call + machine.crossing)
        return bool(self._contest.record.seconds) and loop.peek({}).final and lost > max(loop.compiling.values())

    def _timing(self) -> Timing:
        return Timing(self._contest, self._compiler, self._fetching, self._weighing.transfers, self._tell)

    def _fetching(self, side: Side) -> Fetching | None:
        if side not in self._fetchers:
            sizes = [value.nbytes for value in self._prepared.candidates.block.inputs]
            is_plan = type(self._lowerings[side]) is PlanLowering
            self._fetchers[side] = None if is_plan else Fetching(side, self._target, self._signature.donated, sizes)
        return self._fetchers[side]

    def _tell(self, extra: Extra, is_last: bool) -> None:
        self._weighing.update_choice(extra).calls += 1
        if is_last:
            offer_cpp_dispatch_again()

    def _program(self, side: Side) -> Any:
        if side not in self._programs:
            program = self._prepared.candidates.program(side)
            pipeline.announce(
                self._prepared.report(program, [self._weighing.choice] * (len(self._contest.estimates) > 1)),
                self._target,
            )
            self._programs[side] = program
        return self._programs[side]

    def _compile(self, side: Side) -> Any:
        options, named = self._compile_options
        with enable_x64(self._call.x64):
            return self.lowering(side).compile(*options, **named)


class _OpenLowering:
    """Passes for the leader's lowering while the choice is open."""

    const_args = ()

    def __init__(self, choosing: Choosing, leader: Side) -> None:
        self._choosing, self._leader = choosing, leader
        self._executable: HeldExecutable | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._choosing.lowering(self._leader), name)

    def compile(self, *options: Any, **named: Any) -> HeldExecutable:
        if self._executable is None:
            self._executable = self._choosing.executable(self._leader, options, named)
        return self._executable
