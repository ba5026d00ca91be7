from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same, assert_same_on_gpu
from support.forms import assert_forms, draw, looped, plugin_operations


def random_dot(rng, dtype):
    """Any numbers of batch, contracted and free axes, in any order, with one operand a broadcast."""
    batch, summed, left, right = ([(kind, i) for i in range(rng.integers(3))] for kind in "bclr")
    sizes = {axis: int(rng.integers(1, 4)) for axis in batch + summed + left + right}
    orders = [[axes[i] for i in rng.permutation(len(axes))] for axes in (batch + summed + left, batch + summed + right)]
    numbers = tuple(tuple([order.index(axis) for axis in axes] for order in orders) for axes in (summed, batch))
    x_shape, y_shape = ([sizes[axis] for axis in order] for order in orders)
    narrow = [size if rng.random() < 0.6 else 1 for size in x_shape]

    def dot(x, y):
        return lax.dot_general(jnp.broadcast_to(x, x_shape), y, numbers)

    return dot, draw(rng, narrow, dtype), draw(rng, y_shape, dtype)


def test_any_dimension_numbers(seed=0):
    rng = np.random.default_rng(seed)
    assert_forms([random_dot(rng, dtype) for dtype in [np.float32] * 20 + [np.int32, np.uint8, bool] * 3])


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint64])
def test_integer_products_wrap_as_on_the_cpu(dtype):
    rng = np.random.default_rng(1)
    x, y = draw(rng, (7, 2100), dtype), draw(rng, (2100, 6), dtype)
    extreme = np.full((7, 2100), np.iinfo(dtype).min or np.iinfo(dtype).max, dtype)
    x, y = np.concatenate([x, extreme]), np.concatenate([y, extreme.T], 1)
    assert_same_on_gpu(jnp.matmul, x, y, x64=dtype is np.uint64)


def test_long_wide_and_bounded_integer_products():
    rng = np.random.default_rng(2)
    small = draw(rng, (30, 40), np.int32), draw(rng, (40, 30), np.int32)
    assert_forms(
        [
            (jnp.matmul, draw(rng, (260, 600), np.int16), draw(rng, (600, 261), np.int16)),
            (lambda x, y: (x % 1000) @ (y % 70001 - 70000), *small),
            (lambda x, y: (x > 0).astype(np.int32) @ (y & 7), *small),
            (jnp.matmul, draw(rng, (2, 9, 5), bool), draw(rng, (2, 5, 8), bool)),
        ]
    )


def test_mixed_types():
    rng = np.random.default_rng(3)
    types = [
        (np.int8, np.int8, np.int32),
        (np.uint8, np.uint8, np.int32),
        (np.int8, np.int8, np.float32),
        (bool, bool, np.int32),
        (np.int16, np.float32, np.float32),
        (np.float16, np.float32, np.float32),
        (jnp.bfloat16, jnp.bfloat16, np.float32),
        (np.float32, np.float32, np.float16),
    ]
    assert_forms(
        [(partial(lax.dot, preferred_element_type=c), draw(rng, (5, 9), a), draw(rng, (9, 6), b)) for a, b, c in types]
    )


def test_gradients_through_pooled_products():
    rng = np.random.default_rng(4)
    w, x = draw(rng, (4, 4)), draw(rng, (4, 4, 4))
    pooled = [jax.grad(lambda w, x, axis=axis: jnp.sin((x @ w).mean(axis)).sum(), (0, 1)) for axis in range(3)]
    shared = jax.grad(lambda k, q: jnp.sin(jnp.einsum("bhqd,bkd->bhqk", q, k)).sum())
    assert_forms([*((f, w, x) for f in [*pooled, looped(pooled[1])]), (shared, x, draw(rng, (4, 2, 3, 4)))])


def test_ragged_dot_and_its_gradient():
    rng = np.random.default_rng(5)
    both = jax.value_and_grad(lambda x, y, sizes: jnp.sin(lax.ragged_dot(x, y, sizes)).sum(), (0, 1))
    assert_same_on_gpu(both, draw(rng, (7, 3)), draw(rng, (3, 3, 4)), np.array([2, 0, 4], np.int32))


def test_types_that_the_gpu_lacks_still_give_the_result():
    x = draw(np.random.default_rng(6), (2, 3, 4), np.float64)
    assert assert_same(lambda x: jnp.einsum("bij,bij->b", x, x), x, x64=True)


def test_a_plain_product_is_left_alone():
    assert plugin_operations(jnp.matmul, *[np.ones((3, 3), np.float32)] * 2) == ["matmul"]
