"""A long-lived child process that compiles and runs modules, so that a crash or a hang costs only the child."""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

from metalsafe.errors import first_line

START_SECONDS = 300  # for importing JAX and starting its backends
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from metalsafe.guard.probe_child import serve; serve(int(sys.argv[1]))"
)


class Failure(Exception):
    """The plugin refused the module, crashed or hung. The text completes "jax-metal ..."."""


class Unavailable(Exception):
    """The child cannot do its work, which says nothing of the module."""


class Probe:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._disown)

    def ask(self, platform: str, module: str, arguments: Sequence[Any] | None, seconds: float | None) -> list[Any]:
        """Compiles a StableHLO module, and unless `arguments` is None gives its results for them."""
        with self._lock:
            try:
                kind, answer = self._exchange((platform, module, arguments), seconds)
            except BaseException:  # Ctrl-C too: a late answer must not be taken for the next one
                self.stop()
                raise
        if kind == "refused":
            raise Failure(refusal_text(answer))
        if kind == "broken":
            raise Unavailable(answer)
        return answer

    def _exchange(self, request: Any, seconds: float | None) -> Any:
        if self._child is None or self._child[0].poll() is not None:
            self._start()
        assert self._child is not None
        process, connection, _ = self._child
        try:
            connection.send_bytes(pickle.dumps(request, protocol=4))
            if not connection.poll(seconds):
                raise Failure(f"gave no answer within {seconds:.0f} s (METALSAFE_PROBE_TIMEOUT sets the limit)")
            return connection.recv()
        except (EOFError, OSError):
            raise Failure(f"crashed ({_ending(process.wait())})") from None

    def _start(self) -> None:
        self.stop()
        ours, theirs = socket.socketpair()
        environment = os.environ | {"METALSAFE": "0", "METALSAFE_REPORT": "off"}
        try:
            log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
            # In its own session, the child does not get the terminal's Ctrl-C, which would look like a crash.
            process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            ours.close()
            raise Unavailable(str(error)) from error
        finally:
            theirs.close()
        self._child = process, (connection := Connection(ours.detach())), log
        try:
            if connection.poll(START_SECONDS) and connection.recv() == "ready":
                return
        except (EOFError, OSError):
            pass
        log.seek(0)
        raise Unavailable((log.read().decode(errors="replace").strip().splitlines() or ["it did not start"])[-1])

    def stop(self) -> None:
        if self._child is not None:
            (process, connection, log), self._child = self._child, None
            process.kill()
            process.wait()
            connection.close()
            log.close()

    def _disown(self) -> None:
        self._lock, self._child = threading.Lock(), None


def refusal_text(error: Any) -> str:
    return f"refused it with {first_line(error)!r}"


def _ending(status: int) -> str:
    return signal.Signals(-status).name if status < 0 else f"exit status {status}"


PROBE = Probe()
