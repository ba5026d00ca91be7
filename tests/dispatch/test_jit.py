"""`metalsafe.jit` is `jax.jit`: its options, and its place among JAX's transformations."""

import concurrent.futures
import functools
import gc
import inspect
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import CPU, GPU, assert_equal, assert_same, assert_same_on_gpu, on_plain_cpu, programs_compiled

import metalsafe
from metalsafe.compat.arrays import sharding_of
from metalsafe.ir.nodes import Value
from metalsafe.rewrites.samples import floats

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")]


def needs_repair(x):
    """The bare plugin negates this mask."""
    return jnp.sin(x) * (jnp.arange(x.shape[-1]) < 2)


def needs_cpu(x):
    return x * jnp.linalg.eigvalsh(jnp.outer(x, x) + jnp.diag(x))


both = pytest.mark.parametrize("function", [needs_repair, needs_cpu])
X = floats(4)

TRANSFORMATIONS = {
    "alone": lambda f: f,
    "grad": lambda f: jax.grad(lambda x: (f(x) ** 2).sum()),
    "vmap": lambda f: lambda x: jax.vmap(f)(np.stack([X, -X])),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "outer jit": lambda f: jax.jit(lambda x: f(x) + 1),
    "jit of grad of vmap": lambda f: jax.jit(jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).sum())),
    "jit of grad of remat": lambda f: jax.jit(jax.grad(lambda x: jax.checkpoint(lambda y: f(y) * y)(x).sum())),
    "eager scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c) + 0.5, c), x, length=2),
    "eager cond": lambda f: lambda x: lax.cond(True, f, jnp.negative, x),
    "pmap": lambda f: lambda x: jax.pmap(f, devices=[next(iter(jnp.zeros(1).devices()))])(x[None]),
}


@both
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_composes(function, name):
    with jax.default_device(CPU):
        expected = TRANSFORMATIONS[name](jax.jit(function))(X)
    assert_equal(TRANSFORMATIONS[name](metalsafe.jit(function))(X), expected, slack=10)


def test_keeps_custom_derivatives():
    @jax.custom_vjp
    def halved_gradient(x):
        return needs_repair(x)

    halved_gradient.defvjp(lambda x: (needs_repair(x), None), lambda _, g: (0.5 * g * (jnp.arange(4) < 3),))

    @jax.custom_jvp
    def tripled_gradient(x):
        return x

    tripled_gradient.defjvps(lambda dx, _, x: 3 * dx)
    gradient = jax.grad(lambda x: metalsafe.jit(lambda y: halved_gradient(tripled_gradient(y)))(x).sum())(X)
    np.testing.assert_array_equal(gradient, [1.5, 1.5, 1.5, 0])


@both
def test_static_and_keyword_arguments(function):
    @metalsafe.jit(static_argnums=0, static_argnames=("times", "sign"), keep_unused=True, inline=True)
    def repeat(times, x, unused=None, *, sign):
        """Repeats it."""
        for _ in range(times):
            x = function(x)
        return {"value": x if sign == "+" else -x}

    expected = on_plain_cpu(lambda x: {"value": -function(function(x))}, X)
    assert_equal(repeat(2, x=X, unused=np.zeros((0, 3)), sign="-"), expected, slack=10)
    assert_equal(jax.jit(lambda x: repeat(times=2, x=x, sign="-"))(X), expected, slack=10)
    assert (repeat.__name__, repeat.__doc__) == ("repeat", "Repeats it.")
    assert list(inspect.signature(repeat).parameters) == ["times", "x", "unused", "sign"]
    assert type(repeat) is type(jax.jit(abs))


def test_methods_partials_and_callable_objects():
    class Model:
        @functools.partial(metalsafe.jit, static_argnums=0)
        def apply(self, x):
            return needs_repair(x)

        def __call__(self, x):
            return needs_repair(x)

    expected = on_plain_cpu(needs_repair, X)
    for function in (Model().apply, metalsafe.jit(Model()), metalsafe.jit(functools.partial(needs_repair))):
        assert_equal(function(X), expected)


def test_errors_are_those_of_jax():
    with pytest.raises(TypeError, match="callable"):
        metalsafe.jit(3)
    with pytest.raises(TypeError, match="nonsense"):
        metalsafe.jit(abs, nonsense=1)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        metalsafe.jit(lambda x: x if x > 0 else -x)(1.0)


