"""Runs first in every emulated Python. It imports no metalsafe, which would bring the bridge to a plain run."""

import json
import os
import platform
import site
import sys

if text := os.environ.get("METALSAFE_EMULATOR_GUEST"):
    told = json.loads(text)
    platform.mac_ver = lambda *_: (told["macos"], ("", "", ""), "arm64")  # type: ignore[assignment]
    # The caller's own packages come last, since only those without machine code can work here.
    sys.path[:0] = told["arm64"]
    sys.path += told["native"]
    for folder in told["sites"]:
        site.addsitedir(folder)

    import _metalsafe_boot

    _metalsafe_boot.start()
