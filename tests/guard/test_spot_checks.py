"""A trusted program is checked again now and then, at a small share of its time, which here is virtual."""

import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.children import needs_emulator

import metalsafe
from metalsafe.dispatch import hook
from metalsafe.dispatch.direct import GuardedExecutable
from metalsafe.guard import residents, schedule

pytestmark = [pytest.mark.engine, needs_emulator]
SMALL, LARGE = np.full((16, 16), 2, np.float32), np.full((16, 16), 200, np.float32)
WANTED = np.log(LARGE)


@pytest.fixture(autouse=True)
def machine(rounding, monkeypatch):
    """The timer fires when `tick` is called, and the logarithm of a large number is wrong."""
    from metalsafe.emulator import clock, device, unknown

    def tick():
        for event in [event for event in events if event[0] <= clock._now()]:
            events.remove(event)
            (event[1]() or (lambda: None))()

    def call_later(seconds, method):
        return not events.append((clock._now() + seconds, weakref.WeakMethod(method)))

    events, speeds = [], clock.Machine(clock.Speeds(0.05, 0.01), clock.Speeds(0.05, 0.01))
    monkeypatch.setattr(schedule._TIMER, "call_later", call_later)
    monkeypatch.setattr("metalsafe.backend.hardware.has_speeds", lambda *_: False)  # nothing need be measured
    with (
        clock.running(speeds, virtual=True) as charged,
        unknown.corrupted(logarithm=lambda y, x: jnp.where(x > 100, y + 1, y)),
    ):
        yield types.SimpleNamespace(tick=tick, charged=charged, compilations=device.compilations)


def calls(machine, function, x, count):
    results = []
    for _ in range(count):
        results.append(np.asarray(function(x)))
        machine.tick()
    return results


def last_check():
    return metalsafe.stats()["checks"][-1]


@pytest.mark.parametrize("form", ["jit", "ahead_of_time", "plan", "loop"])
def test_a_fault_on_later_data_is_found_and_the_warning_says_since_when(machine, form):
    function = {
        "plan": lambda x: metalsafe.on_cpu(jnp.abs)(jnp.log(x)),
        "loop": lambda x: jax.lax.while_loop(lambda y: y[0, 0] == x[0, 0], jnp.log, x),
    }.get(form, lambda x: jnp.log(x))
    function = metalsafe.jit(function).lower(SMALL).compile() if form == "ahead_of_time" else metalsafe.jit(function)
    calls(machine, function, SMALL, 1)
    with pytest.warns(metalsafe.FallbackWarning, match=r"log at .*in doubt: that was in about call 1,") as caught:
        results = calls(machine, function, LARGE, 300)
    right = [np.allclose(result, WANTED) for result in results]
    assert len(caught) == 1 and right[-1] and right == sorted(right)


def test_checks_come_often_and_then_rarely_within_their_share_and_most_calls_skip_python(machine, monkeypatch):
    function, lower, in_python = metalsafe.jit(lambda x: jnp.log(x)), hook.devices.wish, []
    (first,) = calls(machine, function, SMALL, 1)
    monkeypatch.setattr(hook.devices, "wish", lambda *call: in_python.append(1) or lower(*call))
    before, counts = dict(machine.charged), []
    for _ in range(2):
        counts.append(last_check()["count"])
        assert all(np.array_equal(result, first) for result in calls(machine, function, SMALL, 2000))
    early, late = counts[1] - counts[0], last_check()["count"] - counts[1]
    assert early > 2 * late > 0
    assert machine.charged["cpu"] - before["cpu"] <= 0.03 * (machine.charged["gpu"] - before["gpu"])
    assert len(in_python) < 400


def test_later_runs_check_nothing_at_first_and_then_go_on_checking(machine):
    def new_run():
        hook.forget_programs(), gc.collect()
        return metalsafe.jit(lambda x: jnp.log(x))

    calls(machine, new_run(), SMALL, 1)
    before = len(machine.compilations)
    calls(machine, new_run(), SMALL, 20)
    assert [program.platform for program in machine.compilations[before:]] == ["METAL"]
    with pytest.warns(metalsafe.FallbackWarning, match="in doubt: that was in an earlier run"):
        results = [calls(machine, new_run(), LARGE, 100)[-1] for _ in range(9)]  # no one run pays for a check
    np.testing.assert_allclose(results[-1], WANTED)


def test_a_fault_has_other_programs_with_that_operation_checked_at_once(machine):
    same, other = metalsafe.jit(lambda x: jnp.log(x) + 0.5), metalsafe.jit(lambda x: jnp.cos(x))
    same(SMALL), same(SMALL), other(SMALL)
    with pytest.warns(metalsafe.FallbackWarning):
        metalsafe.jit(lambda x: jnp.log(x))(LARGE)
    before = machine.charged["cpu"]
    other(LARGE).block_until_ready()
    assert machine.charged["cpu"] == before
    with pytest.warns(metalsafe.FallbackWarning, match="in doubt"):
        np.testing.assert_allclose(same(LARGE), WANTED + 0.5)


def test_a_recall_leaves_other_functions_in_cpp(machine):
    checked, plain = metalsafe.jit(lambda x: jnp.log(x)), jax.jit(jnp.cos)
    on_cpu = jax.device_put(SMALL, jax.devices("cpu")[0])
    plain(on_cpu), calls(machine, checked, SMALL, 200)
    assert last_check()["count"] > 1 and plain._cache_size() == 1


def test_a_function_older_than_a_clearing_of_the_caches_uses_cpp_and_is_still_checked(machine, monkeypatch):
    function, in_python, call = metalsafe.jit(lambda x: jnp.log(x)), [], GuardedExecutable.unsafe_call
    monkeypatch.setattr(GuardedExecutable, "unsafe_call", lambda *given: in_python.append(1) or call(*given))
    jax.clear_caches()
    calls(machine, function, SMALL, 1000)
    assert len(in_python) < 300
    with pytest.warns(metalsafe.FallbackWarning, match="in doubt"):
        np.testing.assert_allclose(calls(machine, function, LARGE, 1000)[-1], WANTED)


def test_the_least_recently_used_programs_are_released_and_come_back(machine, monkeypatch):
    def executables():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(residents, "FIRST_LIMIT", 3)
    monkeypatch.setattr(residents, "_needed_again", 0)
    monkeypatch.setattr(residents, "_programs", weakref.WeakSet())
    function, before = metalsafe.jit(lambda x: x + x), executables()
    for size in range(1, 9):
        function(np.ones(size, np.float32))
    assert executables() - before == 3
    compiled = len(machine.compilations)
    assert [np.asarray(function(np.ones(size, np.float32))).sum() for size in (8, 1)] == [16, 2]
    assert [program.platform for program in machine.compilations[compiled:]] == ["METAL"]
