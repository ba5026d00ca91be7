from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.forms import assert_forms, assert_repair_is_equal, draw, looped, plugin_operations, shaped, special

from metalsafe.rewrites.rules.reductions import reduce_at_low_rank

RUNNING = [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp]


def reducing(body, axes):
    return lambda x, initial: lax.reduce(x, initial, body, axes)


def test_initial_values_and_bodies():
    rng = np.random.default_rng(0)
    x = draw(rng, (3, 1, 5))
    bodies = [lax.add, lax.mul, lax.max, jnp.minimum, jnp.logaddexp]
    forms = [(reducing(body, axes), x, np.float32(0.5)) for body in bodies for axes in [(2,), (2, 0)]]
    forms.append((reducing(lambda a, b: a / 2 + b * b, (2,)), x, np.float32(0.5)))
    forms.append((reducing(lax.add, (1,)), x, np.float32(0.5)))
    assert_forms([*forms, (reducing(jnp.hypot, (0,)), draw(rng, (1001, 2)), np.float32(0))])


def test_several_operands_keep_their_order():
    rng = np.random.default_rng(1)

    def composed(slopes, offsets):
        return lax.reduce((slopes, offsets), (1, 0), lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), (1, 2))

    arguments = draw(rng, (2, 7, 13), np.int32) | 1, draw(rng, (2, 7, 13), np.int32)
    gradient = jax.grad(lambda x: lax.reduce(x, -np.inf, jnp.logaddexp, (0,)))
    assert_forms([(composed, *arguments), (looped(composed), *arguments), (gradient, draw(rng, 5))])


def test_bitwise():
    rng = np.random.default_rng(2)
    forms = []
    for dtype in (np.int8, np.uint32, np.int64, bool):
        for body, initial in [(lax.bitwise_or, 0), (lax.bitwise_xor, 0), (lax.bitwise_and, -1)]:
            start = np.array(initial).astype(dtype)
            forms.append((partial(reducing(body, (0, 2)), initial=start), draw(rng, (3, 4, 2), dtype)))
    assert_forms(forms, x64=True)


def test_extrema_and_their_positions():
    rng = np.random.default_rng(3)
    arrays = [special(rng, (12, 3)), special(rng, (12, 3), jnp.bfloat16), np.full((2, 2), np.nan, "f4")]
    arrays += [draw(rng, (4, 3), np.uint32), draw(rng, (4, 3), bool)]

    def extrema(x):
        return x.max(1), x.min(1), x.max(), lax.argmax(x, 1, np.uint8), lax.argmin(x, 1, np.int32), x.argmin()

    assert_forms([(extrema, x) for x in arrays])


@pytest.mark.parametrize("axes", [(0,), (0, 1), (0, 2, 4), (1, 5), (0, 1, 2, 3, 4, 5)])
def test_a_major_axis_moves_within_the_last_four(axes):
    x = draw(np.random.default_rng(4), (2, 3, 2, 3, 2, 3), np.int32)

    def total(y, axes):
        assert y.ndim <= 4
        return np.sum(y, axes, np.int32)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = x.sum(axes, np.int32)
        np.testing.assert_array_equal(reduce_at_low_rank(x, axes=axes, original=total, out=expected), expected)


@pytest.mark.parametrize("running", RUNNING)
def test_cumulative_operations(running):
    rng = np.random.default_rng(5)
    forms = [
        (partial(running, axis=1, reverse=True), 1 + draw(rng, (2, 70, 2)) / 9),
        (partial(running, axis=0), special(rng, (4, 9))),
        (partial(running, axis=0), draw(rng, 1)),
    ]
    if running is not lax.cumlogsumexp:
        forms += [(running, draw(rng, 1100, np.int32) | 1), (looped(running), draw(rng, 5, np.float16))]
    assert_forms([*forms, (jax.grad(lambda x: jnp.sin(running(x)).sum()), draw(rng, 3))])


@pytest.mark.parametrize("sizes", [(2**8, 2**16), (2**17, 2**24)])
def test_a_running_sum_grows_with_the_logarithm_of_its_length(sizes):
    short, long = (len(plugin_operations(lax.cumsum, shaped(size))) for size in sizes)
    assert long < 3 * short


@pytest.mark.parametrize(("shape", "axis"), [((2**17 + 3,), 0), ((130, 9, 120), 1)])
def test_running_forms_of_large_arrays(shape, axis):
    x = np.random.default_rng(9).integers(-9, 9, shape).astype(np.float32)
    x.flat[[100_000, 120_001]] = np.inf, np.nan

    def function(x):
        return lax.cumsum(x, axis), lax.cummax(x, axis, reverse=True)

    assert_repair_is_equal(function, x, rule="accumulate_by_shifts")
