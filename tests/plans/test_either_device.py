"""Results are right whichever device wins a program's paired call."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support.compare import CPU, GPU, assert_equal, on_plain_cpu
from support.winners import won_by

import metalsafe
from metalsafe.compat.arrays import placement_of
from metalsafe.compat.names import enable_x64
from metalsafe.rewrites.samples import floats

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")]
X = floats(4, 4) / 3


@pytest.fixture(autouse=True, params=["GPU", "CPU"])
def winner(request, tmp_path):
    with metalsafe.configure(placement="fastest", cache_dir=tmp_path), won_by(lambda: request.param) as chosen:
        yield
    assert chosen or request.node.originalname == "test_keys_and_weak_types", "no call was paired"


def chain(call, state, calls=4):
    for _ in range(calls):
        state = call(state)
    return state


def step(x):
    return jnp.tanh(x @ x.T) + jnp.log(x > -9)


def split(x):
    return step(x) * lax.linalg.eigh(x + x.T)[1].max() / 4


def with_keys(state):
    key, total, weak = state
    key, other = jax.random.split(key)
    return key, total + jax.random.bits(other, (3,)), weak + 1


def scanned(x):
    x, rows = lax.scan(lambda c, s: (jnp.sin(c @ c) * s, c[0]), x * 2, jnp.linspace(0.5, 1, 37), reverse=True)
    return x + rows[3] - rows[30]


def converging(x):
    trips, y = lax.while_loop(lambda s: s[1].max() < 300, lambda s: (s[0] + 1, s[1] * 1.25 + 1), (0, abs(x)))
    return jnp.sin(y / 300 + trips)


@pytest.mark.parametrize("function", [step, split, scanned, converging])
def test_a_chain_of_calls(function):
    expected = chain(functools.partial(on_plain_cpu, function), X)
    assert_equal(chain(metalsafe.jit(lambda x: function(x)), X), expected, slack=30)


def test_keys_and_weak_types():
    state = jax.random.wrap_key_data(np.uint32([0, 7])), np.zeros(3, np.uint32), 0
    assert_equal(chain(metalsafe.jit(with_keys), state), chain(functools.partial(on_plain_cpu, with_keys), state))


def test_float64_beside_float32():
    def function(state):
        return step(state[0]), state[1] + state[0].sum()

    with enable_x64(True):
        state = X, np.float64(1)
        expected = chain(functools.partial(on_plain_cpu, function), state)
        assert_equal(chain(metalsafe.jit(function), state), expected, slack=1e5)


def test_donation_harms_no_other_array():
    function = metalsafe.jit(lambda x, kept: (step(x) * kept, kept), donate_argnums=0)
    x, kept, copies = jax.device_put(X), jax.device_put(X), []
    for _ in range(4):
        x, same = function(x, kept)
        copies.append((same, np.array(x), np.asarray(x)))
    assert_equal(x, chain(functools.partial(on_plain_cpu, lambda x: step(x) * X), X), slack=30)
    for same, copy, view in copies:
        np.testing.assert_array_equal(same, X)
        np.testing.assert_array_equal(view, copy)


def test_committed_arguments_give_committed_results():
    function, x = metalsafe.jit(lambda x: step(x)), jax.device_put(X, GPU)
    for _ in range(4):
        x = function(x)
        assert placement_of(x)[1] and x.devices() == {GPU}
    assert_equal(x, chain(functools.partial(on_plain_cpu, step), X), slack=30)
    assert function(jax.device_put(X, CPU)).devices() == {CPU}


def test_callbacks_fire_once_and_in_order():
    def run(jit):
        log = []

        def note(label, value):
            io_callback(lambda value: log.append((label, int(value))), None, value, ordered=True)

        def looped(n):
            def trip(total, i):
                lax.cond(i % 7 == 0, lambda: note("trip", total), lambda: None)
                return total + (jnp.sin(X * i) @ X).argmax() + 1, None

            return lax.scan(trip, n, jnp.arange(20))[0]

        first, second = jit(looped), jit(lambda n: (note("step", n), n % 11)[1])
        chain(lambda n: second(first(n)), np.int32(0), calls=6)
        jax.effects_barrier()
        return log

    with jax.default_device(CPU):
        expected = run(jax.jit)
    assert run(metalsafe.jit) == expected


def test_threads_share_a_program():
    function = metalsafe.jit(lambda x: scanned(step(x)))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: chain(function, X * scale, 4), [1, 2, 3, 4]))
    for scale, result in enumerate(results, 1):
        expected = chain(functools.partial(on_plain_cpu, lambda x: scanned(step(x))), X * scale, 4)
        assert_equal(result, expected, slack=30)


def test_a_function_that_was_compiled_ahead_of_time():
    constant = floats(40, 4)  # large enough for later JAX to make an argument of it

    def function(x):
        return step(x) + (constant @ x)[:4]

    compiled = metalsafe.jit(function).lower(X).compile()
    assert_equal(chain(compiled, X), chain(functools.partial(on_plain_cpu, function), X), slack=30)


def test_eager_operations_and_pmap(everywhere):
    def program():
        x = chain(lambda x: jnp.cos(x @ x) * 0.5, jnp.asarray(X), 5)
        return chain(jax.pmap(lambda x: lax.psum(x * 0.9, "i"), "i"), x[None], 5)

    with jax.default_device(CPU):
        expected = chain(lambda x: jnp.cos(x @ x) * 0.5, jnp.asarray(X), 5)[None] * 0.9**5
    np.testing.assert_allclose(program(), expected, rtol=1e-4)


def test_the_users_transfer_guard_is_not_tripped():
    function, x = metalsafe.jit(lambda x: step(x)), jax.device_put(X)
    with jax.transfer_guard("disallow"):
        x = chain(function, x)
    assert_equal(x, chain(functools.partial(on_plain_cpu, step), X), slack=30)
