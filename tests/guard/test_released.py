"""What the releases wrote still opens, and what is written today keeps its fields. See tests/released/."""

import json
import shutil
import warnings
from pathlib import Path

import jax
import pytest
from forks import Forked
from support.children import metalsafe_command, needs_emulator

from metalsafe.backend import findings
from metalsafe.bridge import trial
from metalsafe.fallbacks.running import measured_rates
from metalsafe.guard import after_crash, crash_marks, migration
from metalsafe.system.store import Store

RELEASED = Path(__file__).parents[1] / "released"
needs_its_jax = pytest.mark.skipif(jax.__version__ != "0.4.34", reason="a store belongs to one JAX")


def unpacked(release, folder):
    shutil.unpack_archive(release / "store.zip", folder / "store")
    (inner,) = folder.glob("store/*/*")
    return Store(inner)


@pytest.fixture
def store(tmp_path):
    return unpacked(RELEASED, tmp_path)


@pytest.fixture
def second_store(tmp_path):
    return unpacked(RELEASED / "second", tmp_path)


def moved(folder, *names, release=RELEASED, after="", **options):
    """What that release's script prints of these programs. The script checks the values."""
    source = (release / "programs.py").read_text().replace("sys.argv[1:]", repr(names)) + after
    done = Forked(
        folder, source, **{"METALSAFE_PLACEMENT": "gpu", "METALSAFE_EMULATOR_MACHINE": "typical"} | options
    ).wait()
    assert done.returncode == 0 and "goes on without" not in done.stderr, done.stderr
    return done.result


def test_every_record_of_the_store_opens(store):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = [store.read("programs", path.stem, migration.verdict) for path in store.folder.glob("programs/*")]
        found, (death,) = findings.load(store), crash_marks.deaths(store)
    assert sorted(map(list, loaded)) == [[]] * 2 + [["died"]] * 3 + [["faults"]] * 2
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


@pytest.mark.filterwarnings("error")
def test_every_record_of_the_second_store_opens(second_store, monkeypatch):
    monkeypatch.setattr("metalsafe.emulator.clock.machine", None)  # whose rates would hide the store's

    def read(kind, parse, name="*"):
        return [second_store.read(kind, path.stem, parse) for path in second_store.folder.glob(f"{kind}/{name}.json")]

    assert sorted([*x.get("faults", ())] for x in read("programs", migration.verdict)) == [[], [1], [4]]
    assert read("suspects", migration.suspicion) == [{"activity": "compile", "ending": "crash"}]
    assert [sorted(x, key=x.get) for x in read("choices", migration.times)] == [["CPU", "GPU"]]
    assert [round(x["gpu_call"], 3) for x in read("machine", measured_rates._parse, "rates")] == [0.004]
    assert [x.programs_left for x in read("machine", after_crash._parse, "crashed")] == [19]
    assert read("bridge", trial._parse) == [trial.Verdict(None)]


@needs_emulator
@needs_its_jax
def test_the_second_stores_verdicts_and_suspect_are_found(tmp_path, second_store):
    (second_store.folder / "machine" / "crashed.json").unlink()  # so that the suspect's record alone must do it
    names = "refused", "refused_loop", "suspect", "sound"
    found = moved(tmp_path, *names, release=RELEASED / "second", faults={"mps.exponent": "abort"})
    assert [found[name][1] for name in names] == [["sin"], ["sin"], ["exp"], []]


@needs_emulator
@needs_its_jax
def test_the_second_stores_rates_and_choice_hold(tmp_path, second_store):
    """Nothing is compiled for the GPU, neither to measure it nor for a paired call."""
    after = "from metalsafe.emulator import device\nprint(json.dumps([x.platform for x in device.compilations]))"
    options = {"release": RELEASED / "second", "after": after, "METALSAFE_PLACEMENT": "fastest"}
    options["METALSAFE_EMULATOR_MACHINE"] = "nimble"  # it states no rates
    assert set(moved(tmp_path, "timed", **options)) == {"cpu"}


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
