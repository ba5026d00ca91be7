"""The guard's store is versioned, bounded, atomic, and never in the way."""

import concurrent.futures
import errno
import json
import os
import pathlib
import signal
import warnings

import pytest
from support.children import python

from metalsafe.backend import findings
from metalsafe.guard import crash_marks, history, migration
from metalsafe.settings import Settings
from metalsafe.system import store

pytestmark = pytest.mark.engine
FAULTS = {2: "refused", 5: "refused", 7: "crashed"}
RECORD = history.Record(faults=FAULTS)
OPEN = "from pathlib import Path; from metalsafe.system.store import Store; store = Store(Path('root/folder'))\n"


@pytest.fixture
def kept(tmp_path):
    return store.Store(tmp_path / "root" / "folder")


def test_the_records_of_version_1_are_read(kept):
    """These texts stand for what users have on disk, so they never change."""
    program = '{"version": 1, "faults": [{"reason": "refused", "operations": [2, 5]}], "died": null, "compared": false}'
    machine = '{"version": 1, "failed_rules": ["a"], "defects": ["b"], "figures": {"crossing": 0.001}}'
    kept.write_text("programs", "p.json", program), kept.write_text("machine", "selftest.json", machine)
    assert kept.read("programs", "p", migration.verdict) == {"faults": {2: "refused", 5: "refused"}}
    found = findings.load(kept)
    assert (found.failed_rules, found.defects, found.machine.crossing) == ({"a"}, {"b"}, 0.001)


def test_each_combination_of_versions_has_its_own_folder(tmp_path, monkeypatch):
    folders = set()
    for plugin, macos in [("jax-metal", "14.5"), ("jax-metal", "15.1"), ("jax-mps", "15.1")]:
        monkeypatch.setattr("platform.mac_ver", lambda macos=macos: (macos, (), ""))
        folders.add(store.open_store(plugin, Settings(cache_dir=tmp_path)).folder)
    assert len(folders) == 3


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\x80\x04\xff pickle",
        b"[]",
        b"[" * 100_000,
        b'{"version": 2, "faults": []}',
        b'{"version": 1}',
        *(
            json.dumps({"version": 1, **vars(RECORD), name: value}).encode()
            for name, value in [("faults", {"x": 1}), ("died", "maybe"), ("checked", "today"), ("spent", -1)]
        ),
    ],
    ids=range(10),
)
def test_a_corrupt_or_foreign_record_gives_one_warning(kept, content):
    history.update(kept, "p", faults=FAULTS)
    (kept.folder / "history" / "p.json").write_bytes(content)
    with pytest.warns(RuntimeWarning, match="metalsafe forget") as caught:
        assert [history.read(kept, "p") for _ in range(3)] == [None] * 3
    assert len(caught) == 1
    assert history.update(kept, "p", faults=FAULTS) == history.read(kept, "p") == RECORD


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS], ids=["full disk", "read-only"])
def test_a_failed_write_loses_nothing_and_gives_one_warning(kept, monkeypatch, number):
    history.update(kept, "p", faults=FAULTS)

    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    def open_failing(path, mode, **options):
        if mode == "w":
            pathlib.Path(path).write_text('{"version')
            fail()
        return open(path, mode, **options)

    monkeypatch.setattr("metalsafe.system.store.open", open_failing, raising=False)
    monkeypatch.setattr("os.open", fail)
    with pytest.warns(RuntimeWarning, match=os.strerror(number)) as caught, crash_marks.marked(kept, "p", "run"):
        history.update(kept, "p", device="CPU")
    monkeypatch.undo()
    assert not history.is_saved(kept, "p") and history.read(kept, "p").device == "CPU"  # for this process
    history._unsaved.clear()
    assert len(caught) == 1
    assert history.read(kept, "p") == RECORD
    assert os.listdir(kept.folder / "history") == ["p.json"]


def test_a_kill_in_mid_write_leaves_the_old_record(kept, tmp_path):
    history.update(kept, "p", faults=FAULTS)
    code = """import os, metalsafe.system.store
def die(path, *_, **__):
    Path(path).write_text('{"version')
    os.kill(os.getpid(), 9)
metalsafe.system.store.open = die
store.write("history", "p", {})"""
    assert python("-c", OPEN + code, cwd=tmp_path).returncode == -signal.SIGKILL
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert history.read(kept, "p") == RECORD


