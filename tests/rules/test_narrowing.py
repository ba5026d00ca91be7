"""METALSAFE_FLOAT64=float32 at the ends of float32's range and resolution."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import metalsafe
from metalsafe.compat.names import enable_x64

WIDE, NARROW = np.finfo(np.float64), np.finfo(np.float32)


@pytest.fixture(autouse=True)
def narrowing():
    with enable_x64(True), metalsafe.configure(float64="float32"):
        yield


def test_a_masked_softmax_and_a_floored_logarithm_stay_finite():
    def function(x, keep):
        return jax.nn.softmax(jnp.where(keep, x, WIDE.min)), jnp.log(jnp.maximum(x, WIDE.tiny))

    weights, logarithms = metalsafe.jit(function)(np.zeros(2), np.zeros(2, bool))
    np.testing.assert_allclose(weights, [0.5, 0.5])
    np.testing.assert_allclose(logarithms, np.log(NARROW.tiny), rtol=1e-6)


def test_only_what_is_out_of_range_saturates():
    x = np.array([WIDE.max, -1e300, 1e-300, -WIDE.tiny, np.inf, np.nan, 0, 1.5])
    expected = np.array([NARROW.max, NARROW.min, NARROW.tiny, -NARROW.tiny, np.inf, np.nan, 0, 1.5], np.float64)
    np.testing.assert_array_equal(metalsafe.jit(jnp.flip)(x), expected[::-1])
    np.testing.assert_array_equal(metalsafe.jit(jnp.flip)(x[:4].view(complex)), expected[:4].view(complex)[::-1])


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (2, 3):
            metalsafe.explain(function)(np.ones(size))
    return [str(item.message) for item in caught if "tolerance" in str(item.message)]


def test_a_tolerance_out_of_reach_is_told_once():
    (text,) = warnings_of(lambda x: lax.while_loop(lambda y: abs(y * y - 2).max() > 1e-12, lambda y: y / 2 + 1 / y, x))
    assert "1e-12" in text and "test_narrowing.py" in text and "METALSAFE_FLOAT64=cpu" in text


def test_a_relative_tolerance_behind_a_flag_is_told():
    def step(state):
        new = state[0] / 2 + 1 / state[0]
        return new, (abs(new - state[0]) < 1e-14 + 1e-10 * abs(new)).all()

    (text,) = warnings_of(lambda x: lax.while_loop(lambda state: ~state[1], step, (x, False)))
    assert "1e-10" in text


@pytest.mark.parametrize(("tolerance", "count"), [(1e-5, 0), (1e-10, 1)])
def test_a_squared_tolerance_counts_as_its_root(tolerance, count):
    assert len(warnings_of(lambda b: jax.scipy.sparse.linalg.cg(lambda x: 2 * x, b, tol=tolerance)[0])) == count


def test_a_floor_that_is_no_tolerance_is_not_told():
    assert not warnings_of(
        lambda x: lax.while_loop(lambda y: y.sum() + 1e-30 < 9, lambda y: jnp.where(y > 1e-20, y * 2, 1), x)
    )
