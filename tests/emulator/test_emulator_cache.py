"""What the emulator keeps on disk: a bounded number of verdicts, and only wheels that were checked."""

import hashlib
import os

import pytest

from metalsafe.emulator import EmulatorError, build, cache, wheels

BLOCK = 4096


@pytest.fixture(autouse=True)
def _small_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "CACHE", tmp_path)
    monkeypatch.setattr(cache, "LIMIT_BYTES", 64 * BLOCK)


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def put(path, seconds):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"old")
    os.utime(path, (seconds, seconds))
    return path


def kept(folder):
    return {path.name for path in folder.glob("verdicts/??/*")}


def test_it_never_outgrows_its_limit_and_keeps_what_is_in_use(tmp_path):
    for number in range(200):
        cache.keep(key(number), b"verdict")
        os.utime(next(tmp_path.glob(f"verdicts/??/{key(number)}")), (number, number))
        assert cache.read(key(0)) == b"verdict"
        assert len(kept(tmp_path)) <= 64
    assert kept(tmp_path) >= {key(number) for number in range(150, 200)}
    with pytest.raises(OSError):
        cache.read(key(1))


def test_a_cache_that_was_never_pruned_is_at_the_first_write_and_other_files_stay(tmp_path):
    for number in range(100):
        put(tmp_path / "verdicts" / key(number)[:2] / key(number), number)
    names = ["plugin.dylib", f"host-{build.HOST_VERSION}", "host-notes.txt", "verdicts/notes.txt"]
    others = [put(tmp_path / name, 0) for name in names]
    old_host = put(tmp_path / "host-0123456789ab", 0)
    cache.keep(key("new"), b"verdict")
    assert kept(tmp_path) == {key("new"), *map(key, range(41, 100))}
    assert all(path.exists() for path in others) and not old_host.exists()


def test_one_huge_verdict_does_not_push_out_the_rest(tmp_path):
    cache.keep(key(0), b"verdict")
    cache.keep(key(1), bytes(63 * BLOCK))
    assert kept(tmp_path) == {key(0)}


def test_a_wheel_that_is_not_the_published_one_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    def download(_, command):
        (command[command.index("-d") + 1] / "jax_mps.whl").write_bytes(b"something else")

    monkeypatch.setattr(build, "run", download)
    monkeypatch.setattr(wheels, "accepts_this_jax", lambda _: True)
    with pytest.raises(EmulatorError, match="checksum differs"):
        wheels.python_side("jax-mps")
    assert [path.name for path in (tmp_path / "distributions").iterdir()] == ["lock"]
