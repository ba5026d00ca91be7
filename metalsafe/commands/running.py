"""`metalsafe run`: starts a script or a module, with the switch on for it and for its children."""

import dataclasses
import importlib.util
import os
import runpy
import sys
from pathlib import Path

import _metalsafe_boot


@dataclasses.dataclass(frozen=True)
class Script:
    name: str
    is_module: bool
    arguments: list[str]

    @property
    def words(self) -> list[str]:
        """As it follows `metalsafe run` and the emulator's command."""
        return [*(["-m"] if self.is_module else []), self.name, *self.arguments]

    @property
    def folder(self) -> str:
        """What Python puts first on `sys.path`."""
        return os.getcwd() if self.is_module else os.path.dirname(os.path.abspath(self.name))

    def exists(self) -> bool:
        """Of a module it looks only for the outermost package, since importing that could start JAX too early."""
        if not self.is_module:
            return os.path.exists(self.name)
        sys.path[0], package = self.folder, self.name.partition(".")[0]
        return bool(package) and importlib.util.find_spec(package) is not None


def run(script: Script, emulator_options: list[str] | None, *, plain: bool) -> int:
    """`emulator_options` is None for this machine's own GPU."""
    os.environ["METALSAFE"] = "0" if plain else "1"
    if not plain:
        _switch_on()
    if emulator_options is not None:
        from metalsafe.emulator.__main__ import main as emulate

        return emulate([*emulator_options, *script.words])
    if plain:  # in a new process, since importing metalsafe has already changed how JAX starts
        os.execv(sys.executable, [sys.executable, *script.words])
    sys.path[0], sys.argv = script.folder, [script.name, *script.arguments]
    if script.is_module:
        runpy.run_module(script.name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script.name, run_name="__main__")
    return 0


def _switch_on() -> None:
    paths = [str(Path(__file__).with_name("site")), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    os.environ["_METALSAFE_PREFIX"] = sys.prefix
    _metalsafe_boot.start()
