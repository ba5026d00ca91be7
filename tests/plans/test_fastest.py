"""placement=fastest as a user meets it, on invented machines whose time is virtual, so that nothing here is timed."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import metalsafe_command, needs_emulator, python, write_script
from support.compare import CPU, GPU, assert_same, plan_of

import metalsafe
from metalsafe.backend import hardware
from metalsafe.backend.rates import default_machine
from metalsafe.compat.arrays import placement_of
from metalsafe.dispatch import hook
from metalsafe.fallbacks.running import calibration
from metalsafe.rewrites.samples import floats

pytestmark = pytest.mark.engine
LARGE = jax.ShapeDtypeStruct((2048, 2048), np.float32)
SCRIPT = """
    import hashlib, json, sys
    from metalsafe.emulator import clock, device

    device.install(depth="nothing")
    clock.install(clock.MACHINES[sys.argv[1]], virtual=True)
    import jax, jax.numpy as jnp, numpy as np, metalsafe

    from metalsafe.compat.arrays import placement_of

    metalsafe.enable()

    def steps(side, count):
        step, x = jax.jit(lambda x, m: jnp.sin(x @ m)), np.full((side, side), 0.01, np.float32)
        states = [x]
        for _ in range(count):
            states.append(step(states[-1], x))
        assert len({frozenset(state.devices()) for state in states[1:]}) == 1, "the device changed between calls"
        return states[-1]

    def loop(side, trips):
        x = np.full((side, side), 0.01, np.float32)
        return jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: jnp.cos(y @ x), x))(x, trips)

    found = {}
    for name, program in dict(
        small_steps=lambda: steps(4, 20), close_steps=lambda: steps(160, 100), large_steps=lambda: steps(400, 5),
        small_loop=lambda: loop(4, 300), close_loop=lambda: loop(128, 300), large_loop=lambda: loop(400, 10),
    ).items():
        result = program()
        bits = hashlib.md5(np.asarray(result)).hexdigest()
        found[name] = [result.devices() == {jax.devices("cpu")[0]}, placement_of(result)[1], bits]
    print(json.dumps({"results": found, "compiled": len(device.compilations), **metalsafe.stats()}))
