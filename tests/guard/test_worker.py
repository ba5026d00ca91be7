"""The supervisor of child processes."""

import os
import signal
import subprocess
import sys

import pytest

from metalsafe.system.worker import Died, NotStarted, Raised, TimedOut, Worker


def test_a_child_answers_and_lives_through_an_exception():
    with Worker("os", environment={"ADDED": "yes", "PATH": None}) as child:
        first = child.ask("getpid")
        with pytest.raises(Raised, match="FileNotFoundError"):
            child.ask("stat", "/no/such/file")
        assert child.ask("getpid") == first != os.getpid()
        assert [child.ask("getenv", name) for name in ("ADDED", "PATH", "METALSAFE")] == ["yes", None, "0"]
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)


@pytest.mark.parametrize(("how", "was_killed"), [(signal.SIGSEGV, False), (signal.SIGKILL, True)])
def test_a_death_is_named_and_the_child_starts_anew(how, was_killed):
    with Worker("os") as child:
        first = child.ask("getpid")
        child.ask("write", 2, b"last words")
        with pytest.raises(Died, match=how.name) as caught:
            child.ask("kill", first, how)
        assert (caught.value.was_killed, caught.value.output) == (was_killed, "last words")
        assert child.ask("getpid") != first


def test_a_late_answer_is_not_taken_for_the_next():
    with Worker("builtins") as child:
        with pytest.raises(TimedOut, match=r"0\.1 s"):
            child.ask("exec", "import time; time.sleep(60)", seconds=0.1)
        assert child.ask("abs", -3) == 3


def test_a_failed_start_gives_its_cause(monkeypatch):
    with pytest.raises(NotStarted, match="No module named 'nowhere'"):
        Worker("nowhere").ask("anything")
    with pytest.raises(NotStarted, match="SIGABRT"):
        Worker("os", prepare="abort").ask("getpid")
    with pytest.raises(NotStarted, match="no answer"):
        Worker("signal", prepare="pause", start_seconds=0.3).ask("pause")
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(NotStarted, match="/no/such/python"):
        Worker("os").ask("getpid")


def test_a_busy_child_ends_with_its_killed_parent(tmp_path):
    """The child holds a FIFO open, so the end of the file here is the end of the child."""
    os.mkfifo(tmp_path / "fifo")
    task = f"import time; fifo = open({str(tmp_path / 'fifo')!r}, 'w'); time.sleep(60)"
    task += "; print('woke', file=fifo, flush=True)"
    code = f"from metalsafe.system.worker import Worker; Worker('builtins').ask('exec', {task!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as parent, open(tmp_path / "fifo") as fifo:
        parent.kill()
        parent.wait()
        assert fifo.read() == "", "it slept to the end"
