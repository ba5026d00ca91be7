"""Whatever fails, be it the plugin's first run, the child or metalsafe itself, the user gets the CPU's result."""

import json
import subprocess

import pytest
from forks import Forked
from support.children import needs_emulator, python

import metalsafe
from metalsafe.commands.selftest import command

pytestmark = [pytest.mark.engine, needs_emulator]
START = """
        import json, os, signal, sys, threading
        import jax, jax.numpy as jnp, numpy as np, metalsafe

        x = np.linspace(0, 1, 16, dtype=np.float32).reshape(4, 4)

        def tell(result):
            now = metalsafe.stats()["fallbacks"]
            print(json.dumps([np.allclose(result, np.sin(x @ x), atol=1e-5), [row["reason"] for row in now]]))

        def function(x):
            return jnp.sin(x @ x)
"""


def run(folder, code, **options):
    """The reasons for what was moved, once the result is known to be right."""
    done = Forked(folder, START + code, **{"METALSAFE_PLACEMENT": "gpu"} | options).wait()
    assert done.result and done.result[0], done.stderr
    return done.result[1]


def test_a_late_error_of_a_run_that_took_donated_arguments(tmp_path):
    code = """
        from metalsafe.compat import names
        from metalsafe.emulator import backend
        from metalsafe.guard import reproducer

        # This plugin takes donations, runs what it will refuse, and says so only when the results are awaited.
        names.donating_platforms.append(jax.default_backend())
        doomed, errors, wait, Executable = {}, [], jax.block_until_ready, backend.xla_client.LoadedExecutable
        backend.refuse_to_run, execute = doomed.__setitem__, Executable.execute_sharded

        def execute_sharded(executable, *arguments, **options):
            errors.extend([doomed[executable]] if executable in doomed else [])
            return execute(executable, *arguments, **options)

        def block_until_ready(results):
            if errors:
                raise errors.pop()
            return wait(results)

        Executable.execute_sharded, jax.block_until_ready = execute_sharded, block_until_ready
        reproducer.save = lambda *_: None  # which saves the start of a child
        sound, refused = jnp.asarray(x + 0), jnp.asarray(x + 0)
        with jax.transfer_guard("disallow"):
            doubled = jax.jit(lambda x: x + x, donate_argnums=0)(sound)
            result = jax.jit(function, donate_argnums=0)(refused)
        assert sound.is_deleted() and np.array_equal(doubled, x + x)
        tell(result)
    """
    # The emulator's model of the values would leave donated arguments whole.
    (reason,) = run(tmp_path, code, faults={"mps.sin": "reject_running"}, depth="compile")
    assert "refused it" in reason


def test_threads_that_meet_one_refusal_all_get_the_result(tmp_path):
    code = """
        import concurrent.futures
        from metalsafe.guard import reproducer

        reproducer.save = lambda *_: None  # which saves the start of a child
        compiled = jax.jit(function).lower(x).compile()
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            tell(list(pool.map(compiled, [x] * 4)))
    """
    (reason,) = run(tmp_path, code, faults={"mps.sin": "reject_running"})
    assert "refused it" in reason


@pytest.mark.plugins
def test_a_real_late_refusal_of_a_maintained_plugin(tmp_path):
    code = """
        bits = np.array([[12, 10], [6, 7]], np.int32)
        assert jax.jit(lambda i: jax.lax.reduce(i, np.int32(0), jax.lax.bitwise_xor, [1]))(bits).tolist() == [6, 1]
        tell(jax.jit(function)(x))
    """
    (reason,) = run(tmp_path, code, plugin="jax-mps", METALSAFE_DISABLE="fold_bits", MLX_ENABLE_TF32="0")
    assert "jax-mps refused it" in reason and "for a bug report" in reason


def test_the_first_call_has_the_callers_thread_local_settings(tmp_path):
    code = """
        from metalsafe.compat.names import enable_x64

        with enable_x64(True):
            assert int(jax.jit(lambda i: i + 1)(np.int64(2**40))) == 2**40 + 1
        with jax.debug_nans(True):
            try:
                jax.jit(jnp.log)(-x - 1)
            except FloatingPointError:
                tell(jax.jit(function)(x))
    """
    assert run(tmp_path, code) == []


