"""Callbacks fire as often, in the same order and with the same errors as on the CPU."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from support.compare import CPU, assert_equal, on_plain_cpu, plan_of

import metalsafe
from metalsafe.rewrites.samples import floats

pytestmark = [pytest.mark.engine, pytest.mark.on_gpu, pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")]
X = floats(3)
SCALAR = jax.ShapeDtypeStruct((), np.float32)


class Log:
    def __init__(self):
        self.entries = []

    def _record(self, label, value):
        self.entries.append((label, np.asarray(value, np.float64).round(3).tolist()))
        return np.float32(len(self.entries))

    def note(self, label, value):
        jax.debug.callback(lambda v: self._record(label, v) and None, value, ordered=True)

    def ask(self, label, value):
        return io_callback(lambda v: self._record(label, v), SCALAR, value, ordered=True)

    def note_if(self, flag, label, value):
        lax.cond(flag, lambda: self.note(label, value), lambda: None)

    def ask_if(self, flag, label, value):
        return lax.cond(flag, lambda: self.ask(label, value), lambda: np.float32(0))


def straight(log, x):
    first = log.ask("a", x * 2)
    log.ask("b", x)  # ready before "a", and unused
    return x + first + log.ask("c", first)


def in_branches(log, x):
    branches = [lambda: x + log.ask("0", x), lambda: x, lambda: x * log.ask("2", x[0])]
    return [lax.switch(k + (x[0] > 9), branches) for k in range(3)]


def every_step(log, x):
    return lax.scan(lambda c, row: (c + log.ask("step", c), c * row), x, jnp.arange(4.0), reverse=True)


def some_steps(log, x):
    def step(c, i):
        log.note_if(i % 4 == 0, "tick", c)
        return c * 0.9 + i, (c, i % 2 == 0)

    return lax.scan(step, x, jnp.arange(9), unroll=2)


def result_in_the_carry(log, x):
    def step(c, i):
        c = c + log.ask_if(i % 3 == 2, "tick", c)
        return c, c.sum()

    return lax.scan(step, x, jnp.arange(9), reverse=True)


def result_as_an_index(log, x):
    def step(i, table):
        return lax.dynamic_update_slice(table, x[:1] + i, (log.ask_if(i % 2 == 1, "row", i).astype(int),))

    return lax.fori_loop(0, 5, step, jnp.zeros(4))


def while_with_some(log, x):
    def step(state):
        log.note_if(state[0] % 3 == 0, "tick", state[0])
        return state[0] + 1, state[1] * 1.5

    return lax.while_loop(lambda state: state[1][0] < 40, step, (0, x))


def in_the_condition(log, x):
    return lax.while_loop(lambda c: log.ask("test", c) < 4, lambda c: c + 1, x)


def sometimes_in_the_condition(log, x):
    return lax.while_loop(lambda i: i + log.ask_if(i % 3 == 1, "test", i) < 9, lambda i: i + 1, x[0].astype(int))


def nested(log, x):
    def outer(c, i):
        def inner(j, c):
            return c + 0.1 + log.ask_if((i * 4 + j) % 7 == 3, "inner", i * 4 + j)

        c = lax.fori_loop(0, 4, inner, c)
        log.note_if(i == 2, "outer", c)
        return c, c

    return lax.scan(outer, x, jnp.arange(5))


def result_reaches_an_inner_while(log, x):
    """With the callback's result taken for 0, the inner loop would never end."""

    def step(c, i):
        stride = lax.cond(i == 2, lambda: log.ask("stride", i), lambda: np.float32(2))
        return c + lax.while_loop(lambda s: s < 5, lambda s: s + stride, np.float32(0)), None

    return lax.scan(step, x, jnp.arange(5))[0]


def beside_cpu_work(log, x):
    def step(c, i):
        log.note_if(i == 1, "tick", c)
        return c + jnp.linalg.eigvalsh(jnp.diag(c)), None

    log.note("before", x)
    result = lax.scan(step, x, jnp.arange(3))[0]
    log.note("after", result)
    return result


def under_vmap_and_grad(log, x):
    return jax.grad(lambda y: jax.vmap(lambda v: (log.note("each", v), v * v)[1])(y).sum())(x)


PROGRAMS = [
    straight, in_branches, every_step, some_steps, result_in_the_carry, result_as_an_index, while_with_some,
    in_the_condition, sometimes_in_the_condition, nested, result_reaches_an_inner_while, beside_cpu_work,
    under_vmap_and_grad,
]  # fmt: skip


