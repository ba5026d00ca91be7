"""Makes each Python say that it is on a Mac. `sys.platform` stays, since only real system calls may depend on that."""

import platform

platform.system, platform.machine, platform.release = lambda: "Darwin", lambda: "arm64", lambda: "24.5.0"
platform.mac_ver = lambda *_: ("15.5", ("", "", ""), "arm64")
