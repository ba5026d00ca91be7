"""A plan holds few large arrays at once. benchmarks/memory.py measures what that comes to."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compare import assert_same, plan_of

import metalsafe
from metalsafe.fallbacks.running.steps import CpuSegment, GpuSegment

pytestmark = [pytest.mark.engine, pytest.mark.on_gpu]
SIDE = 3000
LARGE = jax.ShapeDtypeStruct((SIDE, SIDE), np.float32)
on_cpu = metalsafe.on_cpu(jnp.cos)


def rounds_of(step):
    def program(x):
        for _ in range(3):
            x = step(x) * on_cpu(x[0, 1])
        return x

    return program


def transposed(x):
    return jnp.sin(x.T)


def deep(x):
    for _ in range(6):
        x = jnp.tanh(x @ x)
    return x


def cuts(program, x):
    return sum(pair == ("GPU", "GPU") for pair in itertools.pairwise(plan_of(program, x)))


def test_a_segment_is_cut_where_it_would_hold_a_spent_operand_beside_its_scratch_space():
    assert cuts(rounds_of(transposed), LARGE) == 2  # the first round's operand is the caller's
    assert_same(rounds_of(transposed), np.random.default_rng(0).random(LARGE.shape, np.float32))


@pytest.mark.parametrize(("step", "side"), [(transposed, 100), (jnp.sin, SIDE), (deep, SIDE)])
def test_no_cut_is_made_for_small_arrays_or_where_the_cpu_needs_nearly_as_much(step, side):
    assert cuts(rounds_of(step), jax.ShapeDtypeStruct((side, side), np.float32)) == 0


def test_an_array_that_has_crossed_for_its_last_use_is_held_once(monkeypatch):
    copies = []

    def counting(run):
        def counted(step, inputs):
            results = run(step, inputs)
            copies.extend(sum(x is not None for x in (datum.gpu, datum.cpu, datum.host)) for datum in inputs)
            return results

        return counted

    for kind in (CpuSegment, GpuSegment):
        monkeypatch.setattr(kind, "run", counting(kind.run))

    def program(x):
        return jnp.sin(on_cpu(jnp.sin(x)))

    x = np.random.default_rng(0).random(LARGE.shape, np.float32)
    assert_same(program, x)
    jitted, x = metalsafe.jit(program), jax.device_put(x)
    copies.clear()
    jitted(x)
    assert copies == [1, 1, 1]
