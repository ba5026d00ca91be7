"""Elementwise functions at tiny, huge, infinite and NaN arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu

import metalsafe

SIZES = [0, 1e-30, 1e-10, 1e-7, 1e-5, 1e-3, 0.03, 0.1, 0.19, 0.21, 0.34, 0.36, 0.49, 0.5, 0.9, 0.999, 1, 1.0000001]
SIZES += [1.001, 1.5, 2, 2.5, 8, 11, 30, 89, 300, 6e4, 1e9, 2e9, 1e20, 3e38, np.inf]
VALUES = np.array([np.nan, *SIZES, *(-size for size in SIZES)], np.float32)
PLAIN = "log1p expm1 tanh cbrt sinh cosh asinh acosh atanh asin acos atan sign round erf log2"
SPECIAL = "erfc erf_inv lgamma digamma bessel_i1e sinpi cospi tanpi asinpi acospi atanpi exp2m1 log2p1"


def assert_relatively_close(functions, x, tolerance):
    """Stricter than the usual comparison, whose absolute tolerance hides an error in a tiny result."""

    def function(x):
        return {name: f(x) for name, f in functions.items()}

    assert_same_on_gpu(function, x)
    actual, expected = metalsafe.jit(function)(x), jax.jit(function)(jax.device_put(x, jax.devices("cpu")[0]))
    for name in functions:
        got, want = (np.asarray(result[name]).astype(np.float64) for result in (actual, expected))
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=2e-7 * (x.dtype == np.float16), err_msg=name)


def available(names):
    return {name: getattr(lax, name) for name in names.split() if hasattr(lax, name)}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3), (jnp.bfloat16, 2e-2)])
def test_whole_range(dtype, tolerance):
    with np.errstate(over="ignore"):
        assert_relatively_close(available(PLAIN), VALUES.astype(dtype), tolerance)


def test_special_functions():
    assert_relatively_close(available(SPECIAL), VALUES, 5e-5)


def test_functions_built_on_them():
    functions = {"softplus": jax.nn.softplus, "elu": jax.nn.elu, "log_sigmoid": jax.nn.log_sigmoid}
    functions |= {f"slope of {name}": jax.vmap(jax.grad(f)) for name, f in functions.items()}
    assert_relatively_close(functions, np.array([-60, -20, -1e-6, 1e-6, 0.5, 20], np.float32), 1e-5)


def test_log_of_a_mask_however_it_arrives():
    def function(k):
        mask = k == 1
        x = mask.astype(np.float32)
        forms = [mask, mask.T, mask.astype(np.int8).ravel(), jnp.broadcast_to(mask, (2, *k.shape)), x * 1, 0 + x, x**1]
        forms += [lax.neg(-x), x[None].sum(0), jnp.pad(x, 0), lax.optimization_barrier(x), x.astype(np.float16), x[0]]
        forms += [x * np.ones(k.shape, np.float32), x * np.float32([1, 2, -3]), jnp.where(jnp.arange(3) < 5, x, 7)]
        in_loop = lax.fori_loop(0, 2, lambda _, total: total + jnp.log(x), jnp.zeros(k.shape))
        return [jnp.log(form) for form in forms], in_loop, jnp.log2(x), lax.acosh(x), lax.log1p(x), lax.lgamma(x)

    assert_same_on_gpu(function, np.array([[1, 2, 1], [0, 1, 3]], np.int32))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_nan_is_kept(dtype):
    def function(x, y):
        bounded = lax.clamp(dtype(-1), x, dtype(1)), lax.clamp(y, x, y + 1), lax.clamp(dtype(0), jnp.ones_like(x), y)
        extremes = lax.max(x, y), lax.min(x, y), lax.min(dtype(np.inf), x), lax.max(x[:1], y[:, :1]), lax.max(x, x)
        return bounded, extremes, jax.nn.relu(x), jnp.maximum(x, np.nan), jax.grad(lambda x: jnp.maximum(x, y).sum())(x)

    values = np.array([np.nan, -np.inf, -2, 0, 0.5, np.inf], dtype)
    assert_same_on_gpu(function, *np.meshgrid(values, values))


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="these operations came with a later JAX")
def test_operations_of_later_jax():
    def function(x, y, z, k):
        products = [lax.mulhi(k.astype(dtype), k[::-1].astype(dtype)) for dtype in (np.int8, np.int32, np.uint32)]
        products.append(lax.mul(k.astype(np.int8), k.astype(np.int8), out_dtype=np.int32))
        return lax.fma(x, y, z), products, lax.log1p(x, accuracy=lax.AccuracyMode.HIGHEST), lax.atan2pi(x, y)

    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 50)).astype(np.float32)
    assert_same_on_gpu(function, x, y, -x * y, random.integers(-(2**31), 2**31, 50, np.int32))