@pytest.mark.parametrize("placement", ["gpu", "auto"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_number_order_and_results(program, placement):
    theirs, ours = Log(), Log()
    expected = on_plain_cpu(lambda x: program(theirs, x), X)
    jax.effects_barrier()
    with metalsafe.configure(placement=placement):
        function = metalsafe.jit(lambda x: program(ours, x))
        for _ in range(2):
            ours.entries.clear()
            assert_equal(function(X), expected)
            jax.effects_barrier()
            assert ours.entries == theirs.entries != []


def runs_in(function, *arguments):
    function(*arguments)
    before = metalsafe.stats()
    function(*arguments)
    return {name: metalsafe.stats()[name] - before[name] for name in ("gpu_runs", "cpu_runs", "callbacks", "crossings")}


@pytest.mark.parametrize("placement", ["gpu", "auto"])
def test_a_loop_stays_on_the_gpu_between_callbacks(placement):
    def function(x):
        def step(c, i):
            Log().note_if(i % 100 == 50, "tick", i)
            return jnp.sin(c), c

        return lax.scan(step, x, jnp.arange(300))

    with metalsafe.configure(placement=placement):
        runs = runs_in(metalsafe.jit(function), X)
    assert (runs["callbacks"], runs["cpu_runs"]) == (3, 0)
    assert runs["gpu_runs"] <= 14


def error_if(x, flag):
    """As Equinox does it."""

    def fail(value):
        raise ValueError(f"bad value {value.max():.1f}")

    return lax.cond(flag, lambda: jax.pure_callback(fail, jax.ShapeDtypeStruct(x.shape, x.dtype), x), lambda: x)


def test_a_check_costs_one_flag_until_it_fires():
    @metalsafe.jit
    def function(x):
        x = error_if(x, x[0] > 99)
        return lax.scan(lambda c, _: (error_if(c + 1, c.max() > 9), None), x * 2, length=4)[0]

    runs = runs_in(function, jnp.asarray(X))
    assert runs == {"gpu_runs": 1, "cpu_runs": 0, "callbacks": 0, "crossings": 1}
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"ValueError: bad value 11\.0"):
        function(np.full(3, 4, np.float32))
    assert_equal(function(X), X * 2 + 4)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: np.zeros(2, np.float32), "Incorrect output shape"),
        (lambda x: np.zeros(3, np.int32), "Incorrect output dtype"),
    ],
)
def test_a_failing_callback_raises_as_on_the_cpu(callback, message):
    def function(x):
        return jax.pure_callback(callback, jax.ShapeDtypeStruct((3,), np.float32), x) + 1

    with pytest.raises(Exception, match=message) as on_cpu:
        on_plain_cpu(function, X)
    with pytest.raises(on_cpu.type, match=message):
        metalsafe.jit(function)(X)


def test_an_unused_pure_callback_is_not_called():
    assert plan_of(lambda x: (jax.pure_callback(print, SCALAR, x), x + 1)[1], X) == ["GPU"]


def test_a_callback_gets_cpu_arrays_and_may_use_metalsafe():
    seen = []

    def callback(x, key):
        seen.append((x.devices(), jax.random.key_data(key).tolist()))
        return metalsafe.jit(lambda y: jnp.log(y == y))(x) + metalsafe.scan(lambda c, y: (c + y, c), 0.0, x)[1]

    function = metalsafe.jit(lambda x: io_callback(callback, x, x, jax.random.key(3)))
    assert_equal(function(X), np.cumsum(X) - X)
    assert seen == [({CPU}, [0, 3])]


def test_debug_print(capsys):
    metalsafe.scan(lambda c, x: (jax.debug.print("{} and {x:.1f}", c, x=x) or c + 1, None), 0, np.array([0.5, 1.5]))
    assert capsys.readouterr().out == "0 and 0.5\n1 and 1.5\n"


def test_checkify():
    def drain(level):
        return lax.scan(lambda c, _: (checkify.check(c > 0, "empty: {}", c) or c - 1, jnp.log(c)), level, length=4)[1]

    checked = metalsafe.jit(checkify.checkify(drain, errors=checkify.user_checks | checkify.float_checks))
    assert checked(9.0)[0].get() is None
    with pytest.raises(checkify.JaxRuntimeError, match=r"empty: -0\.5"):
        checked(1.5)[0].throw()


def test_ctrl_c_stops_a_loop_that_the_host_drives():
    def forever(x):
        def step(i):
            io_callback(lambda n: signal.raise_signal(signal.SIGINT) if n == 5 else None, None, i)
            return i + 1

        return lax.while_loop(lambda i: i >= 0, step, x)

    with pytest.raises(KeyboardInterrupt):
        metalsafe.jit(forever)(0)
