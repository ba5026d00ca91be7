"""Adds the .pth file that makes METALSAFE=1 work with no import. All else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SWITCH = 'import os; os.environ.get("METALSAFE", "0") in ("", "0") or __import__("_metalsafe_boot").start()\n'


class BuildWithSwitch(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is packed from the install folder, and never sees the build folder.
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        # Python reads .pth files in alphabetical order, and an editable install's own must come first.
        (folder / "metalsafe.pth").write_text(SWITCH)


setup(cmdclass={"build_py": BuildWithSwitch})
