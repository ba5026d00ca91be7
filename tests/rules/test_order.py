from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same, assert_same_on_gpu
from support.forms import assert_forms, assert_repair_is_equal, draw, hazards_of, looped, repaired, shaped, special

from metalsafe.compat.names import enable_x64
from metalsafe.rewrites.algorithms import selection
from metalsafe.rewrites.rules import order

FLOATS = [np.float32, np.float16, jnp.bfloat16]


def test_keys_and_operands_of_every_type():
    rng = np.random.default_rng(0)
    shape = (20, 3)
    keys = draw(rng, shape, bool), special(rng, shape), draw(rng, shape, np.int64) // 2**62 + 2**40
    carried = [draw(rng, shape, dtype) for dtype in (np.uint32, np.int32, np.uint64, np.int8, np.float16)]
    forms = [(partial(lax.sort, dimension=0, num_keys=count), (*keys, *carried)) for count in (1, 3)]
    close = [np.iinfo(dtype).max - rng.permutation(9).astype(dtype) for dtype in (np.int32, np.uint32, np.uint64)]
    assert_forms([*forms, *((jnp.sort, x) for x in close)], x64=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_and_nans(dtype):
    rng = np.random.default_rng(1)
    x, y = special(rng, 30, dtype), special(rng, 30, dtype)
    assert_forms(
        [
            (lambda x: (jnp.argsort(x), jnp.argsort(x, descending=True), jnp.signbit(jnp.sort(x))), x),
            (lambda x, y: [p.bind(x, y) for p in (lax.eq_to_p, lax.lt_to_p, lax.le_to_p)], x, y),
            (lambda x, y: jnp.searchsorted(jnp.sort(x), y, side="right"), x, y),
            (partial(lax.top_k, k=30), x),
        ]
    )


def test_top_k():
    rng = np.random.default_rng(2)
    top = partial(lax.top_k, k=3)
    forms = [(top, draw(rng, (2, 9), dtype)) for dtype in (np.int32, np.uint32, np.int64, np.int8, np.uint16, bool)]
    forms += [(f, draw(rng, (5, 6))) for f in (jax.vmap(top, 1), looped(top), jax.grad(lambda x: top(x)[0].sum()))]
    assert_forms(forms, x64=True)


@pytest.mark.parametrize(("dtype", "k"), [(np.float32, 9), (jnp.bfloat16, 3), (np.int32, 2)])
def test_top_k_by_runs_keeps_ties_and_special_values(monkeypatch, dtype, k):
    monkeypatch.setattr(selection, "_LAUNCH", 0)  # so that short rows are divided, and more than once
    rng = np.random.default_rng(5)
    x = draw(rng, (4, 1531), dtype)
    x[1] = special(rng, 1531, dtype) if dtype != np.int32 else 2**30 + rng.integers(3, size=1531)
    x[2], x[3] = -np.inf if dtype != np.int32 else -(2**31), np.sort(x[3])
    assert "reduce_min" in [op.name for op in repaired(partial(lax.top_k, k=k), x).block.ops]
    assert_same_on_gpu(partial(lax.top_k, k=k), x)
    selection._cheapest.cache_clear()


def test_top_k_of_long_rows_sorts_little():
    ops = repaired(partial(lax.top_k, k=10), shaped(256, 100_003)).block.ops
    assert sum(op.output.shape[1] for op in ops if op.name == "sort") < 1500


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_long_sorts_of_64_bit_integers(dtype):
    rng = np.random.default_rng(6)
    x = draw(rng, 300, dtype)
    x[100:] = x[:200] ^ (rng.integers(2, size=200).astype(dtype) << dtype(31))  # ties, and equal upper halves
    forms = [(lambda x: (jnp.sort(x), jnp.argsort(x), jnp.argsort(x & dtype(7)), lax.top_k(x, 3)), x)]
    assert_forms([*forms, (lambda x: lax.sort((x >> dtype(62), x), num_keys=2), x)], x64=True)
    with enable_x64(True):
        assert hazards_of(jnp.argsort, shaped(512, dtype=np.int64)) == []
        assert {op.output.dtype.itemsize for op in repaired(jnp.sort, x).block.ops if op.name == "sort"} == {4}


def test_sorts_of_many_columns(monkeypatch):
    assert hazards_of(partial(jnp.argsort, axis=0), shaped(3, 2**22 + 1)) == []
    monkeypatch.setattr(order, "_MOST_SORTS", 4)
    x = special(np.random.default_rng(7), (3, 5, 3))
    assert_repair_is_equal(lambda x: [jnp.argsort(x, axis) for axis in range(3)], x, rule="sort_as_rows")


def test_ties_in_approximate_top_k_are_the_cpus():
    x = np.random.default_rng(8).integers(4, size=(3, 200)).astype(np.float32)
    both = (lax.approx_max_k, lax.approx_min_k)
    assert_same_on_gpu(lambda x: [lax.approx_max_k(x, 5), *(f(y, 1) for f in both for y in (x, x.T))], x)
    assert_same(lambda x: [f(x, 5) for f in both], x.astype(jnp.bfloat16))


def test_approximate_top_k():
    rng = np.random.default_rng(3)
    options = [{}, {"reduction_dimension": 0}, {"aggregate_to_topk": False}]
    functions = [partial(f, k=3, **more) for f in (lax.approx_max_k, lax.approx_min_k) for more in options]
    assert_forms([(function, draw(rng, (5, 400))) for function in functions])


def test_sorting_of_constants_and_its_gradient():
    rng = np.random.default_rng(4)
    assert_forms(
        [
            (lambda x: lax.sort((x, jnp.arange(6) * 16777217 - 5)), draw(rng, 6)),
            (jax.grad(lambda x: (jnp.sort(x, 0) * jnp.arange(3.0)[:, None]).sum()), draw(rng, (3, 4))),
            (lambda x: jnp.unique(x, size=6), special(rng, 9)),
        ]
    )