def test_the_users_own_errors_are_not_blamed_on_the_plugin(tmp_path):
    code = """
        def fails(call):
            try:
                call()
            except jax.errors.JaxRuntimeError:
                return True

        split, misspelt = lambda x: function(metalsafe.on_cpu(jnp.abs)(x)), {"xla_no_such_option": 1}
        assert all(fails(lambda: jax.jit(f).lower(x).compile(misspelt)) for f in (function, split))
        assert jax.jit(split).lower(x).compile({"xla_embed_ir_in_executable": True})(x).shape == (4, 4)
        with jax.transfer_guard("disallow"):
            assert fails(lambda: jax.jit(function)(x))
        tell(jax.jit(function)(x))
    """
    assert run(tmp_path, code) == []
    assert not any(json.loads(path.read_text())["faults"] for path in tmp_path.glob("store/**/history/*"))


def test_gpu_work_at_exit_is_checked_and_raises_nothing(tmp_path):
    code = f"""from metalsafe.emulator import device; device.install(depth="nothing")
import atexit
if True:{START}
atexit.register(lambda: print(metalsafe.stats()["checks"][-1]["state"]))
atexit.register(lambda: tell([jax.jit(function)(x) for _ in range(3)]))
jax.jit(jnp.cos)(x)"""
    done = python("-c", code, cwd=tmp_path, METALSAFE="1", METALSAFE_PLACEMENT="gpu")
    assert (done.stdout.split(), done.stderr) == (["[true,", "[]]", "trusted"], "")


def test_after_a_crash_a_new_program_uses_the_cpu_if_the_child_cannot_start(tmp_path):
    code = """
        from metalsafe.guard import after_crash
        from metalsafe.system.store import open_store

        after_crash.begin(open_store("jax-metal", metalsafe.settings.current()))
        sys.executable = "/no/such/python"
        tell(jax.jit(function)(x))
    """
    (reason,) = run(tmp_path, code)
    assert "cannot be tried in a child process" in reason


def test_a_failure_of_the_engine_comes_with_its_traceback(monkeypatch):
    monkeypatch.setattr("metalsafe.fallbacks.planning.candidates.repair", lambda *_: [][0])
    monkeypatch.setattr("metalsafe.reports.stats._fallbacks", {})
    with pytest.warns(metalsafe.FallbackWarning, match="bug in metalsafe") as caught:
        assert metalsafe.jit(lambda x: x + 1)(1) == 2
    (row,) = metalsafe.stats()["fallbacks"]
    assert "[][0]" in caught[0].message.traceback == row["traceback"] in str(metalsafe.summary())
    assert "IndexError" in metalsafe.summary()._repr_html_()
    monkeypatch.undo()


def test_probe_uses_the_cpu_if_the_child_cannot_start(tmp_path):
    code = """
        sys.executable = "/no/such/python"
        tell(jax.jit(function)(x))
    """
    (reason,) = run(tmp_path, code, faults={"mps.sin": "wrong"}, METALSAFE_GUARD="probe")
    assert "cannot be tried in a child process" in reason and "/no/such/python" in reason
    assert not list(tmp_path.glob("store/**/*.json"))


def test_a_crash_stands_if_the_child_cannot_start(tmp_path):
    code = """
        sys.executable = "/no/such/python"
        tell(jax.jit(function)(x))
    """
    options = {"faults": {"mps.sin": "abort"}, "METALSAFE_PLACEMENT": "gpu"}
    assert Forked(tmp_path, START + code, **options).wait().returncode < 0
    (reason,) = run(tmp_path, code, **options)
    assert "an earlier process crashed" in reason


