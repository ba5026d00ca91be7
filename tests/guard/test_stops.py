"""People stop programs far more often than a GPU crashes. No stop may put a healthy program on the CPU."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest
from forks import Forked
from support.children import environment, needs_emulator

pytestmark = [pytest.mark.engine, needs_emulator]
ENDLESS = 2_000_000_000
LOOPS = """
    import json, os, signal, sys, threading, time
    import jax, jax.numpy as jnp, numpy as np, metalsafe
    from metalsafe.reports import probing

    def loop(size, trips):
        function = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda i, x: jnp.cos(x), x))
        return function(np.ones(1000 + size, np.float32), trips).block_until_ready()

    def tell():
        print(json.dumps({"moved": metalsafe.stats()["fallbacks"], "probed": probing.to_dict()["programs"]}))
"""


def start(folder, code, **options):
    return Forked(folder, f"{LOOPS}\n    {code}", depth="nothing", METALSAFE_PLACEMENT="gpu", **options)


def records(folder, kind, field="version"):
    found = [json.loads(path.read_text()) for path in folder.glob(f"store/*/*/{kind}/*.json")]
    return [record for record in found if record[field]]


@pytest.mark.slow
def test_fifty_stops_at_random_moments(tmp_path):
    chance, killed = random.Random(15), set()
    for number in range(50):
        how = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL)[number % 4]
        size = chance.randrange(16)
        run = start(tmp_path, f"jax.devices(); print('ready', flush=True); loop({size}, {ENDLESS})")
        run.wait_until(lambda run=run: run.stdout)
        time.sleep(chance.uniform(0, 0.35))  # in tracing, in compiling, in the run, or in the trial of an earlier kill
        assert run.stop(how).returncode == (1 if how == signal.SIGINT else -how), run.stderr
        killed |= {size} if how == signal.SIGKILL else set()
    first, second = (start(tmp_path, "[loop(size, 10) for size in range(16)]; tell()").wait() for _ in range(2))
    assert first.result["moved"] == [] and first.result["probed"] <= len(killed), first.stderr
    assert second.result == {"moved": [], "probed": 0}
    assert (first.stderr, second.stderr) == ("", "")
    assert not records(tmp_path, "machine") and not records(tmp_path, "history", "ending")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_stop_inside_a_first_run_leaves_nothing(tmp_path, how):
    run = start(tmp_path, f"loop(0, {ENDLESS})")
    run.wait_for_mark("run")
    assert start(tmp_path, "loop(0, 10); tell()").wait().result == {"moved": [], "probed": 0}  # beside a live mark
    run.stop(how)
    assert start(tmp_path, "loop(0, 10); tell()").wait().result == {"moved": [], "probed": 0}
    assert not list(tmp_path.glob("store/**/marks/*")) and not records(tmp_path, "history", "ending")


def test_a_stop_while_a_thread_starts_is_no_kill(tmp_path):
    """The C library blocks signals while it starts a thread, so the system gives them to one of XLA's."""
    code = f"""
    def stopped(thread):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
    jax.devices()
    threading.Thread.start = stopped
    loop(0, {ENDLESS})"""
    assert start(tmp_path, code).wait().returncode == -signal.SIGTERM
    assert start(tmp_path, "loop(0, 10); tell()").wait().result == {"moved": [], "probed": 0}


def test_the_compilers_threads_take_no_stop_and_a_callback_does(tmp_path):
    """Threads and processes inherit the signal mask, and it must be possible to stop one that a callback starts."""
    code = """
    blocked = {}
    def look(place):
        blocked.setdefault(place, set()).add(signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []))
    def listen(event, *_, **__):
        if "backend_compile" in event:
            look("compile")
    x = np.ones((500, 500), np.float32)
    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda x: jnp.cos(x) @ x)(x)
    compiling = blocked.pop("compile")  # later, the CPU's segments compile too
    noisy = jax.jit(lambda x: jax.debug.callback(lambda _: look("callback"), jnp.cos(x) @ x))
    for _ in range(3):
        noisy(x)
    jax.effects_barrier()
    look("after")
    print(json.dumps([list(compiling), list(blocked["callback"]), list(blocked["after"])]))"""
    assert start(tmp_path, code).wait().result == [[True], [False], [False]]


