"""macOS ends a long GPU call, and jax-metal then returns garbage. Under metalsafe no call is that long."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import needs_emulator
from support.compare import arrays, assert_equal, on_plain_cpu

import metalsafe
from metalsafe.emulator import clock
from metalsafe.reports import notices

pytestmark = [pytest.mark.engine, needs_emulator]
SIDE = 100  # a product of two such matrices takes the GPU a tenth of a second, and the CPU twice that
MACHINE = clock.Machine(
    gpu=clock.Speeds(call=1e-4, trip=1e-4, flops=2e7), cpu=clock.Speeds(call=1e-4, trip=1e-4, flops=1e7), watchdog=1.5
)
RNG = np.random.default_rng(0)
X, TALL = (RNG.normal(0, SIDE**-0.5, (rows, SIDE)).astype(np.float32) for rows in (SIDE, 30 * SIDE))


def layers(count, y, x):
    for _ in range(count):
        y = jnp.tanh(y @ x) + x
    return y


def training(x, _):
    def step(weights, rate):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(x @ w) - x) ** 2))(weights)
        return weights - rate * gradient, loss

    return lax.scan(step, x.T, jnp.linspace(1.0, 0.5, 15))


def one_product(x, tall):
    return tall @ x


def straight_line(x, _):
    return layers(24, x, x)


def long_trips(x, _):
    return lax.fori_loop(0, 2, lambda _, y: layers(17, y, x), x)


def huge_product_in_a_loop(x, tall):
    return lax.scan(lambda y, _: (jnp.tanh(y @ x), y[0]), tall, length=2)


def open_loop(x, _):
    return lax.while_loop(lambda s: s[0] < 25 + x[0, 0], lambda s: (s[0] + 1, layers(1, s[1], x)), (0.0, x))


def loop_in_a_cond(x, _):
    return lax.cond(x[0, 0] < 1, lambda: lax.fori_loop(0, 25, lambda _, y: layers(1, y, x), x), lambda: -x)


def long_loop_in_a_loop(x, _):
    """Only the data tells that each trip of the outer loop is long."""

    def inner(_, y):
        return lax.fori_loop(0, (1000.5 + x[0, 0]).astype(int), lambda _, z: jnp.tanh(z @ x) + x[:2], y)

    return lax.fori_loop(0, 2, inner, x[:2])


PROGRAMS = [training, one_product, straight_line, long_trips, huge_product_in_a_loop, open_loop, loop_in_a_cond]
PROGRAMS += [long_loop_in_a_loop]


@pytest.fixture(scope="module")
def charged(tmp_path_factory):
    with clock.running(MACHINE, virtual=True) as charged, metalsafe.configure(cache_dir=tmp_path_factory.mktemp("s")):
        metalsafe.jit(jnp.sin)(X)  # measures the machine
        yield charged


def test_a_short_call_is_right_however_often_it_is_made(charged):
    step = jax.jit(lambda x: layers(10, x, x))
    for _ in range(3):
        assert_equal(step(X), on_plain_cpu(lambda x: layers(10, x, x), X))


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_long_call_gives_garbage_on_the_bare_plugin(charged, program):
    bare = jax.jit(lambda *x: program(*x))
    for _ in range(2):
        assert all((result > 1e9).all() for result in arrays(bare(X, TALL)))


@pytest.mark.parametrize("guard", ["remember", "off"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_under_metalsafe_the_gpu_gets_it_right(charged, program, guard):
    start = charged["cpu"]
    expected, repaired = on_plain_cpu(program, X, TALL), metalsafe.jit(lambda *x: program(*x))
    on_cpu_alone = charged["cpu"] - start
    with metalsafe.configure(guard=guard):
        assert_equal(repaired(X, TALL), expected)
        before = dict(charged)
        assert_equal(repaired(X, TALL), expected)
    assert charged["gpu"] - before["gpu"] > 0.95 * on_cpu_alone / 2 > MACHINE.watchdog
    assert charged["cpu"] - before["cpu"] < 0.05 * on_cpu_alone


@pytest.mark.parametrize("program", [straight_line, open_loop])
def test_an_exported_function_that_would_need_cuts_runs_on_the_cpu(charged, everywhere, program):
    with metalsafe.configure(guard="off"):
        exported = jax.export.export(jax.jit(lambda x: program(x, None)))(X)
        notices.forget()
        with pytest.warns(metalsafe.FallbackWarning, match="call_exported"):
            assert_equal(exported.call(X), on_plain_cpu(program, X, None))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_many_calls_of_a_short_exported_function_are_cut(charged, everywhere, in_a_loop):
    def program(step, x):
        if in_a_loop:
            return lax.fori_loop(0, 8, lambda _, y: step(y, x), x)
        return functools.reduce(step, [x] * 9)

    with metalsafe.configure(guard="off"):
        step = functools.partial(layers, 3)
        exported, start = jax.export.export(jax.jit(step))(X, X), charged["gpu"]
        result = jax.jit(functools.partial(program, exported.call))(X)
        assert_equal(result, on_plain_cpu(functools.partial(program, step), X))
    assert charged["gpu"] - start > MACHINE.watchdog
