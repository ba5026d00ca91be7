"""Tripwires: each road from JAX to the GPU's compiler must arrive at metalsafe, and none may pass it in silence."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback, serialize_executable
from support.children import needs_emulator
from support.compare import CPU, GPU, programs_compiled
from support.mapping import shard_map

import metalsafe
from metalsafe.compat import names, patches
from metalsafe.compat.arrays import sharding_of
from metalsafe.system.installation import is_past_jax_metal

pytestmark = [
    pytest.mark.engine,
    pytest.mark.on_gpu,
    pytest.mark.filterwarnings("error:metalsafe:RuntimeWarning", "ignore::metalsafe.FallbackWarning"),
]
BITS, COUNTS = np.int32([[7, 1, 255]]), [[3, 1, 8]]  # jax-metal refuses to count them
ON_GPU = sharding_of(GPU)


def unhook(monkeypatch, *rows):
    """As if a new JAX no longer called these functions."""
    for row in rows:
        module, _, path = patches.PATCHES[row].target.partition(":")
        *owners, attribute = path.split()
        owner = names.find(f"{module}:{' '.join(owners)}", optional=True)
        if hasattr(owner, attribute):
            monkeypatch.setattr(owner, attribute, inspect.unwrap(getattr(owner, attribute)))


def under(context, function):
    with context:
        return function(BITS)


def shard_mapped(function):
    whole = jax.sharding.PartitionSpec()
    return shard_map(function, mesh=jax.sharding.Mesh([GPU], "x"), in_specs=whole, out_specs=whole)


ROADS = {
    "eager": lambda f: f(BITS),
    "jit": lambda f: jax.jit(f)(BITS),
    "lower": lambda f: jax.jit(f).lower(BITS).compile()(BITS),
    "lower_a_shape": lambda f: jax.jit(f).lower(jax.ShapeDtypeStruct((1, 3), np.int32)).compile()(BITS),
    "trace": lambda f: jax.jit(f).trace(BITS).lower().compile()(BITS),
    "trace_for_the_platform": lambda f: (
        jax.jit(f).trace(BITS).lower(lowering_platforms=(GPU.platform,)).compile()(BITS)
    ),
    "unused_argument": lambda f: jax.jit(lambda _, x: f(x)).lower(1.0, BITS).compile()(1.0, BITS),
    "vmap": lambda f: jax.vmap(jax.jit(f))(BITS),
    "scan": lambda f: lax.map(f, BITS),
    "cond": lambda f: lax.cond(True, f, lambda x: x, BITS),
    "checkpoint": lambda f: jax.checkpoint(f)(BITS),
    "checkify": lambda f: checkify.checkify(jax.jit(f))(BITS)[1],
    "jaxpr": lambda f: names.eval_jaxpr(jax.make_jaxpr(jax.jit(f))(BITS).jaxpr, (), BITS)[0],
    "disable_jit": lambda f: under(jax.disable_jit(), jax.jit(f)),
    "shard_map": lambda f: shard_mapped(f)(BITS),
    "shardings": lambda f: jax.jit(f, in_shardings=ON_GPU, out_shardings=ON_GPU)(BITS),
    "committed": lambda f: under(jax.default_device(CPU), lambda x: jax.jit(f)(jax.device_put(x, GPU))),
    "named_inside": lambda f: under(
        jax.default_device(CPU), jax.jit(lambda x: f(lax.with_sharding_constraint(x, ON_GPU)))
    ),
    "pmap": lambda f: jax.pmap(f)(BITS),
    "lower_a_pmap": lambda f: jax.pmap(f).lower(BITS).compile()(BITS),
}


@pytest.mark.parametrize("road", ROADS)
def test_the_road_arrives(everywhere, monkeypatch, road):
    unhook(monkeypatch, "any_lowering")  # which would make up for a road that has moved
    before = programs_compiled()
    assert ROADS[road](lambda x: lax.population_count(x)).tolist() == COUNTS
    assert programs_compiled() > before


@pytest.mark.parametrize("road", ["jit", "lower", "trace", "unused_argument", "vmap", "pmap", "lower_a_pmap"])
def test_the_road_arrives_for_a_marked_function(monkeypatch, road):
    count = metalsafe.jit(lambda x: lax.population_count(x))
    unhook(monkeypatch, "any_lowering")
    assert ROADS[road](count).tolist() == COUNTS


@pytest.mark.parametrize("road", ["eager", "jit", "lower", "unused_argument", "committed", "shardings"])
def test_a_program_on_an_unknown_road_is_still_repaired(everywhere, monkeypatch, road):
    unhook(monkeypatch, "lowering", "ahead_of_time")
    assert ROADS[road](lambda x: lax.population_count(x)).tolist() == COUNTS


def test_a_program_on_an_unknown_road_is_still_sent_to_the_cpu(everywhere, monkeypatch):
    unhook(monkeypatch, "lowering", "ahead_of_time")
    values = jax.jit(lambda _, matrix: jnp.linalg.eigvals(matrix).real.max())
    for function in (values, values, values.lower(1, np.eye(2)).compile()):
        assert function(1, np.eye(2) * 3) == 3


@pytest.mark.parametrize("road", ["eager", "jit", "lower", "pmap"])
def test_a_program_that_cannot_be_repaired_any_more_is_refused(everywhere, monkeypatch, road):
    unhook(monkeypatch, "lowering", "ahead_of_time", "any_lowering", "pmap")
    with pytest.raises(RuntimeError, match=r"metalsafe refuses .*test_roads.py:\d+: .*road"):
        ROADS[road](lambda x: lax.neg(x))
    assert under(jax.default_device(CPU), lax.neg).tolist() == (-BITS).tolist()


def test_with_the_switch_off_only_a_marked_function_is_refused(monkeypatch):
    marked = metalsafe.jit(lambda x: -x)
    unhook(monkeypatch, "lowering", "ahead_of_time", "any_lowering")
    assert jax.jit(lambda x: -x)(BITS).tolist() == (-BITS).tolist()
    for function in (marked, jax.jit(lambda x: marked(x) + 1)):
        with pytest.raises(RuntimeError, match="metalsafe refuses"):
            function(BITS)


def test_a_module_handed_to_the_client_is_refused(everywhere):
    text = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    with pytest.raises(RuntimeError, match="metalsafe refuses a program"):
        getattr(GPU.client, "compile_and_load", GPU.client.compile)(text)


def test_what_was_lowered_or_compiled_while_off_is_refused_until_off_again():
    lowered = jax.jit(lambda x: -x).lower(BITS)
    compiled, ours = jax.jit(lambda x: ~x).lower(BITS).compile(), metalsafe.jit(lambda x: 2 * x).lower(BITS).compile()
    on_cpu = jax.jit(lambda x: ~x).lower(jax.device_put(BITS, CPU)).compile()
    compiled(BITS)
    metalsafe.enable()
    try:
        for program in (lowered.compile, lambda: compiled(BITS)):
            with pytest.raises(RuntimeError, match=r"refuses .*test_roads.py:\d+: .*lower it again"):
                program()
        assert (ours(BITS).tolist(), on_cpu(BITS).tolist()) == ((2 * BITS).tolist(), (~BITS).tolist())
    finally:
        metalsafe.disable()
    assert compiled(BITS).tolist() == (~BITS).tolist()


def test_a_program_for_several_platforms_is_refused(everywhere):
    lowered = jax.jit(lambda x: -x).trace(BITS).lower(lowering_platforms=(GPU.platform, "cpu"))
    with pytest.raises(RuntimeError, match=r"metalsafe refuses .*several platforms"):
        lowered.compile()


@needs_emulator  # jax-metal cannot serialize
def test_a_serialized_executable_is_refused():
    stored = serialize_executable.serialize(jax.jit(lambda x: -x).lower(BITS).compile())
    metalsafe.enable()
    try:
        with pytest.raises(RuntimeError, match=r"metalsafe refuses .*jax.export"):
            serialize_executable.deserialize_and_load(*stored)
    finally:
        metalsafe.disable()


def test_device_put_has_copied_an_array_when_it_returns(everywhere):
    if is_past_jax_metal():
        pytest.skip("the bridge sees to this, as tests/bridge shows")
    memory = np.zeros(1 << 20, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][:4096].view(np.float32)  # the stand-in does not copy an aligned one
    results = [jax.device_put(array), jax.device_put(array, GPU), jax.device_put({"x": array}, ON_GPU)["x"]]
    array[:] = 1
    assert not np.any(results)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, np.float16])
def test_dlpack(everywhere, dtype):
    x = jax.device_put(np.arange(6, dtype=dtype).reshape(2, 3), GPU)
    assert x.__dlpack_device__() == jax.device_put(1, CPU).__dlpack_device__()
    for taken in (np.from_dlpack(x), jnp.from_dlpack(x)):
        assert (taken.tolist(), taken.dtype) == ([[0, 1, 2], [3, 4, 5]], dtype)
    with pytest.raises(BufferError, match="copy=False"):
        x.__dlpack__(copy=False)


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="earlier JAX has no references")
@pytest.mark.parametrize("placement", ["gpu", "cpu", "fastest"])
def test_references(everywhere, placement):
    def program():
        given, closed_over = jax.new_ref(jnp.asarray(BITS)), jax.new_ref(jnp.ones(2))

        @jax.jit
        def step(scale, ref):
            inner = jax.new_ref(lax.population_count(ref[...]))
            inner[0, 0] += 4
            ref[...] = inner[...] * scale
            closed_over[...] += jnp.linalg.eigvals(jnp.diag(closed_over[...])).real
            return ref[0, 1]

        results = [step(3, given), step(3, given), step.lower(3, given).compile()(3, given)]
        given[0, 2] = 7
        only_inside = jax.jit(lambda x: jax.freeze(jax.new_ref(lax.population_count(x))))
        return [x.tolist() for x in (*results, given[...], closed_over[...], only_inside(BITS), jax.freeze(given))]

    with jax.default_device(CPU):
        expected = program()
    with metalsafe.configure(placement=placement):
        assert program() == expected
        ref = jax.new_ref(jnp.zeros(2))
        with jax.default_device(CPU):
            ref[1] = 2.0
        assert ref[...].tolist() == [0, 2]


def deleted():
    x = jnp.ones(3)
    x.delete()
    return x


def leaked():
    kept = []
    jax.make_jaxpr(kept.append)(np.ones(3, np.float32))
    return kept[0]


@jax.custom_vjp
def only_backwards(x):
    return x


only_backwards.defvjp(lambda x: (x, None), lambda _, g: (g,))
ONES = np.ones(3, np.float32)
MISTAKES = {
    "ordered_effect_in_pmap": lambda f: jax.pmap(lambda x: (io_callback(len, None, x, ordered=True), f(x)))(ONES[None]),
    "ordered_print_in_pmap": lambda f: jax.pmap(lambda x: (jax.debug.callback(len, x, ordered=True), f(x)))(ONES[None]),
    "check_without_checkify": lambda f: jax.jit(lambda x: (checkify.check(x[0] > 0, "no"), f(x)))(ONES),
    "forward_mode_of_custom_vjp": lambda f: jax.jit(lambda x: (jax.jvp(only_backwards, [x], [x]), f(x)))(ONES),
    "deleted_argument": lambda f: jax.jit(f)(deleted()),
    "deleted_argument_ahead_of_time": lambda f: jax.jit(f).lower(ONES).compile()(deleted()),
    "leaked_tracer": lambda f: jax.jit(lambda x, y=leaked(): f(x + y))(ONES),  # noqa: B008
    "huge_int": lambda f: jax.jit(lambda x, n: f(x * n))(ONES, 2**70),
    "int_beyond_32_bits": lambda f: jax.jit(lambda x, n: f(x * n))(ONES, 2**40),
    "other_shape": lambda f: jax.jit(f).lower(ONES).compile()(ONES[:2]),
    "other_type": lambda f: jax.jit(f).lower(ONES).compile()(ONES.astype(np.int32)),
    "masked_array": lambda f: jax.jit(f)(np.ma.array(ONES)),
    "nan_check": lambda f: under(jax.debug_nans(True), lambda _: jax.jit(lambda x: f(x) * jnp.log(-x[0]))(ONES)),
}


def outcome(program):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            jax.block_until_ready(program())
    except Exception as error:
        return type(error)
    return None


@pytest.mark.parametrize("work", [jnp.sin, lambda x: jnp.linalg.eigvals(jnp.diag(x)).real + x], ids=["gpu", "plan"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_jaxs_own_errors_stay(everywhere, mistake, work):
    with jax.default_device(CPU):
        expected = outcome(lambda: MISTAKES[mistake](lambda x: work(x)))
    assert outcome(lambda: MISTAKES[mistake](lambda x: work(x))) is expected


def test_two_devices_in_one_call_count_as_the_gpu(everywhere):
    add = jax.jit(lambda x, y: x + y)
    arguments = jax.device_put(ONES, CPU), jax.device_put(ONES, GPU)
    for call in (add, add.lower(*arguments).compile()):
        assert call(*arguments).devices() == {GPU} and (np.asarray(call(*arguments)) == 2).all()