@pytest.mark.slow
@pytest.mark.parametrize("kills", [1, 2])
def test_a_child_that_the_system_kills_convicts_nobody(tmp_path, kills):
    code = f"""
        from metalsafe.system.worker import Worker

        exchange, left = Worker._exchange, [True] * {kills}

        def killing(self, request, seconds):
            if request and left and left.pop():
                os.kill(self._child.process.pid, signal.SIGKILL)
            return exchange(self, request, seconds)

        Worker._exchange = killing
        tell(jax.jit(function)(x))
    """
    reasons = run(tmp_path, code, METALSAFE_GUARD="probe")
    assert ["killed twice" in reason for reason in reasons] == [True] * (kills - 1)
    assert not list(tmp_path.glob("store/**/*.py"))
    assert len(list(tmp_path.glob("store/**/history/*"))) == 2 - kills


SPLIT = "lambda x: jnp.sin(x @ metalsafe.on_cpu(jnp.abs)(x))"
LOOP = "lambda x: jax.lax.while_loop(lambda y: y[0, 0] == 0, function, x)"
REFUSED = {"faults": {"mps.sin": "reject"}}
REFUSED_LATE = {"faults": {"mps.sin": "reject_running"}}


@pytest.mark.parametrize(
    ("broken", "function", "options"),
    [
        *(
            ("fallbacks.planning.candidates:repair", "function", {"METALSAFE_GUARD": guard})
            for guard in ("remember", "probe", "off")
        ),
        ("guard.history:digest", "function", {}),
        ("guard.bisection:narrow", "function", REFUSED),
        ("guard.paired_call:Comparison", "function", {}),
        ("guard.trials:Trial.failure", "function", {"METALSAFE_GUARD": "probe"}),
        ("fallbacks.planning.planner:Planner.plan", "function", REFUSED),
        ("fallbacks.planning.planner:Planner.plan", "function", REFUSED_LATE),
        ("fallbacks.planning.planner:Planner.plan", SPLIT, REFUSED_LATE),
        ("backend.lowering:GpuCode.lower", SPLIT, {}),
        ("backend.lowering:GpuCode.lower", SPLIT, {"METALSAFE_GUARD": "off"}),
        ("fallbacks.running.steps:lower_for_cpu", SPLIT, {}),
        ("fallbacks.planning.planner:Planner.plan", LOOP, REFUSED_LATE),
    ],
)
def test_a_failure_of_the_engine_asks_for_a_report(tmp_path, broken, function, options):
    module, _, name = broken.partition(":")
    code = f"""
        import metalsafe.{module} as module
        from metalsafe.guard import reproducer

        reproducer.save = lambda *_: None  # which saves the start of a child
        module.{name} = lambda *_, **__: [][0]
        tell(jax.jit({function})(x))
    """
    assert any("IndexError" in reason and "please report it" in reason for reason in run(tmp_path, code, **options))


def test_a_failure_of_the_engine_in_a_program_that_names_the_gpu(tmp_path):
    code = """
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from metalsafe.emulator import device
        from metalsafe.fallbacks.planning import candidates
        from support.mapping import shard_map

        mesh, whole = Mesh(np.array(jax.devices()), ("x",)), PartitionSpec()
        candidates.repair, before = lambda *_: [][0], len(device.compilations)
        for program in (
            lambda x: shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole)(x),
            lambda x: jax.lax.with_sharding_constraint(function(x), NamedSharding(mesh, whole)),
        ):
            result = jax.jit(program)(x)
            assert result.devices() == {jax.devices()[0]} and np.allclose(result, np.sin(x @ x), atol=1e-5)
        assert {each.platform for each in device.compilations[before:]} == {"cpu"}
        tell(result)
    """
    assert {"please report it" in reason for reason in run(tmp_path, code)} == {True}


@pytest.mark.parametrize(("answer", "is_virtual"), [("1\n", True), ("0\n", False)])
def test_the_selftest_says_that_a_virtual_macs_gpu_is_paravirtual(monkeypatch, answer, is_virtual):
    monkeypatch.setattr(subprocess, "run", lambda words, **_: subprocess.CompletedProcess(words, 0, answer))
    machine = {"plugin": "jax-metal", "macos": "15.1", "emulated": False}
    machine["paravirtual"] = command._is_paravirtual(machine)
    assert machine["paravirtual"] is is_virtual
    assert ("paravirtual" in command._summary(machine, [], [], True)) is is_virtual