"""


def run(folder, machine):
    """Under the default settings, with warnings as errors."""
    done = python("-W", "error", write_script(folder, SCRIPT), machine, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def stored(folder):
    records = {path: json.loads(path.read_text()) for path in folder.glob("store/**/*.json")}
    return {path: record.get("figures") or record["device"] for path, record in records.items()}


@needs_emulator
@pytest.mark.slow
def test_a_first_call_chooses_and_later_runs_repeat_its_bits(tmp_path):
    first, after_first = run(tmp_path, "slow_to_start"), stored(tmp_path)
    on_cpu = {name for name, (is_on_cpu, _, _) in first["results"].items() if is_on_cpu}
    assert on_cpu >= {"small_steps", "small_loop"} and not on_cpu & {"large_steps", "large_loop"}
    assert not any(committed for _, committed, _ in first["results"].values())
    assert first["fallbacks"] == [] and [choice["basis"] for choice in first["choices"]].count("estimated") == 1
    second = run(tmp_path, "strong_cpu")  # as if the machine had changed
    assert stored(tmp_path) == after_first and second["results"] == first["results"]
    assert second["compiled"] == second["programs"] == 6
    assert metalsafe_command("forget", cwd=tmp_path).returncode == 0 and not stored(tmp_path)


@needs_emulator
def test_the_measured_rates_are_the_machines(tmp_path):
    assert all(is_on_cpu for is_on_cpu, _, _ in run(tmp_path, "strong_cpu")["results"].values())
    (figures,) = [figures for path, figures in stored(tmp_path).items() if path.name == "rates.json"]
    truth = {"gpu_call": 3e-3, "gpu_trip": 2e-3, "gpu_operation": 4e-5, "gpu_flops": 2e9, "gpu_bandwidth": 8 * 4e8}
    truth |= {"cpu_call": 4e-4, "cpu_trip": 2e-4, "cpu_operation": 1e-5, "cpu_flops": 8e9, "cpu_bandwidth": 8 * 5e7}
    assert {name: figures[name] for name in truth} == pytest.approx(truth, rel=0.1)


class Invented:
    """Stands in for the measuring, and counts how often that is done."""

    count, slowdown = 0, 1

    def __init__(self, target):
        Invented.count += 1
        gpu, cpu = target.machine.gpu, target.machine.cpu
        self.figures = {f"gpu_{name}": figure for name, figure in vars(gpu).items()}
        self.figures |= {f"cpu_{name}": figure for name, figure in vars(cpu).items()}
        self.figures["gpu_flops"] /= self.slowdown


@pytest.fixture
def fastest(tmp_path, monkeypatch):
    """On a machine that has exactly the default rates."""
    monkeypatch.setattr("metalsafe.emulator.clock.machine", None)  # whose rates would need no measuring
    monkeypatch.setattr(calibration, "Calibration", Invented)
    monkeypatch.setattr(Invented, "count", 0)
    with metalsafe.configure(placement="fastest", cache_dir=tmp_path):
        yield


def long_and_small(x):
    return lax.scan(lambda c, _: (jnp.sin(c), None), x, length=1_000_000)[0]


def test_explain_gives_the_choice_with_the_times_of_the_whole_program(fastest):
    report = metalsafe.explain(long_and_small)(floats(3))
    (choice,) = report.to_dict()["choices"]
    assert (choice["device"], choice["basis"], report.to_dict()["fallbacks"]) == ("CPU", "estimated", [])
    assert choice["seconds"]["GPU"] > 100 * choice["seconds"]["CPU"] > 1
    assert "estimated" in str(report) and "faster on the CPU" in str(report)
    assert plan_of(lambda x: x @ x, LARGE) == ["GPU"]


def test_a_small_loop_leaves_a_heavy_program(fastest):
    assert plan_of(lambda x: long_and_small((x @ x @ x @ x)[0, :3]), LARGE) == ["GPU", "CPU"]


def test_what_the_gpu_cannot_do_is_still_a_fallback(fastest):
    assert [warning.operation for warning in assert_same(jnp.linalg.eigvals, np.diag(floats(3)))] == ["eig"]


@pytest.mark.parametrize("settings", [{"fallback": "error"}, {"placement": "gpu"}])
def test_nothing_moves_for_speed_where_the_user_forbids_it(fastest, settings):
    with metalsafe.configure(**settings):
        assert plan_of(long_and_small, floats(3)) == ["GPU"]


@needs_emulator
def test_auto_means_fastest_on_a_real_gpu_only(fastest, monkeypatch):
    monkeypatch.setattr("metalsafe.system.clock.virtual", None)
    with metalsafe.configure(placement="auto"):
        assert plan_of(long_and_small, floats(3)) == ["GPU"]
    monkeypatch.setattr(hardware, "is_stand_in", lambda _: False)
    with metalsafe.configure(placement="auto"):
        assert plan_of(long_and_small, floats(3)) == ["CPU"]


def test_a_chain_of_small_calls_leaves_the_gpu_and_python(fastest, monkeypatch):
    function = metalsafe.jit(lambda x: x * 0.5 + 1)
    x = function(function(jax.device_put(floats(8))))
    assert x.devices() == {CPU} and not placement_of(x)[1]
    monkeypatch.setattr("metalsafe.dispatch.devices.wish", None)  # any call that reaches Python fails
    assert function(function(x)).devices() == {CPU}


def test_a_settled_gpu_program_leaves_python(fastest, monkeypatch):
    monkeypatch.setattr(Invented, "slowdown", 1e-3)
    monkeypatch.setattr("metalsafe.guard.lifecycle.faster_side", lambda *_: "GPU")
    monkeypatch.setattr("metalsafe.guard.schedule._TIMER.call_later", lambda *_: True)
    function, x = metalsafe.jit(lambda x: x @ x), jax.device_put(np.eye(1200, dtype=np.float32))
    for _ in range(3):
        x = function(x)
    monkeypatch.setattr("metalsafe.dispatch.devices.wish", None)
    assert function(x).devices() == {GPU}


def test_light_work_that_does_not_round_stays_where_the_array_is(fastest):
    function, host = metalsafe.jit(lambda x: x[0]), np.zeros((4096, 4096), np.float32)
    assert function(jax.device_put(host)).devices() == {GPU}
    assert function(host).devices() == {CPU}


def test_a_program_that_rounds_keeps_its_device_wherever_its_arguments_are(fastest):
    def function(x):
        return jnp.sin(x[0])

    host = np.zeros((4096, 4096), np.float32)
    devices = [metalsafe.jit(function)(x).devices() for x in (host, jax.device_put(host))]
    hook.forget_programs()  # as a later run would
    assert devices == [metalsafe.jit(function)(jax.device_put(host)).devices()] * 2


def test_measuring_survives_a_filter_that_raises_warnings(fastest, monkeypatch):
    def warning(target):
        warnings.warn("of no concern to the user", stacklevel=1)
        return Invented(target)

    monkeypatch.setattr(calibration, "Calibration", warning)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert plan_of(long_and_small, floats(3)) == ["CPU"] and Invented.count == 1


@needs_emulator
def test_what_the_guard_has_moved_is_reported_and_placed_as_on_the_cpu(fastest, monkeypatch):
    from metalsafe.emulator import unknown

    def at_fault(x):
        return jnp.cos(x @ x)

    x, before = np.eye(1000, dtype=np.float32), metalsafe.stats()
    monkeypatch.setattr("metalsafe.guard.lifecycle.faster_side", lambda *_: "GPU")
    monkeypatch.setattr("metalsafe.guard.reproducer.save", lambda *_: None)
    with unknown.corrupted(matmul=lambda y, *_: y * 2), pytest.warns(metalsafe.FallbackWarning, match="dot_general"):
        assert metalsafe.jit(at_fault)(x).devices() == {CPU}
    after = metalsafe.stats()
    assert [after[name] - before[name] for name in ("gpu_programs", "cpu_programs", "gpu_segments")] == [0, 1, 0]
    assert {choice["device"] for choice in after["choices"] if choice["name"] == "at_fault"} == {"CPU"}
    assert [choice["device"] for choice in metalsafe.explain(at_fault)(x).to_dict()["choices"]] == ["CPU"]


def test_a_gpu_that_cannot_be_measured_gets_a_warning_and_the_defaults(fastest, monkeypatch):
    monkeypatch.setattr(calibration, "Calibration", lambda _: 1 / 0)
    with pytest.warns(RuntimeWarning, match="cannot measure the GPU"):
        assert plan_of(long_and_small, floats(3)) == ["CPU"]


def test_the_defaults_follow_the_published_timings(typical):
    assert default_machine("jax-graft").gpu.trip == 4e-6
    assert metalsafe.explain(jnp.linalg.cholesky)(jax.ShapeDtypeStruct((4096, 4096), np.float32)).gpu_share < 0.01


@pytest.mark.filterwarnings("error")
def test_a_move_for_speed_is_no_fallback(typical):
    def function(x):
        return abs(jnp.fft.fft(x))

    assert assert_same(function, floats(8)) == []
    (choice,) = metalsafe.explain(function)(floats(8)).to_dict()["choices"]
    assert choice["device"] == "CPU" and choice["seconds"]["CPU"] < choice["seconds"]["GPU"]


def test_no_work_is_no_share_on_the_gpu(tmp_path):
    assert python("-c", "import metalsafe; print(metalsafe.stats()['gpu_share'])", cwd=tmp_path).stdout == "0.0\n"


def test_an_argument_on_the_other_device_is_kept_and_its_copy_goes_with_it(fastest, monkeypatch):
    monkeypatch.setattr(Invented, "slowdown", 1e-3)
    monkeypatch.setattr("metalsafe.guard.lifecycle.faster_side", lambda *_: "GPU")
    monkeypatch.setattr("metalsafe.guard.schedule._TIMER.call_later", lambda *_: True)
    with jax.default_device(CPU):
        weights = jax.device_put(np.eye(1200, 1201, dtype=np.float32))

    def copies():
        return {id(array) for array in GPU.client.live_arrays() if array.shape == (1200, 1201)}

    function, x = metalsafe.jit(lambda x, weights: x @ weights @ weights.T), np.ones((1200, 1200), np.float32)
    x, first = function(function(x, weights), weights), copies()  # a copy is kept once it is needed again
    for _ in range(3):
        x = function(x, weights)
    assert x.devices() == {GPU} and np.asarray(x).min() == 1 and copies() == first != set()
    del weights
    assert not copies()


@needs_emulator
def test_a_sampler_that_favours_the_cpu_is_not_driven_from_the_host(tmp_path):
    script = """
        from metalsafe.emulator import clock, device

        device.install(depth="nothing")
        clock.install(clock.MACHINES["slow_to_start"], virtual=True)
        import jax, jax.numpy as jnp, numpy as np, metalsafe

        def draw(x, _):
            step = lambda s: (s[0] + 1, jnp.sin(s[1] + 1))
            return jax.lax.while_loop(lambda s: s[0] < 3 + (s[1][0] > 0), step, (0, x))[1], x[0]

        metalsafe.jit(lambda x: jax.lax.scan(draw, x, length=1000))(np.ones(8, np.float32))
        print([(step["kind"], step["device"]) for step in metalsafe.stats()["largest_programs"][0]["steps"]])
    """
    run = python(write_script(tmp_path, script), cwd=tmp_path)
    assert run.stdout == "[('segment', 'CPU')]\n", run.stderr
