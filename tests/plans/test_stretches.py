"""A stretch that outlasts its estimate is not believed, since macOS may have ended it."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import needs_emulator
from support.compare import assert_equal, on_plain_cpu

import metalsafe
from metalsafe.emulator import clock
from metalsafe.reports import notices

pytestmark = [pytest.mark.engine, needs_emulator]
MACHINE = clock.Machine(clock.Speeds(call=1e-4, flops=2e7), clock.Speeds(call=1e-4, flops=5e6), watchdog=1.5)
X = np.random.default_rng(0).normal(0, 0.2, (32, 32)).astype(np.float32)


@pytest.mark.parametrize("guard", ["remember", "off"])
def test_trips_that_suddenly_grow_long(tmp_path, guard):
    def function(x, cheap_trips):
        def trip(number, y):
            steps = [lambda: y + x, lambda: lax.fori_loop(0, 60, lambda _, z: jnp.tanh(z @ x) / 4 + x, y)]
            return lax.cond(number < cheap_trips, *steps)

        return lax.fori_loop(0, 40, trip, x)

    with clock.running(MACHINE, virtual=True), metalsafe.configure(cache_dir=tmp_path, guard=guard, placement="gpu"):
        jitted = metalsafe.jit(function)
        for cheap_trips in (40, 25):
            assert_equal(jitted(X, cheap_trips), on_plain_cpu(function, X, cheap_trips))


@pytest.mark.parametrize("guard", ["remember", "off"])
@pytest.mark.parametrize("calls", [(3, 1700), (1700,)])
def test_one_trip_that_an_inner_loop_of_light_work_makes_too_long(tmp_path, guard, calls):
    def function(x, inner_trips):
        return lax.fori_loop(0, 2, lambda _, y: lax.fori_loop(0, inner_trips, lambda _, z: z * 0.5 + x, y), x)

    machine = clock.Machine(clock.Speeds(call=1e-2, trip=1e-3), clock.Speeds(call=1e-4, trip=1e-5), watchdog=1.5)
    with clock.running(machine, virtual=True), metalsafe.configure(cache_dir=tmp_path, guard=guard, placement="gpu"):
        jitted = metalsafe.jit(function)
        notices.forget()
        with pytest.warns(metalsafe.FallbackWarning, match="cannot be cut"):
            for inner_trips in calls:
                assert_equal(jitted(X[0], inner_trips), on_plain_cpu(function, X[0], inner_trips))
