"""Bit counts, shifts, integer division and casts."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu, on_plain_cpu, rules_fired

import metalsafe
from metalsafe.rewrites.algorithms.formulas import bits_of

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float32, np.float16, jnp.bfloat16]


def edges(dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, info.bits - 1, info.bits, 100, -1, -2, -100, info.min, info.min + 1, info.max, info.max // 3]
    return np.array([value for value in values if value >= info.min], dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_pair_of_edge_values(dtype):
    def function(x, y):
        binary = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.div, lax.rem)
        pairs = [operation(x, y) for operation in (*binary, jnp.floor_divide, jnp.remainder)]
        return pairs, lax.population_count(x), lax.clz(x), lax.clz(x[0, 3]), lax.div(x, ~dtype(0)), x**5

    assert_same_on_gpu(function, *np.meshgrid(edges(dtype), edges(dtype)), x64=np.iinfo(dtype).bits == 64)


def test_bits_in_a_batched_loop():
    def function(x):
        return lax.scan(lambda total, k: (total + lax.population_count(k) // k, total >> k), 1, x)

    assert_same_on_gpu(jax.vmap(function), edges(np.int32).reshape(2, -1))


def test_large_shifts_by_constants():
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (40, 40), np.int32)
    assert_same_on_gpu(
        lambda x: (x >> 3, x << 40, x >> -1, 1 << (x & 7), x >> jnp.arange(40), 5 << jnp.arange(1600)), x
    )


def test_known_ranges_need_no_guard():
    fired = rules_fired(lambda x: (x // 3, x % ((x & 7) + 1), x << (x & 15), x >> 2), edges(np.int32))
    assert not fired & {"guard_division", "negative_shift_as_full", "hide_shift_amount"}


def test_bools_and_integer_selectors():
    def function(p, q, k):
        ordered = [f(p, q) for f in (lax.max, lax.min, lax.lt, lax.ge, jnp.add, jnp.multiply)]
        return ordered, lax.select_n(k, k + 1, k * 2, -k), lax.select_n(k.astype(np.uint8), p, q, ~p)

    p, q = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    assert_same_on_gpu(function, p, q, np.array([0, 1, 2, 1], np.int32))


@pytest.mark.parametrize("dtype", FLOATS)
def test_casts_saturate(dtype):
    sizes = [0, 0.9, 1.5, *(2.0**n + d for n in (7, 8, 15, 16, 31, 32, 63, 64) for d in (-1, -0.5, 0)), 3e38, np.inf]
    sizes += [float(np.nextafter(np.float32(2.0**n), np.float32(0))) for n in (31, 32, 63, 64)]
    with np.errstate(over="ignore"):
        x = np.array([np.nan, *sizes, *(-size for size in sizes)], np.float32).astype(dtype)
    assert_same_on_gpu(lambda x: [x.astype(target) for target in INTEGERS], x, x64=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_reduce_precision_gives_equal_bits(dtype):
    def function(x):
        results = [lax.reduce_precision(x, *form) for form in itertools.product((2, 5, 8, 11), (1, 3, 10, 23))]
        return [bits_of(jnp.where(y != y, 7, y)) for y in results]

    bits = np.arange(2**16, dtype=np.uint16)[::3]
    x = ((bits.astype(np.uint32) << 16) | (bits[::-1] & 0xF001)) if dtype is np.float32 else bits
    assert_same_on_gpu(function, x.view(dtype))


def test_bfloat16_is_rounded_where_that_shows():
    def function(x):
        y = x.astype(jnp.bfloat16)
        return bits_of(y.T.astype(np.float32)), y == y[0, 0], y.astype(np.int32)

    x = np.array([[1.0001, 1.0002], [300.7, -1.2345678]], np.float32)
    assert_same_on_gpu(function, x)
    assert "round_bfloat16_on_bits" in rules_fired(function, x)


def test_a_bfloat16_layer_pays_for_neither():
    def layer(x):
        x = x.astype(jnp.bfloat16)
        return -jax.nn.relu(x) @ x

    assert not rules_fired(layer, np.ones((4, 4), np.float32)) & {"round_bfloat16_on_bits", "bfloat16_signs_on_bits"}


@pytest.mark.parametrize(
    ("function", "fires"),
    [
        (lambda x: -x, True),
        (lambda x: jnp.concatenate([jnp.where(x > 1, 0, x), x])[::2], True),
        (lambda x: lax.fori_loop(0, 3, lambda _, y: abs(y), x), True),
        (lambda x: jnp.argsort(-x), True),
        (lambda x: abs(x).sum(), False),
        (lambda x: abs(x) > 1, False),
        (lambda x: lax.map(jnp.exp, -x), False),
        (lambda x: -(x * x), False),
    ],
)
def test_bits_are_kept_wherever_a_subnormal_could_be_seen(function, fires):
    x = np.array([0x0003, 0x8011, 0x3F80], np.uint16).view(jnp.bfloat16)
    assert ("bfloat16_signs_on_bits" in rules_fired(function, x)) == fires
    assert metalsafe.jit(function)(x).tobytes() == on_plain_cpu(function, x).tobytes()


def test_bfloat16_subnormals_keep_their_bits():
    x = np.array([0x0003, 0x8011, 0x3F80], np.uint16).view(jnp.bfloat16)
    assert_same_on_gpu(lambda x, p: (bits_of(jnp.where(p, -abs(x), x[::-1])), jnp.signbit(-x)), x, np.arange(3) < 2)
