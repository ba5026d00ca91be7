"""8-bit floats and integers of under 8 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same, assert_same_on_gpu, on_plain_cpu

from metalsafe.rewrites.samples import array, floats

NAMES = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz", "e3m4", "e4m3"]
FLOAT8 = [getattr(jnp, f"float8_{name}") for name in NAMES if hasattr(jnp, f"float8_{name}")]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 448, 464, 465, 57344, 61439, 61440, 1e-30, -1e-30]


@pytest.mark.parametrize("dtype", FLOAT8)
def test_rounding_to_float8(dtype):
    def function(*sources):
        rounded = [x.astype(dtype) for x in sources]
        return rounded, 1 / rounded[0].astype(np.float32)  # which shows the sign of a zero

    random = np.random.RandomState(0)
    x = array([*SPECIAL, *(random.randn(8000) * 2.0 ** random.randint(-20, 18, 8000))])
    integers = random.randint(-70_000, 70_000, 8000).astype(np.int32)
    assert_same_on_gpu(function, x, x.astype(jnp.bfloat16), integers, integers.astype(np.int16))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_float8_operations(dtype):
    def function(bits, y, m, i):
        x = lax.bitcast_convert_type(bits, dtype)
        arithmetic = x * y + x, x / y, -x, lax.exp(x), lax.max(x, y), x < y, x.astype(jnp.float8_e4m3fnuz)
        products = lax.dot(m, m), lax.dot(m, m, preferred_element_type=np.float32)
        moves = jnp.take(y, i), y.at[i].set(x[:3]), jnp.pad(m.T, 1), lax.scan(lambda c, row: (c * row, c), m[0], m)
        return arithmetic, products, moves, lax.iota(dtype, 40)

    bits = np.arange(256, dtype=np.uint8)
    y = np.random.RandomState(0).permutation(bits).view(dtype)
    assert_same_on_gpu(function, bits, y, floats(4, 4, dtype=dtype), array([3, 300, 200], np.int32))


def test_other_float8_operations_run_on_the_cpu():
    x = floats(4, 8, dtype=jnp.float8_e4m3fn)
    assert assert_same(lambda x: lax.bitcast_convert_type(x * x, np.uint8) + 1, x)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_conversions_of_small_integers(dtype):
    def function(x, n, small):
        return x.astype(dtype), n.astype(dtype), n.astype(dtype).astype(np.float32), small.astype(np.int32)

    n = np.arange(-20, 20, dtype=np.int32)
    assert_same_on_gpu(function, array([*SPECIAL, -8.5, -1.5, 7.9, 9]), n, n.astype(dtype))


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_arithmetic_of_small_integers(dtype):
    def function(x, y):
        x, y = x.astype(dtype), y.astype(dtype)
        binary = lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.lt, lax.bitwise_xor
        results = [operation(x, y) for operation in binary], ~x, lax.neg(x), lax.iota(dtype, 20)
        return jax.tree.map(lambda z: z.astype(np.int32), results)

    pairs = np.meshgrid(*[np.arange(16, dtype=np.int32)] * 2)
    try:
        on_plain_cpu(function, *pairs)
    except RuntimeError:
        pytest.skip("this JAX can only convert such integers")
    assert_same_on_gpu(function, *pairs)
