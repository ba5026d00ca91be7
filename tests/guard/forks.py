"""Runs scripts under metalsafe on the emulator, each in a fork of one parent that has imported JAX.

That saves each the seconds of the import. It is sound because the parent never starts a backend, so it has none of
JAX's threads, and because metalsafe reads its settings only when it first needs them.
"""

import json
import multiprocessing
import os
import resource
import signal
import tempfile
import textwrap
import time
from pathlib import Path

from support.children import environment

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "metalsafe.dispatch.routing", "metalsafe.emulator.device"])


class Forked:
    """`wait` and `stop` set `returncode`, and `result` to the last line of the output, if that is JSON."""

    def __init__(self, folder, source, *, faults=None, depth="values", plugin=None, plain=False, **variables):
        self._store, self._output = folder / "store", Path(tempfile.mkdtemp(dir=folder))
        (self._output / "script.py").write_text(textwrap.dedent(source))
        (self._output / "1").touch(), (self._output / "2").touch()
        emulator = {"faults": faults, "depth": depth, "plugin": plugin}
        arguments = self._output, environment(folder, **variables), emulator, plain
        self._process = _CONTEXT.Process(target=_run, args=arguments, daemon=True)
        self._process.start()

    @property
    def stdout(self):
        return (self._output / "1").read_text()

    @property
    def stderr(self):
        return (self._output / "2").read_text()

    def wait_until(self, condition):
        while not condition():
            assert self._process.is_alive(), self.stderr
            time.sleep(0.01)

    def wait_for_mark(self, activity):
        self.wait_until(lambda: list(self._store.glob(f"**/marks/*.{activity}.*")))

    def stop(self, number):
        # JAX loses a Ctrl-C that lands in its garbage collection hook or in MLIR's imports, so people press it again.
        for _ in range(5 if number == signal.SIGINT else 1):
            os.kill(self._process.pid, number)
            self._process.join(3)
            if not self._process.is_alive():
                break
        return self.wait(60)

    def wait(self, seconds=600):
        self._process.join(seconds)
        self.returncode = self._process.exitcode
        self._process.kill()
        assert self.returncode is not None, f"it did not end\n{self.stderr}"
        last_line = self.stdout.strip().rpartition("\n")[2]
        self.result = json.loads(last_line) if last_line.startswith(("{", "[")) else None
        return self


def _run(output, variables, emulator, plain):
    import runpy

    import metalsafe
    from metalsafe.emulator import device

    for number in (1, 2):
        os.dup2(os.open(output / str(number), os.O_WRONLY), number)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores these two
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(output.parent)
    device.install(**emulator)
    if not plain:
        metalsafe.enable()
    runpy.run_path(str(output / "script.py"), run_name="__main__")
