"""Every kind of operation on arrays of more than 16 axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same, plan_of
from support.forms import assert_repair_is_equal, draw, hazards_of

from metalsafe.rewrites.algorithms import geometry

RANK = 17
rng = np.random.default_rng(0)


def forms(rank):
    """Functions of an array with that many axes of size 2, and of that many indices, some out of range."""
    odd = tuple(range(1, rank, 2))
    thin = tuple(slice(1) if axis in odd else slice(None) for axis in range(rank))
    return [
        lambda x, i: x.T,
        lambda x, i: lax.reshape(x, (2, x.size // 2), (*odd, *range(0, rank, 2))),
        lambda x, i: jnp.where(x > 0, x[thin], lax.broadcasted_iota(x.dtype, x.shape, 3)),
        lambda x, i: (x.sum(odd), x.max((1, 2)), x.argmin(2)),
        lambda x, i: (jnp.flip(x, odd), x[(1,) * rank], lax.pad(x[thin], 2.0, [(a % 2, 0, 0) for a in range(rank)])),
        lambda x, i: (jnp.argsort(x, 1), jnp.cumsum(x, 2), jnp.concatenate([x, -x], 1)),
        lambda x, i: jnp.einsum(x, [*range(rank)], x[(0,) * (rank - 3)], [4, 1, rank], [*range(2, rank + 1)]),
        lambda x, i: (x[tuple(i)], x[:, i, :, i[::-1]], x.at[..., i[:2], :1].get(mode="fill")),
        lambda x, i: (x.at[tuple(i % 2)].set(9), x.at[:, i].add(1), x.at[..., i[:2], :1].mul(3, mode="clip")),
        lambda x, i: jnp.take_along_axis(x, (x > 0).astype(np.int32), 2),
        lambda x, i: (lax.dynamic_slice(x, i, x[thin].shape), lax.dynamic_update_slice(x, -x[thin], i)),
        lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice_in_dim(x, i[0], 1, 2), i[::-1]),
        lambda x, i: lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint8)[..., ::-1], np.int32),
        lambda x, i: lax.scan(lambda y, row: (y - row, y), x[0], x, reverse=True),
        lambda x, i: lax.cond(i[0] > 0, lambda: x * 2, lambda: jnp.flip(x, 0)),
    ]


def all_forms(rank):
    def function(flat, indices):
        results = [form(flat.reshape((2,) * rank), indices) for form in forms(rank)]
        return jax.tree.map(jnp.ravel, results)

    return function, draw(rng, 2**rank), np.resize(np.int32([1, 0, 5, 1, -1, -7, 0]), rank)


def test_the_values_at_a_lower_limit(monkeypatch):
    """XLA takes very long to compile the reference at the real one."""
    monkeypatch.setattr(geometry, "MOST_AXES", 7)
    assert_repair_is_equal(*all_forms(9), rule="merge_axes")


@pytest.mark.parametrize("rank", [RANK - 2, RANK + 2])
def test_the_plugin_gets_no_more_than_sixteen(rank):
    assert hazards_of(*all_forms(rank), macos=14) == []


def test_an_argument_of_many_axes_takes_to_the_cpu_only_what_shares_it():
    def function(x):
        return jnp.sin(jnp.cos(x * 2).sum(range(1, RANK)))

    x = draw(rng, (2, 3) + (1,) * (RANK - 2))
    assert "more than 16 axes" in str(assert_same(function, x)[0])
    assert plan_of(function, x) == ["CPU", "GPU"]
