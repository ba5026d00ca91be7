"""Gathers, and slices and updates at run-time positions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu, on_plain_cpu, rules_fired

from metalsafe.compat.names import enable_x64
from metalsafe.rewrites.samples import array, floats, ints

INDEX_TYPES = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
CLAMPS = {"clamp_starts", "clamp_indices"}


def wild(dtype):
    """Indices in and out of range, some of which come back into range if they are cut to 32 bits."""
    info = np.iinfo(dtype)
    values = [0, 2, 3, 5, 100, -1, -3, -100, 2**32 + 1, 1 - 2**32, info.min, info.max]
    return array([value for value in values if info.min <= value <= info.max], dtype)


@pytest.mark.parametrize("dtype", INDEX_TYPES)
def test_every_index_type_and_mode(dtype):
    with enable_x64(True):
        if dtype == np.int64 and not np.isnan(on_plain_cpu(jnp.take, floats(3), np.int64(2**40))):
            pytest.skip("this JAX cuts the indices of a filled gather to 32 bits")

    def function(x, long, i):
        pairs = jnp.stack([i, i[::-1]], 1)
        windows = lax.GatherDimensionNumbers((1, 2), (), (1, 0))
        rows = lax.GatherDimensionNumbers((), (0,), (0,))
        gathers = [
            (lax.gather(x, pairs, windows, (2, 3), mode=mode), lax.gather(long, i[:, None], rows, (1,), mode=mode))
            for mode in ("clip", "fill", "promise_in_bounds")
        ]
        slices = [lax.dynamic_slice_p.bind(x, i[k], i[-k], slice_sizes=(2, 3)) for k in range(len(i))]
        updates = [lax.dynamic_update_slice_p.bind(x, -x[:2], i[k], i[-k]) for k in range(len(i))]
        return gathers, slices, updates

    assert_same_on_gpu(function, floats(5, 6), floats(300), wild(dtype), x64=np.dtype(dtype).itemsize == 8)


@pytest.mark.parametrize("x64", [False, True])
def test_gathered_values_are_exact(x64):
    def function(tables, i):
        return [(x[i], x[:, i], jnp.take(x, i, 0), jax.vmap(jnp.take)(x, i), x[1, i[1]]) for x in tables]

    bits = np.random.RandomState(0).bytes(72)
    dtypes = [np.int64, np.uint64] if x64 else [np.int32, np.uint32, np.int16, np.uint8, np.float16, jnp.bfloat16]
    tables = [np.frombuffer(bits, dtype)[:9].reshape(3, 3) for dtype in dtypes]
    assert_same_on_gpu(function, [*tables, floats(3, 3) > 0], array([2, 0, 7], np.int32), x64=x64)


def test_keys_and_constant_tables():
    table = array([2**31 - 1, -1, 2**24 + 1, 0x7F800001, 1], np.int32)  # as float32, three NaNs and a subnormal

    def function(seed, i):
        keys = jax.random.split(jax.random.key(seed), 4)
        return keys[i], keys[i[0]], jnp.asarray(table)[i], (jnp.arange(5) * 2**28 + 1)[i]

    assert_same_on_gpu(function, np.int32(1), array([3, 0, 1, 4, 2], np.int32))


def test_known_starts_and_scalars():
    def function(x, i):
        scalar = lax.gather(x[0, 0], jnp.zeros((3, 0), np.int32), lax.GatherDimensionNumbers((), (), ()), ())
        whole = lax.dynamic_slice(x, (i, i), x.shape), lax.dynamic_update_slice(x, -x, (i, i))
        known = lax.dynamic_slice(x, (9, -9), (2, 2)), lax.dynamic_update_slice(x, x[:2, :2], (3, i))
        return scalar, whole, known, lax.dynamic_slice(x[0, 0], (), ()), lax.dynamic_update_slice(x[0, 0], x[1, 1], ())

    assert_same_on_gpu(function, floats(4, 5), np.int32(7))


def test_slices_in_loops_and_their_gradients():
    def loss(x, starts):
        def step(total, i):
            parts = x[i, :2], x[:, i], x[i], lax.dynamic_slice(x, (1, i, i), (2, 2, 3))
            return total + sum(jnp.sin(part).sum() for part in parts), x[0, 0, i]

        total, picked = lax.scan(step, 0.0, starts)
        return total + picked.prod()

    def function(x, large, starts):
        exact = lax.map(lambda i: large[i, 1:], starts)
        return jax.value_and_grad(loss)(x, starts), jax.vmap(loss, (None, 0))(x, starts.reshape(2, 2)), exact

    assert_same_on_gpu(function, floats(3, 4, 5), ints(3, 3) + 2**30, array([0, 2, 9, -1], np.int32))


def test_gathers_from_broadcasts():
    def function(x, i):
        wide = jnp.broadcast_to(x, (3, 3, 3))
        return wide[:, i], wide[..., i], (wide + 0)[:, :, i], jax.vmap(jnp.take, (1, 0))(wide, i)

    assert_same_on_gpu(function, floats(1, 3, 3), array([2, 0, 1], np.int32))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i % 4],
        lambda x, i: x[i[0] % 4, i[1] & 7],
        lambda x, i: x[jnp.arange(4), x.argmax(1)],
        lambda x, i: x[np.array([[3, -4]]), np.array([[7], [0]])],
        lambda x, i: x[jnp.clip(i, -4, 3)],
        lambda x, i: x[(i > 0).sum()],
        lambda x, i: lax.scan(lambda total, row: (total + row, total), x[0], x),
    ],
)
def test_indices_in_range_are_not_clamped(function):
    arguments = floats(4, 8), array([-7, 9, 2], np.int32)
    assert not rules_fired(function, *arguments) & CLAMPS
    assert_same_on_gpu(function, *arguments)


def test_filled_gather_is_clamped_once():
    fired = rules_fired(lambda x, i: x.at[i, i].get(mode="fill"), floats(4, 8), ints(3))
    assert "select_fill_value" in fired
    assert not fired & CLAMPS
