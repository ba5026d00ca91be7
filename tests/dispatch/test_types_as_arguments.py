"""JAX lets a ShapeDtypeStruct stand for an argument whose value is never used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu, on_plain_cpu

import metalsafe

pytestmark = [pytest.mark.engine, pytest.mark.on_gpu]
X = np.arange(4, dtype=np.float32)
TYPES = {
    "vector": jax.ShapeDtypeStruct((3,), jnp.float32),
    "scalar": jax.ShapeDtypeStruct((), jnp.int32),
    "complex": jax.ShapeDtypeStruct((2,), jnp.complex64),
    "key": jax.eval_shape(jax.random.key, 0),
    "terabytes": jax.ShapeDtypeStruct((1 << 20, 1 << 20), jnp.float32),
}


@jax.jit
def scaled(x, like):
    return x * (like.ndim + 2)


@pytest.mark.parametrize("like", TYPES.values(), ids=TYPES)
def test_any_type_can_be_passed_to_an_inner_jit(like):
    assert_same_on_gpu(lambda x: scaled(x, like), X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, like: lax.scan(lambda y, _: (scaled(y, like), None), x, length=2)[0],
        lambda x, like: lax.cond(x[0] < 1, lambda y: scaled(y, like), jnp.sin, x),
        lambda x, like: jax.grad(lambda y: jax.checkpoint(lambda z: jnp.sin(scaled(z, like)))(y).sum())(x),
        lambda x, like: jax.vmap(lambda y: scaled(y, like))(x),
        lambda x, like: jax.jit(lambda y, z: (y + 1, z * 2))(x, like)[0],
    ],
    ids=["scan", "cond", "checkpoint", "vmap", "unused result"],
)
def test_it_can_be_passed_from_anywhere(function):
    assert_same_on_gpu(lambda x: function(x, TYPES["vector"]), X)


def test_using_its_value_raises_as_on_the_cpu():
    def function(x):
        return jax.jit(lambda y, like: y + like.sum())(x, TYPES["vector"])

    with pytest.raises(Exception, match="ShapeDtypeStruct") as on_cpu:
        on_plain_cpu(function, X)
    with pytest.raises(on_cpu.type, match="ShapeDtypeStruct"):
        metalsafe.jit(function)(X)