@both
def test_results_are_on_the_gpu_and_committed_only_if_an_argument_was(function):
    free, committed = (metalsafe.jit(function)(x) for x in (X, jax.device_put(X, GPU)))
    assert (free.devices(), free._committed) == ({GPU}, False)
    assert (committed.devices(), committed._committed) == ({GPU}, True)
    assert metalsafe.jit(function)(jax.device_put(X, CPU)).devices() == {CPU}


@both
def test_out_shardings(function):
    mesh = jax.sharding.Mesh([GPU], "x")
    for sharding in (
        *map(sharding_of, (GPU, CPU)),
        jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x")),
    ):
        result = metalsafe.jit(function, out_shardings=sharding)(X)
        assert result.sharding == sharding
        assert_equal(result, on_plain_cpu(function, X))


def test_a_plan_honours_donation():
    kept, donated, unusable = jnp.asarray(X), jnp.asarray(X + 1), jnp.ones(7)
    step = metalsafe.jit(lambda a, b, c: (needs_cpu(a + b + c[0]), b), donate_argnums=(1, 2))
    result, same = step(kept, donated, unusable)
    assert (kept.is_deleted(), donated.is_deleted(), unusable.is_deleted()) == (False, True, False)
    assert_equal([result, same], [on_plain_cpu(needs_cpu, X + (X + 1) + 1), X + 1], slack=10)


def test_the_results_of_a_plan_share_no_buffer():
    table = np.arange(4.0, dtype=np.float32)
    function = metalsafe.jit(lambda x: (y := needs_cpu(x), y, x, table))
    for _ in range(2):
        x = jnp.asarray(X)
        first, second, same, constant = function(x)
        first.delete(), same.delete(), np.testing.assert_array_equal(constant, table), constant.delete()
        assert_equal([second, x], [on_plain_cpu(needs_cpu, X), X])


@both
def test_ahead_of_time(function):
    lowered = metalsafe.jit(function).lower(jax.ShapeDtypeStruct((4,), np.float32))
    assert "stablehlo.multiply" in lowered.as_text()
    assert lowered.out_info.shape == (4,)
    compiled = lowered.compile()
    assert compiled.as_text()
    assert compiled.output_shardings.device_set == {GPU}
    for _ in range(3):
        assert_equal(compiled(X), on_plain_cpu(function, X))
    with pytest.raises(TypeError, match="types differ"):
        compiled(floats(5))


def test_source_lines_and_name_stacks_survive():
    def model(x):
        with jax.named_scope("outer"):
            return lax.scan(lambda c, _: (jax.named_call(lax.population_count, name="inner")(c), None), x, length=3)[0]

    module = metalsafe.jit(model).lower(np.int32(7)).compiler_ir().operation.get_asm(enable_debug_info=True)
    assert "popcnt" not in module
    assert "outer/while/body/inner" in module
    assert f'test_jit.py":{model.__code__.co_firstlineno + 2}' in module


@both
def test_compiles_once(function):
    def fresh(x):
        return function(x)

    metalsafe.jit(fresh)(X)
    before = programs_compiled()
    for _ in range(3):
        metalsafe.jit(fresh)(X)
    assert programs_compiled() == before


@both
def test_a_dropped_function_is_freed(function):
    def make():
        data = floats(4) + 1
        return metalsafe.jit(lambda x: function(x) + data), weakref.ref(data)

    jitted, data = make()
    jitted(X), jitted(X)
    del jitted
    jax.clear_caches()
    gc.collect(), gc.collect()
    assert data() is None


def test_dropped_programs_leave_none_of_their_values_behind():
    def values_after(numbers):
        for number in numbers:
            metalsafe.jit(lambda x, number=number: jax.nn.relu(x) + number)(X)
        gc.collect(), gc.collect()
        return sum(type(x) is Value for x in gc.get_objects())

    before = values_after(range(5000, 5003))
    assert values_after(range(5003, 5023)) < before + 5


@both
def test_threads(function):
    jitted = metalsafe.jit(lambda x: function(x))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda shift: jitted(X + shift), range(12)))
    assert_equal(results, [jax.jit(function)(jax.device_put(X + shift, CPU)) for shift in range(12)], slack=10)


