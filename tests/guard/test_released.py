"""What the first release wrote still opens, and what is written today keeps its fields. See tests/released/."""

import json
import shutil
import warnings
from pathlib import Path

import jax
import pytest
from forks import Forked
from support.children import metalsafe_command, needs_emulator

from metalsafe.backend import findings
from metalsafe.guard import crash_marks, verdicts
from metalsafe.system.store import Store

RELEASED = Path(__file__).parents[1] / "released"
needs_its_jax = pytest.mark.skipif(jax.__version__ != "0.4.34", reason="a store belongs to one JAX")


@pytest.fixture
def store(tmp_path):
    shutil.unpack_archive(RELEASED / "store.zip", tmp_path / "store")
    (folder,) = tmp_path.glob("store/*/*")
    return Store(folder)


def moved(folder, *names, after="", **options):
    """For each program, the operations on the CPU and why. The script checks the values."""
    source = (RELEASED / "programs.py").read_text().replace("sys.argv[1:]", repr(names)) + after
    done = Forked(folder, source, METALSAFE_PLACEMENT="gpu", **options).wait()
    assert done.returncode == 0 and "goes on without" not in done.stderr, done.stderr
    return done.result


def test_every_record_of_the_store_opens(store):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = [verdicts.load(store, path.stem) for path in store.folder.glob("programs/*")]
        found, (death,) = findings.load(store), crash_marks.deaths(store)
    kinds = sorted("died" if x.died else "fault" if x.faults else "sound" if x.compared else "?" for x in loaded)
    assert kinds == ["died"] * 3 + ["fault"] * 2 + ["sound"] * 2
    assert (found.failed_rules, found.defects) == ({"count_bits_in_parallel"}, {"no_population_count"})
    assert (death.activity, death.ending.value) == ("compile", "unknown")


@needs_emulator
@needs_its_jax
def test_its_verdicts_are_found_for_the_same_programs(tmp_path, store):
    """No fault is invented here, so only the store can move anything."""
    found = moved(tmp_path, "refused", "wrong", "crashed", "crashed_repaired", "crashed_scatter", "sound")
    assert [[operation for operation, _ in found[name]] for name in ("refused", "wrong")] == [["sin"], ["cos"]]
    for name in ("crashed", "crashed_repaired", "crashed_scatter"):
        assert "an earlier process crashed" in str(found[name]), name
    assert found["sound"] == []


@needs_emulator
@needs_its_jax
def test_its_dead_mark_is_routed_round(tmp_path, store):
    (store.folder / "machine" / "crashed.json").unlink()  # so that the mark alone must do it
    ((operation, reason),) = moved(tmp_path, "marked", faults={"mps.exponent": "abort"})["marked"]
    assert operation == "exp" and "crashed" in reason


def fields(data, path=""):
    """Each path to a field, with the JSON types that it takes."""
    if isinstance(data, dict):
        return {(path, "object")}.union(*(fields(item, f"{path}.{key}") for key, item in data.items()))
    if isinstance(data, list):
        return {(path, "array")}.union(*(fields(item, f"{path}[]") for item in data))
    return {(path, {int: "number", float: "number", str: "string", bool: "boolean"}.get(type(data), "null"))}


def assert_keeps_fields(name, today):
    released = json.loads((RELEASED / name).read_text())
    now = fields(today)
    paths = {path for path, _ in now}
    assert today["version"] == released["version"]
    assert not {(path, kind) for path, kind in fields(released) - now if kind != "null" or path not in paths}


@needs_emulator
def test_the_report_keeps_its_fields(tmp_path):
    assert_keeps_fields(
        "report.json", moved(tmp_path, "split", "crashed_repaired", after="print(json.dumps(metalsafe.stats()))")
    )


@needs_emulator
def test_the_selftests_file_keeps_its_fields(tmp_path):
    assert metalsafe_command("selftest", "-k", "count_bits", cwd=tmp_path).returncode == 0
    assert_keeps_fields("selftest.json", json.loads((tmp_path / "metalsafe-selftest.json").read_text()))


@needs_emulator
def test_the_doctors_findings_keep_their_fields(tmp_path):
    today = json.loads(metalsafe_command("doctor", "--json", cwd=tmp_path).stdout)
    assert_keeps_fields("doctor.json", today)
    released = json.loads((RELEASED / "doctor.json").read_text())
    assert {row["check"] for row in released["findings"]} <= {row["check"] for row in today["findings"]}
