"""Random bits equal the CPU's."""

import jax
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu

KEY = np.array([0x9E3779B9, 7], np.uint32)
# The counter's lower words are about to wrap around.
STATE = np.array([0xFFFFFFFF, 0x12345678, 0xFFFFFFFE, 0xFFFFFFFF], np.uint32)


@pytest.mark.parametrize("partitionable", [False, True])
def test_threefry(partitionable):
    def function(key):
        batched = jax.vmap(lambda key: jax.random.bits(key, (701,)))(jax.random.split(key, 3))
        return jax.random.bits(key, (3, 1001), np.uint16), batched, jax.random.normal(jax.random.key(3), (5,))

    with jax.threefry_partitionable(partitionable):
        assert_same_on_gpu(function, KEY)


def test_a_million_values():
    assert_same_on_gpu(lambda key: jax.random.bits(key, (1000, 1000)), KEY)


@pytest.mark.parametrize("algorithm", ["RNG_DEFAULT", "RNG_THREE_FRY"])
def test_bit_generator(algorithm):
    forms = [((3, 5), np.uint32), ((3, 4), np.uint8), ((), np.uint16), ((3,), np.uint64)]

    def function(state):
        return [
            lax.rng_bit_generator(state, *form, algorithm=getattr(lax.RandomAlgorithm, algorithm)) for form in forms
        ]

    assert_same_on_gpu(function, STATE, x64=True)


def test_bit_generator_with_a_wide_state():
    philox = lax.RandomAlgorithm.RNG_PHILOX
    assert_same_on_gpu(
        lambda state: lax.rng_bit_generator(state, (9,), algorithm=philox), STATE.view(np.uint64), x64=True
    )


def test_rbg_keys():
    def function(seed):
        keys = jax.random.split(jax.random.key(seed, impl="rbg"))
        return jax.vmap(lambda key: jax.random.uniform(key, (4,)))(keys)

    assert_same_on_gpu(function, np.int32(5))
