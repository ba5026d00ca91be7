"""Scatters, and writes into bool arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same, assert_same_on_gpu, rules_fired
from test_indexing import INDEX_TYPES, wild

from metalsafe.rewrites.samples import array, floats, ints

WINDOWS = lax.ScatterDimensionNumbers((1, 2), (), (1, 0))
ELEMENTS = lax.ScatterDimensionNumbers((), (0,), (0,))


@pytest.mark.parametrize("dtype", INDEX_TYPES)
def test_every_index_type_and_mode(dtype):
    def function(x, i, u):
        pairs, modes = jnp.stack([i, jnp.roll(i, 1)], 1), ["clip", "drop", "promise_in_bounds"]
        elements = [lax.scatter_max(x[0], i[:, None], u[:, 0, 0], ELEMENTS, mode=mode) for mode in modes]
        modes = modes[1:] if dtype in (np.uint32, np.uint64) else modes
        return elements, [lax.scatter_add(x, pairs, u, WINDOWS, mode=mode) for mode in modes]

    i = wild(dtype)
    assert_same_on_gpu(function, floats(5, 6), i, floats(len(i), 2, 3), x64=i.itemsize == 8)


def test_windows_clipped_by_unsigned_indices_run_on_the_cpu():
    def function(x, i, u):
        return lax.scatter_add(x, i, u, WINDOWS, mode="clip")

    assert assert_same(function, floats(5, 6), ints(4, 2, dtype=np.uint32), floats(4, 2, 3))


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_apply_with_duplicates(mode):
    def function(x, n, flags, i):
        return (
            x.at[i].apply(jnp.cos, mode=mode),
            x.at[1:, i].apply(lambda v: v * v + 1, mode=mode),
            x.at[::2].apply(lambda v: v * 2, mode=mode),
            x.at[...].apply(jnp.sin),
            n.at[i].apply(lambda v: v * 3 + 1, mode=mode),
            flags.at[i].apply(jnp.logical_not, mode=mode).sum(),
            jax.vmap(lambda row, k: row.at[k].apply(jnp.exp, mode=mode))(x, i[:4]),
            lax.fori_loop(0, 2, lambda k, y: y.at[i + k].apply(lambda v: v - 1, mode=mode), x),
        )

    assert_same_on_gpu(function, floats(4, 3), ints(4) + 2**25, floats(4) > 0, array([2, 0, 2, 9, 2, -9], np.int32))


def test_body_that_reads_the_update_goes_in_order():
    body = jax.make_jaxpr(lambda old, new: old * 2 - new)(np.float32(0), np.float32(0)).jaxpr

    def function(x, i, u):
        (scatter,) = jax.make_jaxpr(lambda: lax.scatter(x, i, u, WINDOWS))().eqns
        return scatter.primitive.bind(x, i, u, **scatter.params | {"update_jaxpr": body})

    assert_same_on_gpu(function, floats(4, 5), array([[0, 0], [1, 1], [4, 0], [0, 0]], np.int32), floats(4, 2, 2))


def test_bool_writes():
    def function(x, i):
        u = ~x[:2]
        written = x.at[i].set(u), x.at[i].max(u), x.at[i].min(u), x.at[:, i].set(True)
        updated = lax.dynamic_update_slice(x, u, (i[0], 0))
        looped = lax.fori_loop(0, 3, lambda k, y: y.at[k, k].set(~y[k, 0]), x)
        stacked = lax.scan(lambda y, row: (y ^ row, (y, lax.map(jnp.logical_not, row))), x[0], x, reverse=True)
        return jax.tree.map(jnp.logical_not, (written, updated, looped, stacked))

    assert_same_on_gpu(function, floats(4, 4) > 0, array([3, 1], np.int32))


def test_scans_convert_their_bools_once():
    fired = rules_fired(lambda x: lax.map(lambda row: row > 0, x), floats(4, 2))
    assert "stack_bools_as_int32" in fired
    assert "write_bools_as_int32" not in fired


def test_whole_arrays_and_broadcasts():
    def function(x, u, i):
        whole = [getattr(x.at[...], name)(u) for name in ("set", "add", "mul", "min", "max")]
        wide = jnp.broadcast_to(u[:1], x.shape)
        batched = jax.vmap(lambda y, v: y.at[...].add(v))(x, u), jax.vmap(lambda y, k: y.at[k].add(1.0))(wide, i)
        return whole, batched, x[0, 0].at[...].mul(3.0), x.at[:, i].add(wide), wide.at[:, i].add(x)

    assert_same_on_gpu(function, floats(3, 3), floats(3, 3).T + 1, array([2, 0, 2], np.int32))


@pytest.mark.skipif(not hasattr(lax, "scatter_sub"), reason="this JAX has no scatter that subtracts")
def test_subtract():
    def function(tables, i):
        return [(x.at[i].subtract(x[:3]), x.at[...].subtract(x[::-1])) for x in tables]

    assert_same_on_gpu(function, [floats(4), ints(4, dtype=np.uint8)], array([1, 1, 9], np.int32))
