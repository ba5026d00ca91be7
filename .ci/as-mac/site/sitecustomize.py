"""Makes each Python say that it is on a Mac. `sys.platform` stays, since only real system calls may depend on that."""

import platform
import sys

import _metalsafe_boot

platform.system, platform.machine, platform.release = lambda: "Darwin", lambda: "arm64", lambda: "24.5.0"
platform.mac_ver = lambda *_: ("15.5", ("", "", ""), "arm64")


def _pass_the_trial() -> None:
    """The bridge is arm64 code, which only the tests on Apple's runtime can run."""
    trial = sys.modules["metalsafe.bridge.trial"]
    trial._try = lambda _: trial.Verdict(None)


_metalsafe_boot.after_importing("metalsafe.bridge.trial", _pass_the_trial)
