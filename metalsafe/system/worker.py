"""A supervised child process that runs the functions of one module, so that a crash or a hang costs only the child."""

import atexit
import contextlib
import importlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple

START_SECONDS = 300  # enough for importing JAX and starting its backends on a busy machine
_OUTPUT_KEPT = 8000  # bytes
_GRACE_SECONDS = 5  # after a task's limit, for the parent to stop the child before it stops itself
_PROGRAM = "import sys; sys.path[:] = sys.argv[5:]; from metalsafe.system.worker import serve; serve(*sys.argv[1:5])"
_QUIET = {"METALSAFE": "0", "METALSAFE_REPORT": "off"}
CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS}


class WorkerError(Exception):
    """`output` is the end of what the child has printed, or the traceback of what it raised."""

    def __init__(self, text: str, output: str = "") -> None:
        super().__init__(text)
        self.output = output


class NotStarted(WorkerError):
    """The child never became ready, which says nothing of the task. The text is the cause."""


class TimedOut(WorkerError):
    """The task gave no answer in time, and the child has been stopped."""


class Raised(WorkerError):
    """The task raised an exception, whose type and message are the text. The child lives on."""


class Died(WorkerError):
    """The child ended during the task. The text is the signal's name, or the exit status."""

    def __init__(self, status: int, output: str = "") -> None:
        super().__init__(_ending(status), output)
        self.was_killed = status < 0 and -status not in CRASHES  # from outside, as when memory is short


class _Child(NamedTuple):
    process: "subprocess.Popen[bytes]"
    connection: Connection
    log: IO[bytes]


class Worker:
    """The child starts at the first question, and anew after each death. It never outlives this process.

    It imports `module`, and calls the function that `prepare` names, before any task's time begins. It has this
    process's environment and import path, with metalsafe switched off. In `environment`, None removes a variable.
    With `idle_seconds`, it kills itself after that long without a question.
    """

    def __init__(
        self,
        module: str,
        *,
        prepare: str = "",
        environment: Mapping[str, str | None] | None = None,
        start_seconds: float = START_SECONDS,
        idle_seconds: float = 0,
    ) -> None:
        self._entry, self._start_seconds, self._idle_seconds = f"{module}:{prepare}", start_seconds, idle_seconds
        self._environment = {**_QUIET, **(environment or {})}
        self._lock = threading.RLock()
        self._child: _Child | None = None
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._disown)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def ask(self, task: str, *arguments: Any, seconds: float | None = None) -> Any:
        """The result of the module's function `task`. Arguments and result are pickled."""
        request = pickle.dumps((task, arguments, seconds))
        with self._lock:
            try:
                if self._child is None or self._child.process.poll() is not None:
                    self._start()
                succeeded, answer = self._exchange(request, seconds)
            except BaseException:  # Ctrl-C too: a late answer must not be taken for the next one
                self.stop()
                raise
        if not succeeded:
            raise Raised(*answer)
        return answer

    def ask_again_if_killed(self, task: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Like `ask`, but a kill from outside, which says nothing of the task, gets one more try."""
        try:
            return self.ask(task, *arguments, seconds=seconds)
        except (Died, NotStarted) as error:
            death = error if isinstance(error, Died) else error.__cause__
            if not (isinstance(death, Died) and death.was_killed):
                raise
        return self.ask(task, *arguments, seconds=seconds)

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.process.kill()
            child.process.wait()
            child.connection.close()
            child.log.close()

    def _exchange(self, request: bytes | None, seconds: float | None) -> Any:
        assert self._child is not None
        process, connection, log = self._child
        try:
            if request is not None:
                connection.send_bytes(request)
            if connection.poll(seconds):
                return connection.recv()
        except (EOFError, OSError):
            if (status := process.wait()) != -signal.SIGALRM:
                raise Died(status, _end_of(log)) from None
        raise TimedOut(f"no answer within {seconds or 0:.3g} s", _end_of(log))

    def _start(self) -> None:
        self.stop()
        environment = {name: text for name, text in {**os.environ, **self._environment}.items() if text is not None}
        try:
            log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
            ours, theirs = socket.socketpair()
            with ours, theirs:
                arguments = [
                    str(theirs.fileno()),
                    str(os.getpid()),
                    self._entry,
                    str(self._idle_seconds),
                    *map(str, sys.path),
                ]
                # In its own session, the child does not get the terminal's Ctrl-C, which would look like a death.
                process = subprocess.Popen(
                    [sys.executable or "", "-c", _PROGRAM, *arguments],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
                self._child = _Child(process, Connection(ours.detach()), log)
        except OSError as error:
            raise NotStarted(str(error)) from error
        try:
            self._exchange(None, self._start_seconds)
        except Died as died:
            last_line = died.output.strip().rpartition("\n")[2]
            cause = last_line if process.returncode > 0 and last_line else f"it ended with {died} as it started"
            raise NotStarted(cause, died.output) from died
        except TimedOut as late:
            raise NotStarted(f"it gave {late} of its start", late.output) from late

    def _disown(self) -> None:
        self._lock, self._child = threading.RLock(), None


def _end_of(log: IO[bytes]) -> str:
    size = os.fstat(log.fileno()).st_size
    return os.pread(log.fileno(), _OUTPUT_KEPT, max(size - _OUTPUT_KEPT, 0)).decode(errors="replace")


def _ending(status: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(-status).name
    return f"exit status {status}"


def serve(descriptor: str, parent: str, entry: str, idle_seconds: str) -> None:
    """The child's side."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashing is its job
    os.set_inheritable(int(descriptor), False)  # or a process that it starts would hide its death
    threading.Thread(target=_end_with_parent, args=(int(parent),), daemon=True).start()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    name, _, prepare = entry.partition(":")
    module = importlib.import_module(name)
    if prepare:
        getattr(module, prepare)()
    connection = Connection(int(descriptor))
    connection.send("ready")
    while True:
        if not connection.poll(float(idle_seconds) or None):
            os.kill(os.getpid(), signal.SIGKILL)  # a question that comes just now then sees a kill, and no crash
        try:
            task, arguments, seconds = connection.recv()
        except EOFError:
            return
        # This ends even a hang that keeps the interpreter's lock, after the parent has been killed.
        signal.setitimer(signal.ITIMER_REAL, 0 if seconds is None else seconds + _GRACE_SECONDS)
        try:
            answer = pickle.dumps((True, getattr(module, task)(*arguments)))
        except Exception as error:
            answer = pickle.dumps((False, (f"{type(error).__name__}: {error}", traceback.format_exc())))
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send_bytes(answer)
        del arguments, answer  # they may be large, and the next question far off


def _end_with_parent(parent: int) -> None:
    """A busy child would not notice the end of its input."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)
