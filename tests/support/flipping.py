"""Forces the choice of device to change at random between calls, and between the stretches of a loop."""

import contextlib
import random
from unittest import mock

from metalsafe.fallbacks.planning import races
from metalsafe.fallbacks.running.contest import Contest, Turn
from metalsafe.fallbacks.running.measured_rates import Calibration


@contextlib.contextmanager
def flipping(seed=0):
    """Use it with placement="fastest". It gives the list of the sides that were chosen. Nothing is measured."""
    rng, chosen = random.Random(seed), []

    def peek(contest, extra):
        return Turn(rng.choice(sorted(contest.estimates)), timed=rng.random() < 0.5)

    def turn(contest, extra, units=1):
        chosen.append((turn := peek(contest, extra)).side)
        return turn

    def calibrate(calibration, target):
        names = ("call", "open_trip", "flops", "bandwidth")
        rates = {"gpu": target.machine.gpu, "cpu": target.machine.cpu}
        calibration.figures = {f"{side}_{name}": getattr(rates[side], name) for side in rates for name in names}
        calibration.was_busy = lambda: False

    with contextlib.ExitStack() as patches:
        for owner, name, replacement in [
            (Contest, "peek", peek),
            (Contest, "turn", turn),
            (Contest, "clear_winner", lambda *_: None),
            (Contest, "expected", lambda *_: 0.02 / rng.choice([1, 2, 3, 40])),  # which sets a stretch's trips
            (Calibration, "__init__", calibrate),
            (races, "SHORTEST", 0),
        ]:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield chosen
