"""Keeps Ctrl-C and the user's signal handlers prompt during a long call into JAX.

Python runs handlers only in the main thread, and only between its own instructions. So another thread makes the call.
"""

import atexit
import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from metalsafe.compat.threads import current_options, under_options

T = TypeVar("T")
Jobs = queue.SimpleQueue[Callable[[], None]]
_WAKE_SECONDS = 0.1  # a signal that the system gave to another thread does not end a wait
_GRACE_SECONDS = 1.0
_abandoned: list[futures.Future[Any]] = []


def interruptibly(call: Callable[[], T]) -> T:
    with caller() as make:
        return make(call)


@contextlib.contextmanager
def caller() -> Iterator[Callable[[Callable[[], T]], T]]:
    """Starts the thread, and gives the function that has it make one call. An executor's would hold up the exit."""
    jobs: Jobs = queue.SimpleQueue()
    try:
        yield functools.partial(_wait_for, jobs) if _start(jobs) else lambda call: call()
    finally:
        jobs.put(lambda: None)  # ends a thread that got no call


def _start(jobs: Jobs) -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    try:
        threading.Thread(target=lambda: jobs.get()(), name="metalsafe", daemon=True).start()
    except RuntimeError:  # no new thread is to be had, as when Python is exiting
        return False
    return True


def _wait_for(jobs: Jobs, call: Callable[[], T]) -> T:
    """JAX cannot cancel a call, so after an interruption it goes on unseen until it ends or the process does."""
    options, future = current_options(), futures.Future[list[T]]()

    def work() -> None:
        try:
            with under_options(options):
                future.set_result([call()])
        except BaseException as error:
            future.set_exception(error)

    try:
        jobs.put(functools.partial(contextvars.copy_context().run, work))
        while not futures.wait([future], _WAKE_SECONDS).done:
            pass
    except BaseException:
        _abandoned[:] = [future]
        raise
    return future.result().pop()  # so that the thread, which may linger, holds no array


@atexit.register
def _let_a_short_call_end() -> None:
    """A thread that comes back from C++ while Python is being torn down aborts the process."""
    futures.wait(_abandoned, _GRACE_SECONDS)
