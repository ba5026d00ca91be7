"""A Pallas kernel with `interpret=True` is ordinary JAX code, so it runs on the GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from support.compare import assert_same_on_gpu

import metalsafe

pytestmark = [pytest.mark.engine, pytest.mark.on_gpu]
X = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def whole(x, interpret=True):
    def kernel(source, result):
        result[...] = jnp.cumsum(source[...], axis=1)

    return pl.pallas_call(kernel, out_shape=like(x), interpret=interpret)(x)


def tiled_product(x):
    def kernel(left, right, result):
        @pl.when(pl.program_id(2) == 0)
        def _():
            result[...] = jnp.zeros_like(result)

        result[...] += left[...] @ right[...]

    tiles = [pl.BlockSpec((4, 4), lambda i, j, k: (i, k)), pl.BlockSpec((4, 4), lambda i, j, k: (k, j))]
    specs = {"in_specs": tiles, "out_specs": pl.BlockSpec((4, 4), lambda i, j, k: (i, j))}
    return pl.pallas_call(kernel, out_shape=like(x), grid=(2, 2, 2), interpret=True, **specs)(x, x.T)


def ragged_tiles(x):
    def kernel(source, first, second):
        first[...], second[...] = source[...] * pl.program_id(0), -source[...]

    rows = pl.BlockSpec((3, 8), lambda i: (i, 0))
    specs = {"in_specs": [rows], "out_specs": [rows, rows]}
    return pl.pallas_call(kernel, out_shape=[like(x)] * 2, grid=(3,), interpret=True, **specs)(x)


def in_place(x):
    def kernel(_, result):
        result[pl.ds(2 * pl.program_id(0), 1), :] += 1

    return pl.pallas_call(kernel, out_shape=like(x), grid=(3,), input_output_aliases={0: 0}, interpret=True)(x)


def mapped(x):
    return jax.vmap(whole)(x.reshape(2, 4, 8))


@pytest.mark.parametrize("function", [whole, tiled_product, ragged_tiles, in_place, mapped])
def test_an_interpreted_kernel_runs_on_the_gpu(function):
    assert_same_on_gpu(function, X)


def test_a_kernel_that_is_not_interpreted_raises_as_on_the_cpu():
    with metalsafe.configure(fallback="quiet"), pytest.raises(ValueError, match="Only interpret mode"):
        metalsafe.jit(lambda x: whole(x, interpret=False))(X)
