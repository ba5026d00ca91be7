"""Transposed broadcasts, pads, folded constants and empty arrays."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu, rules_fired

from metalsafe.rewrites.samples import array, floats, ints


def test_every_transpose_of_a_broadcast():
    def function(x):
        spread = lax.broadcast_in_dim(x, (2, 3, 4, 3), (0, 1, 3))
        orders = list(itertools.permutations(range(4)))
        return [spread.transpose(order) for order in orders], lax.reshape(spread, (8, 9), orders[17])

    assert_same_on_gpu(function, floats(2, 1, 3))


def test_transposes_behind_operations_that_fold_away():
    def function(x):
        y = jnp.broadcast_to(x, (4, 3, 5))
        same = [
            y + 0, 1 * y, x[None] + jnp.zeros_like(y), y[None][0], y.reshape(12, 5).reshape(y.shape), lax.rev(y, ()),
            jnp.concatenate([y, -y])[:4], jnp.where(y > 0, y, y), jnp.where(jnp.ones(y.shape) > 0, y, -y),
            lax.pad(y, 0.0, [(0, 0, 0)] * 3), lax.dynamic_update_slice(-y, y, (0, 0, 0)), y.sum(()),
            y.swapaxes(0, 1), jnp.broadcast_to(y, (2, 4, 3, 5)), lax.while_loop(lambda _: False, jnp.sin, y),
            lax.cond(jnp.float32(1) > 0, lambda: y, lambda: -y), jnp.broadcast_to(x > 0, y.shape) & True,
        ]  # fmt: skip
        return [z.T for z in same], lax.fori_loop(0, 2, lambda _, total: total + y.T, jnp.zeros((5, 3, 4)))

    assert_same_on_gpu(function, floats(3, 5))


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
def test_pads(dtype):
    random = np.random.RandomState(0)
    configs = [[(-4, 3, 0), (0, 0, 0)], [(2, -4, 0), (1, 1, 0)], [(0, 0, 2), (-7, 5, 1)]]
    configs += [[(*random.randint(-1, 3, 2).tolist(), random.randint(3)) for _ in range(2)] for _ in range(6)]
    table = (floats(3, 4) * 3).astype(np.int8).astype(dtype)

    def function(x, fill):
        def pads():
            return [
                lax.pad(y, z, config) for config in configs for y, z in ((x, fill), (x, dtype(1)), (table, dtype(1)))
            ]

        looped = lax.scan(lambda *_: (None, pads()[::2]), None, length=2)[1]
        return pads(), looped, lax.pad(x[:1], fill, [(0, 0, 3), (0, 0, 1)]), jnp.ones((7, 4), dtype)

    assert_same_on_gpu(function, table[::-1], dtype(-7))


def test_tiles_of_bytes():
    assert_same_on_gpu(
        lambda x: (jnp.tile(x, (2, 3, 2)), jnp.tile(x.view(np.int8), (2, 1, 1, 2))),
        ints(2, 1, 3, below=256, dtype=np.uint8),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_folded_masks(dtype):
    def function(x, n):
        k = jnp.arange(6)
        masks = [
            k < 2, ~(k == 1), (jnp.arange(2000) < 2)[:6], (k < 2)[0], k.astype(bool), (n ^ n) + k < 2,
            (n == n) & (k < 2), n**0 + k < 2, jnp.concatenate([k < 2, n > 0])[:6], (n & 0) + k < 2,
            lax.cond(jnp.float32(1) > 0, lambda: k < 2, lambda: n > 0),
        ]  # fmt: skip
        return [x + mask.astype(dtype) for mask in masks], lax.fori_loop(0, 2, lambda _, y: y * masks[0], x)

    assert_same_on_gpu(function, floats(6, dtype=dtype), ints(6))


def test_folded_arithmetic():
    def function(x):
        unsigned = [lax.iota(t, 6) * t(np.iinfo(t).max // 6) for t in (np.uint8, np.uint16, np.uint32, np.uint64)]
        quotients = [(u // 3, u % 7, lax.div(u // 2, u[-1])) for u in unsigned]
        sources = lax.iota(np.float32, 6) * 19999.7, lax.iota(np.int16, 6) * 4099
        halves = [x + y.astype(t).astype(np.float32) for y in sources for t in (np.float16, jnp.bfloat16)]
        flags = jnp.zeros((2, 6), np.float32) > 0
        return quotients, halves, flags.any(0), (~flags).all(1), flags.max(0), ((x > 0) & flags).any(0)

    assert_same_on_gpu(function, floats(6), x64=True)


def test_masking_with_a_constant_is_not_taken_for_one():
    assert not rules_fired(lambda x: ((x & 1) == 1).astype(np.float32), ints(4))


def test_long_iotas():
    def function(x):
        others = (
            lax.iota(np.float32, 30_011),
            lax.broadcasted_iota(np.int16, (2, 40_000), 1),
            lax.iota(np.int32, 20_000),
        )
        return x[jnp.arange(x.size)[::-1]], jnp.arange(x.size) < 7, others

    assert "clamp_indices" not in rules_fired(function, floats(20_011))
    assert_same_on_gpu(function, floats(20_011))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_empty_operands(dtype):
    def function(x, none, i):
        zero, window = dtype(0), ((2, 1), (1, 1), ((2, 1), (0, 0)))
        reductions = none.sum(0), none.prod(0), none.any(0), none.all(0), none.max(0, initial=3)
        variadic = lax.reduce((none, none), (x[0, 0], x[0, 1]), lambda a, b: (a[0] + b[1], a[1] * b[0]), [0])
        moves = jnp.concatenate([none, x, none, x]), lax.pad(none, x[1, 1], [(1, 1, 1), (0, 0, 0)])
        updates = x.at[i].add(none), lax.dynamic_update_slice(x, none, (1, 0))
        products = none.T @ none, lax.conv(none[None, None], x[None, None], (1, 1), [(2, 2), (0, 0)])
        windows = lax.reduce_window(none, zero, lax.add, *window), lax.reduce_window(none, dtype(1), lax.mul, *window)
        indices = jnp.zeros((2, 0), np.int32)
        gathered = lax.gather(x, indices, lax.GatherDimensionNumbers((0,), (0,), ()), (1, 2))
        scattered = lax.scatter_add(x, indices, gathered, lax.ScatterDimensionNumbers((0,), (0,), ()))
        looped = lax.scan(lambda total, row: (total + row.sum(), row), zero, none.T)
        return reductions, variadic, moves, updates, products, windows, gathered, scattered, looped

    assert_same_on_gpu(function, ints(2, 3, dtype=dtype), np.zeros((0, 3), dtype), array([], np.int32))


def test_batched_operations_without_indices():
    def one(x, indices):
        window = lax.gather(x, indices, lax.GatherDimensionNumbers((0,), (), ()), (2,))
        return window, lax.scatter_add(x, indices, window, lax.ScatterDimensionNumbers((0,), (), ()))

    assert_same_on_gpu(jax.vmap(one), floats(3, 4), np.zeros((3, 5, 0), np.int32))


def test_a_comparison_of_a_value_with_a_reshaped_self_is_a_folded_mask():
    def function(n):
        same = n == (n.reshape(-1) + 0).reshape(n.shape)
        return jnp.isin(n[:1, 0], n[:1, 0][0]), same.any(0), same * jnp.float32(2)

    assert_same_on_gpu(function, np.arange(6, dtype=np.int32).reshape(2, 3))