def test_ctrl_c_at_any_step_of_marking_leaves_nothing(tmp_path):
    """Python looks for signals when a function starts and when one in C returns. Each such step is interrupted."""
    code = """
    import faulthandler, itertools, pathlib, types
    from metalsafe.guard import crash_marks
    store = types.SimpleNamespace(folder="store", tolerating=lambda _: threading.Lock())

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(steps) == 0:
            raise KeyboardInterrupt

    left = []
    for step in itertools.count():
        steps = itertools.count(step, -1)
        try:
            sys.setprofile(interrupt)
            with crash_marks.marked(store, "p", "run"):
                pass
            sys.setprofile(None)
            if next(steps) >= 0:
                break
        except KeyboardInterrupt:
            pass
        handled = faulthandler.is_enabled() or faulthandler.unregister(signal.SIGTERM)
        if handled or [*pathlib.Path("store").glob("marks/*")]:
            left.append(step)
    print(json.dumps({"steps": step, "left": left}))"""
    result = start(tmp_path, code).wait().result
    assert result["left"] == [] and result["steps"] > 20


def test_ctrl_c_ends_a_whole_python_inside_a_first_run(tmp_path):
    """A fork skips the end of the interpreter, where JAX might wait for the run."""
    code = f"""from metalsafe.emulator import device; device.install(depth="nothing")
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
if True:{LOOPS}
    loop(0, {ENDLESS})"""
    variables = environment(tmp_path, METALSAFE="1", METALSAFE_PLACEMENT="gpu")
    with subprocess.Popen([sys.executable, "-c", code], env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not list(tmp_path.glob("store/**/marks/*.run.*")) and process.poll() is None:
                time.sleep(0.05)
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT


def test_the_users_handler_runs_inside_a_first_run(tmp_path):
    run = start(tmp_path, f"signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); loop(0, {ENDLESS})")
    run.wait_for_mark("run")
    assert run.stop(signal.SIGTERM).returncode == 7
    assert not list(tmp_path.glob("store/**/marks/*"))


@pytest.mark.slow
def test_a_killed_long_program_is_tried_once_and_for_a_bounded_time(tmp_path):
    run = start(tmp_path, f"loop(0, {ENDLESS})")
    run.wait_for_mark("run")
    run.stop(signal.SIGKILL)
    again = start(tmp_path, f"loop(0, {ENDLESS})", METALSAFE_PROBE_TIMEOUT="2")
    again.wait_until(lambda: records(tmp_path, "history", "tried"))
    again.wait_for_mark("run")
    assert again.stop(signal.SIGTERM).stderr == ""
    assert start(tmp_path, "loop(0, 10); tell()").wait().result == {"moved": [], "probed": 0}


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_that_comes_late_may_have_ended_a_hang(tmp_path, how):
    run = start(tmp_path, f"loop(0, {ENDLESS})", METALSAFE_PROBE_TIMEOUT="0.1")
    run.wait_for_mark("run")
    time.sleep(0.3)
    run.stop(how)
    start(tmp_path, "loop(1, 1)", METALSAFE_PROBE_TIMEOUT="0.1").wait()
    (record,) = records(tmp_path, "history", "ending")
    assert (record["activity"], record["ending"], record["faults"], record["died"]) == ("run", "stop", {}, None)
    assert not records(tmp_path, "machine")


@pytest.mark.slow
def test_a_crash_that_the_child_does_not_repeat_convicts_the_second_time(tmp_path):
    def crash():
        run = start(tmp_path, f"loop(0, {ENDLESS})")
        run.wait_for_mark("run")
        assert run.stop(signal.SIGSEGV).returncode == -signal.SIGSEGV
        return start(tmp_path, "loop(0, 10); tell()").wait().result

    assert crash() == {"moved": [], "probed": 1}
    second = crash()
    assert second["probed"] == 0 and "an earlier process crashed" in second["moved"][0]["reason"]
