"""Starts arm64 Pythons that see Apple's plugin as a Mac's Python does, and the evaluator that serves them."""

import contextlib
import dataclasses
import json
import os
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import _metalsafe_boot
from metalsafe.system.worker import Worker, WorkerError

from .. import build, settings
from ..errors import EmulatorError
from . import provision

HOST_GAP = 70  # the exit status of a process that has met a gap in the emulator; see host/macho.h


@dataclasses.dataclass(frozen=True)
class Session:
    python: Path
    variables: dict[str, str]  # what that Python needs in its environment
    jax: str
    _evaluator: Worker

    def run(self, arguments: Sequence[str]) -> int:
        """Runs that Python on this terminal. Gives its exit status, or minus the signal that killed it."""
        with subprocess.Popen([self.python, *arguments], env=os.environ | self.variables) as process:
            handlers = {
                signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # the terminal sends it to both
                signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
            }
            try:
                return process.wait()
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)

    def counts(self) -> tuple[int, int]:
        """How many different programs have run on the GPU, in all processes, and how many runs that was."""
        return self._evaluator.ask("counts")


@contextlib.contextmanager
def start(chosen: settings.Settings, extras: Sequence[str] = ()) -> Iterator[Session]:
    """Sets up what is missing. `extras` are more packages for arm64, or other versions, as in "jax==0.5.0"."""
    versions = provision.versions(extras)
    python = provision.python()
    guest = {"macos": chosen.macos_text, "arm64": list(map(str, provision.packages(versions))), **_native_paths()}
    # The evaluator is plain CPU JAX, whatever the script is told.
    plain = dict.fromkeys(name for name in os.environ if name.startswith(("JAX_", "XLA_")))
    environment = {**plain, **settings.variables(chosen), "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as folder, Worker(f"{__package__}.evaluator", environment=environment) as worker:
        socket = os.path.join(folder, "evaluator")
        try:
            worker.ask("listen", socket, chosen)
        except WorkerError as error:
            raise EmulatorError(f"the evaluator of MPS programs did not start: {error}") from error
        variables = settings.variables(chosen) | {
            "METALSAFE_EMULATOR_GUEST": json.dumps(guest),
            "METALSAFE_EMULATOR_LIBRARY": str(build.PLUGIN),
            "METALSAFE_EMULATOR_SOCKET": socket,
        }
        yield Session(python, variables, versions["jax"], worker)


def _native_paths() -> dict[str, list[str]]:
    """Where the caller imports from, but for its standard library and its script's folder."""
    library = Path(sysconfig.get_path("stdlib"))
    standard = {library, library / "lib-dynload"}
    ours = [Path(__file__).parents[3], Path(_metalsafe_boot.__file__).parent]
    folders = [path for path in [*map(Path, sys.path[1:]), *ours] if path.is_dir() and path not in standard]
    sites = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return {"native": list(dict.fromkeys(str(path.absolute()) for path in folders)), "sites": sites}
