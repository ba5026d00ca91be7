"""Loops are unrolled as far as a trip's cost warrants, and then give the same results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import CPU, assert_equal, on_plain_cpu

from metalsafe.backend.lowering import cpu_function
from metalsafe.backend.rates import Machine
from metalsafe.fallbacks.planning.unrolling import MOST_STEPS, unrolled, worthwhile
from metalsafe.ir.reader import Reader
from metalsafe.rewrites.samples import floats

pytestmark = pytest.mark.engine
SLOW_TRIPS = Machine().gpu


def read(function, *arguments):
    return Reader().read(jax.make_jaxpr(function)(*arguments))


def scanned(x):
    return lax.scan(lambda c, s: (jnp.sin(c) + s, c[0]), x, jnp.arange(1003.0), reverse=True)


def halving(x, trips):
    return lax.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, s[1] / (trips - s[0])), (0, x))


@pytest.mark.parametrize(
    ("function", "rest"), [(scanned, ()), *((halving, (np.int32(trips),)) for trips in (0, 1, 16, 19))]
)
def test_an_unrolled_loop_gives_the_same_results(function, rest):
    block = read(function, floats(3), *rest)
    loops = worthwhile(block, SLOW_TRIPS)
    assert [steps for steps, _ in loops.values()] == [MOST_STEPS]
    results = cpu_function(unrolled(block, loops), CPU)([floats(3), *map(np.asarray, rest)])
    assert_equal(results, [np.asarray(x) for x in jax.tree.leaves(on_plain_cpu(function, floats(3), *rest))])


def test_cheap_trips_heavy_bodies_and_callbacks_are_left_alone():
    def heavy(x):
        return lax.fori_loop(0, 1000, lambda _, y: y @ y, x)

    def talking(x):
        return lax.fori_loop(0, 1000, lambda i, y: (jax.debug.print("{}", i), y + 1)[1], x)

    assert not worthwhile(read(scanned, floats(3)), dataclasses.replace(SLOW_TRIPS, trip=1e-6))
    assert not worthwhile(read(heavy, jax.ShapeDtypeStruct((4096, 4096), np.float32)), SLOW_TRIPS)
    assert not worthwhile(read(talking, floats(3)), SLOW_TRIPS)
