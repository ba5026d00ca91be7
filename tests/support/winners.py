"""Makes every program a close choice that one device wins, and cuts even a small loop into stretches."""

import contextlib
from unittest import mock

from metalsafe.fallbacks.planning import cutting
from metalsafe.fallbacks.planning.choice import Chooser
from metalsafe.fallbacks.running import stretches
from metalsafe.fallbacks.running.calibration import Calibration
from metalsafe.guard import lifecycle


@contextlib.contextmanager
def won_by(choose):
    """Use it with placement="fastest". `choose()` gives each paired call's winner. It gives the list of those."""
    chosen = []

    def faster_side(*_):
        chosen.append(choose())
        return chosen[-1]

    def calibrate(calibration, target):
        names = ("call", "open_trip", "flops", "bandwidth")
        rates = {"gpu": target.machine.gpu, "cpu": target.machine.cpu}
        calibration.figures = {f"{side}_{name}": getattr(rates[side], name) for side in rates for name in names}

    with contextlib.ExitStack() as patches:
        for owner, name, replacement in [
            (lifecycle, "faster_side", faster_side),
            (Chooser, "_by_estimate", lambda chooser, _: [*chooser.seconds([])][-1]),
            (Calibration, "__init__", calibrate),
            (cutting, "LONGEST_CALL", 0.02),
            (stretches, "_as_limit", lambda trips: int(min(max(trips, 1), 5))),
        ]:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield chosen