def test_two_processes_at_once(tmp_path):
    code = """from metalsafe.guard import crash_marks
for number in range(300):
    with crash_marks.marked(store, "p", "run"):
        assert store.write("programs", "p", {"items": [number] * 2000})
        assert len(set(store.read("programs", "p", lambda record: record["items"]))) == 1
    assert not crash_marks.deaths(store)"""
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: python("-W", "error", "-c", OPEN + code, cwd=tmp_path), range(2)))
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 2


@pytest.mark.parametrize(
    ("ending", "seen"),
    [
        ("os.abort()", "crash"),
        ("import ctypes; ctypes.string_at(8)", "crash"),
        ("os.kill(os.getpid(), 5)", "crash"),  # SIGTRAP, which a trap raises on arm64
        ("os.kill(os.getpid(), 15)", "stop"),
        ("os.kill(os.getpid(), 1)", "stop"),
        ("os.kill(os.getpid(), 9)", "unknown"),
        ("os._exit(1)", "unknown"),
        ("os.fork() or os.kill(os.getpid(), 15); os.wait(); os.abort()", "crash"),
        ("1 / 0", None),
        ("sys.exit(3)", None),
        ("daemon", None),
    ],
)
def test_only_a_death_leaves_a_mark_which_says_how_it_came(kept, tmp_path, ending, seen):
    code = f"""import os, sys, threading, time
from metalsafe.guard import crash_marks
inside = threading.Event()
def work():
    with crash_marks.marked(store, "p", "run"):
        {"inside.set(); time.sleep(99)" if ending == "daemon" else ending}
{"threading.Thread(target=work, daemon=True).start(); inside.wait()" if ending == "daemon" else "work()"}"""
    python("-c", OPEN + code, cwd=tmp_path)
    deaths = crash_marks.deaths(kept)
    assert [(x.program, x.activity, x.ending.value) for x in deaths] == [("p", "run", seen)] * bool(seen)
    for death in deaths:
        crash_marks.bury(death)
    assert os.listdir(kept.folder / "marks") == []


def test_the_users_signal_handlers_stay(tmp_path):
    """One is there before the mark, one comes while it is held, and the user's own faulthandler keeps its file."""
    code = """import faulthandler, os, signal
from metalsafe.guard import crash_marks
say = lambda number, _: print(number, flush=True)
signal.signal(signal.SIGHUP, say)
faulthandler.enable()
with crash_marks.marked(store, "p", "run"):
    signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGTERM, say)
signal.raise_signal(signal.SIGHUP), signal.raise_signal(signal.SIGTERM)
os.abort()"""
    done = python("-c", OPEN + code, cwd=tmp_path)
    assert done.stdout.split() == ["1", "1", "15"] and "Fatal Python error" in done.stderr


def test_it_is_bounded(kept, monkeypatch):
    monkeypatch.setattr(store, "MOST_RECORDS", 5)
    for number in range(12):
        store.Store(kept.folder).write("programs", f"p{number}", {})
        os.utime(kept.folder / "programs" / f"p{number}.json", (number, number))
    assert sorted(os.listdir(kept.folder / "programs")) == sorted(f"p{number}.json" for number in range(7, 12))
    for number in range(12):
        store.Store(kept.folder.with_name(f"other{number}")).write("programs", "p", {})
    assert len(os.listdir(kept.folder.parent)) == store.MOST_FOLDERS


def test_forget_leaves_the_users_other_files(tmp_path):
    settings = Settings(cache_dir=tmp_path)
    (tmp_path / "thesis.json").write_text("{}")
    history.update(store.open_store("jax-metal", settings), "p", faults=FAULTS)
    assert (store.forget(settings), store.forget(settings)) == (1, 0)
    assert os.listdir(tmp_path) == ["thesis.json"]
    assert json.loads((tmp_path / "thesis.json").read_text()) == {}
