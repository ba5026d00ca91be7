"""Keeps Ctrl-C and the user's signal handlers prompt during a long call into JAX.

Python runs handlers only in the main thread, and only between its own instructions. So another thread makes the call.
"""

import atexit
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from metalsafe.compat.threads import current_options, under_options
from metalsafe.guard.signals import stops_elsewhere

T = TypeVar("T")
Jobs = queue.SimpleQueue[Callable[[], None]]
_WAKE_SECONDS = 0.1  # a signal that the system gave to another thread does not end a wait
_GRACE_SECONDS = 1.0
_idle: list[Jobs] = []  # of the thread that waits for a call, if there is one. An executor's would hold up the exit.
_abandoned: list[futures.Future[Any]] = []
os.register_at_fork(after_in_child=_idle.clear)


def prepare() -> bool:
    """Starts the thread. Do that before marking: meanwhile a stop goes to one of XLA's threads, which cannot write."""
    if threading.current_thread() is not threading.main_thread():
        return False
    if not _idle:
        try:
            threading.Thread(target=_serve, args=(jobs := Jobs(),), name="metalsafe", daemon=True).start()
        except RuntimeError:  # no new thread is to be had, as when Python is exiting
            return False
        _idle.append(jobs)
    return True


def _serve(jobs: Jobs) -> None:
    with stops_elsewhere():
        while True:
            jobs.get()()


def interruptibly(call: Callable[[], T]) -> T:
    """JAX cannot cancel a call, so after an interruption it goes on unseen until it ends or the process does.

    The threads that XLA starts in it take no stops, so it must run none of the user's code.
    """
    if not prepare():
        with stops_elsewhere():
            return call()
    options, context, future, jobs = (
        current_options(),
        contextvars.copy_context(),
        futures.Future[list[T]](),
        _idle.pop(),
    )

    def work() -> None:
        try:
            with under_options(options):
                results = [context.run(call)]
            future.set_result(results)
        except BaseException as error:
            future.set_exception(error)

    try:
        jobs.put(work)
        while not futures.wait([future], _WAKE_SECONDS).done:
            pass
    except BaseException:
        _abandoned[:] = [future]
        raise
    _idle.append(jobs)
    return future.result().pop()  # so that the thread holds no array


@atexit.register
def _let_a_short_call_end() -> None:
    """A thread that comes back from C++ while Python is being torn down aborts the process."""
    futures.wait(_abandoned, _GRACE_SECONDS)
