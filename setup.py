"""Adds the two files by which metalsafe starts with no import. All else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Looking for the one release that the bridge knows costs every Python a few calls of stat, and no import.
WANTED = (
    '(os.environ["METALSAFE"] != "0" if os.environ.get("METALSAFE") else '
    'any(map(os.path.isdir, map("{}/jax_metal-0.1.1.dist-info".format, sys.path))))'
)
SWITCH = f'import os, sys; {WANTED} and __import__("_metalsafe_boot").start()\n'
PLUGIN = '''"""No backend. It acts where Python has skipped metalsafe.pth, as it does if macOS has hidden it."""

import os
import sys


def initialize():
    if "metalsafe" not in sys.modules and {wanted}:
        if "_metalsafe_boot" not in sys.modules:
            sys.path.extend({sources!r})
        __import__("_metalsafe_boot").start()
'''


class BuildWithSwitch(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is packed from the install folder, and never sees the build folder.
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        (folder / "jax_plugins").mkdir(parents=True, exist_ok=True)
        # Python reads .pth files in alphabetical order, and an editable install's own must come first.
        (folder / "metalsafe.pth").write_text(SWITCH)
        sources = [str(Path(__file__).resolve().parent)] if self.editable_mode else []  # its .pth may be hidden too
        (folder / "jax_plugins" / "metalsafe_switch.py").write_text(PLUGIN.format(wanted=WANTED, sources=sources))


setup(cmdclass={"build_py": BuildWithSwitch})
