"""Equinox records the type of a jitted function, adds primitives, and finds its own errors by their text."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metalsafe

eqx = pytest.importorskip("equinox")
internal = pytest.importorskip("equinox.internal")


def test_error_if_costs_one_flag_and_raises_as_on_the_cpu(everywhere):
    @eqx.filter_jit
    def root(x):
        return jax.vmap(lambda y: jnp.sqrt(eqx.error_if(y, y < 0, "a negative argument")))(x)

    x = jnp.array([4.0, 9.0])
    root(x)
    before = metalsafe.stats()
    assert root(x).tolist() == [2, 3]
    names = ("gpu_runs", "cpu_runs", "callbacks", "crossings")
    assert [metalsafe.stats()[name] - before[name] for name in names] == [1, 0, 0, 1]
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="a negative argument") as on_cpu:
        root(np.array([4.0, -9.0], np.float32))
    with pytest.raises(on_cpu.type, match="a negative argument"):
        root(-x)


def test_a_checkpointed_loop_and_its_gradient_stay_on_the_gpu():
    def power(x):
        def step(state):
            return state[0] + 1, state[1] * x

        return internal.while_loop(lambda state: state[0] < 3, step, (0, x), max_steps=4, kind="checkpointed")[1]

    with metalsafe.configure(fallback="error"):
        assert metalsafe.jit(jax.value_and_grad(power))(2.0) == (16, 32)
