from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.forms import assert_forms, draw, looped, special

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