@both
def test_weak_types_keys_empty_arrays_and_integer_gradients(function):
    def mixed(x, scalar, key, nothing):
        keys = jax.random.split(key, 3)
        picked = lax.cond(x[0] > 0, lambda: keys[jnp.array([2, 0])], lambda: keys[:2])
        return function(x), scalar + 1, 2.0, picked, keys[1:] == picked, jax.random.normal(picked[0]), nothing + 1

    with jax.default_device(CPU):
        key = jax.random.key(7)
    assert_same(mixed, X, 3.0, key, np.zeros((0, 2), np.float32))
    gradient = metalsafe.jit(jax.grad(lambda x, n: function(x)[0] * n, (0, 1), allow_int=True))(X, 2)
    assert gradient[1].dtype == jax.dtypes.float0


def test_platform_dependent_takes_the_branch_of_the_cpu():
    assert_same_on_gpu(
        lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=lambda y: y * jnp.linalg.eigvals(y[:, None] * y).real),
        X,
    )


def test_the_users_options_do_not_reach_the_rules():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.ensure_compile_time_eval():
        assert_same_on_gpu(lambda x: lax.population_count(x), np.array([[5, 255], [0, -1]], np.int16))


def test_debug_nans_sees_only_the_results_of_a_plan():
    with jax.debug_nans(True):
        hidden = metalsafe.jit(lambda x: jnp.nan_to_num(metalsafe.on_cpu(jnp.negative)(jnp.log(x))))(X)
        assert np.isfinite(hidden).all()
        with pytest.raises(FloatingPointError):
            metalsafe.jit(lambda x: metalsafe.on_cpu(jnp.log)(x) + 1)(X)


def test_eager_operations_inside_the_function_are_covered():
    x, far = np.arange(1, 4, dtype=np.float32), np.array([9], np.int32)
    jnp.take(x, far, mode="clip")  # the bare plugin's wrong program is now in JAX's cache

    @metalsafe.jit
    def function(y):
        with jax.ensure_compile_time_eval():
            last = jnp.take(x, far, mode="clip")[0] + jnp.linalg.eigvalsh(np.eye(2, dtype=np.float32))[0]
        return y + float(last)

    assert function(1.0) == 5
    with jax.disable_jit():
        assert function(1.0) == 5


@both
def test_memory_analysis_does_not_crash(function):
    jitted = metalsafe.jit(lambda x: function(x))
    jitted(X)
    analysis = jitted.lower(X).compile().memory_analysis()
    assert (analysis.argument_size_in_bytes, analysis.output_size_in_bytes) == (X.nbytes, X.nbytes)


@pytest.mark.parametrize("guard", ["off", "remember"])
def test_a_cached_call_that_is_all_on_the_gpu_never_enters_python(guard):
    with metalsafe.configure(guard=guard):
        jitted, x = metalsafe.jit(lambda x: needs_repair(x)), jnp.asarray(X)
        jitted(x)
        entered = []
        sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
        try:
            jitted(x)
        finally:
            sys.setprofile(None)
    assert entered == []


def test_repeated_calls_of_a_plan_follow_their_arguments():
    jitted, expected = metalsafe.jit(lambda x: needs_cpu(x)), on_plain_cpu(needs_cpu, X)
    for _ in range(3):
        for x, device in [(X, GPU), (jax.device_put(X, CPU), CPU), (jax.device_put(X, GPU), GPU)]:
            assert jitted(x).devices() == {device}
            assert_equal(jitted(x), expected)
        assert jitted(floats(3)).shape == (3,)
        assert jax.vmap(jitted)(X[None]).shape == (1, 4)
    x.delete()
    with pytest.raises(Exception, match="deleted"):
        jitted(x)


def test_a_repeated_call_of_a_plan_heeds_all_that_makes_jax_start_again(everywhere):
    scale = [1.0]

    def function(x):
        return jnp.linalg.eigvals(x @ x).real.sum() * scale[0]

    jitted, x = jax.jit(function), np.eye(3, dtype=np.float32)
    kept = jitted.trace(x)  # which keeps the first jaxpr alive
    with metalsafe.configure(fallback="quiet"):
        assert [jitted(x) for _ in range(3)] == [3, 3, 3]
        for _ in range(2):
            assert jitted(jax.device_put(x, CPU)).devices() == {CPU}
            assert jitted(jax.device_put(x, GPU)).devices() == {GPU}
            with jax.default_device(CPU):
                assert jitted(x).devices() == {CPU}
            assert jitted(x).devices() == {GPU}
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            jitted(x * np.nan)
        assert jax.vmap(jitted)(x[None]).shape == (1,)
        scale[0] = 2.0
        jitted.clear_cache()
        assert jitted(x) == 6 and kept
