"""A pmap over four devices, on a machine with one GPU. test_parallel.py runs these, with four CPU devices."""

import functools
import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support.compare import CPU, GPU, assert_equal

import metalsafe
from metalsafe.compat.names import enable_x64, find
from metalsafe.rewrites.samples import floats

pytestmark = [pytest.mark.on_gpu, pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")]
CPUS = set(jax.devices("cpu"))
ROWS = floats(4, 4)
RING = [(i, (i + 1) % 4) for i in range(4)]
traced_first = pytest.mark.skipif(
    bool(find("pmap:_get_devices", optional=True)), reason="JAX 0.8 takes the CPU's devices"
)


def run(program, *arguments):
    """Gives the devices of its first result, and the warnings. `program` takes pmap as its first argument."""
    with jax.default_device(CPU):
        expected = program(functools.partial(jax.pmap, backend="cpu"), *arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_equal(results := program(jax.pmap, *arguments), expected)
    assert not [str(w.message) for w in caught if w.category is RuntimeWarning]
    return jax.tree.leaves(results)[0].devices(), [w.message for w in caught if w.category is metalsafe.FallbackWarning]


def mapped(function, **options):
    def program(pmap, *arguments):
        compiled = pmap(function, "i", **options)
        compiled(*arguments)  # the second call takes JAX's fast path
        return compiled(*arguments)

    return program


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (
            jnp.max(x / (x - x[0]) * 0),
            lax.psum(x, "i"),
            lax.pmean(x, "i"),
            lax.pmax(x, "i"),
            lax.psum(1, "i"),
        ),
        lambda x: (lax.all_gather(x, "i"), lax.ppermute(x, "i", RING), lax.all_to_all(x, "i", 0, 0)),
        lambda x: lax.psum_scatter(x, "i") + lax.axis_index("i"),
        lambda x: lax.while_loop(lambda y: y < 50, lambda y: 2 * y, 1 + abs(x[0])),
        lambda x: jax.random.bits(jax.random.fold_in(jax.random.key(0), lax.axis_index("i"))) + (x > 0),
        lambda x: lax.pmean(jax.grad(lambda y: jnp.tanh(y).sum())(x), "i"),
    ],
)
@traced_first
def test_plain_work_is_batched_on_the_gpu(everywhere, function):
    assert run(mapped(function), ROWS) == ({GPU}, [])


def test_a_collective_of_a_python_number_has_the_cpus_weak_type(everywhere):
    run(mapped(lambda x, s: (x, lax.psum(s, "i"), lax.pmax(s, "i"), s * 2), in_axes=(0, None)), ROWS, 2.0)


@traced_first
def test_axes_static_arguments_and_keywords(everywhere):
    def function(x, shared, power, *, key):
        return {"a": (x + shared) ** power, "b": shared * 2, "key": jax.random.split(key)}

    def program(pmap):
        options = {"in_axes": (1, None, None), "out_axes": {"a": 1, "b": None, "key": 0}}
        keys = jax.random.split(jax.random.key(1), 4)
        return pmap(function, "i", static_broadcasted_argnums=2, **options)(floats(3, 4), 2.0, 3, key=keys)

    assert run(program)[0] == {GPU}


def never_ends_for_zero(x):
    def double(y):
        return lax.while_loop(lambda y: y < 9, lambda y: 2 * y, y)

    return lax.cond(lax.axis_index("i") > 0, double, lambda y: y, lax.axis_index("i")) + x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.psum(x, "i", axis_index_groups=[[0, 1], [2, 3]]),
        lambda x: lax.ppermute(x, "i", RING[:2]),
        lambda x: jax.pure_callback(np.sort, x, x),
        lambda x: jax.random.bits(jax.random.key(lax.axis_index("i"), impl="rbg")) + (x > 0),
        never_ends_for_zero,
    ],
)
def test_what_vmap_would_change_runs_on_the_cpus_devices_with_a_warning(everywhere, function):
    with metalsafe.configure(fallback="quiet"), metalsafe.configure(fallback="warn"):  # each place warns once
        devices, (warning,) = run(mapped(function), ROWS)
    assert (devices, warning.filename) == (CPUS, __file__)
    assert warning.reason == "it is spread over 4 devices, and there is one GPU"


@traced_first
def test_the_work_on_the_cpus_devices_counts_in_the_statistics(everywhere):
    def chain(x):
        x = jax.pure_callback(np.sort, x, x)
        return lax.cond(x[0, 0] < 9, lambda: x, lambda: lax.fori_loop(0, 10**6, lambda _, y: y @ x, x))

    jax.pmap(chain)(floats(4, 100, 100))
    now = metalsafe.stats()
    (step,) = now["largest_programs"][0]["steps"]
    assert step["device"] == "CPU" and now["gpu_share"] < 0.01
    assert step["flops"] == pytest.approx(4 * 10**6 * 2 * 100**3 / 2, rel=0.05)  # a branch counts as half


def test_callbacks_fire_as_often_and_the_function_is_traced_once(everywhere):
    seen, traces = [], []

    def chain(x):
        traces.append(1)
        lax.cond(x > 1, lambda: io_callback(lambda x: seen.append(int(x)), None, x), lambda: None)
        return x

    jax.block_until_ready(jax.pmap(chain)(jnp.arange(4)))
    jax.effects_barrier()
    assert (sorted(seen), traces) == ([2, 3], [1])


def test_float64_keeps_its_digits_and_its_devices(everywhere):
    with enable_x64(True):
        devices, _ = run(mapped(lambda x: lax.psum((x + 1e-12) - x, "i") * 1e12), ROWS.astype(np.float64))
    assert devices == CPUS


@pytest.mark.parametrize("placement", ["gpu", "cpu"])
@pytest.mark.parametrize(
    "program",
    [
        lambda pmap, x: pmap(jnp.sin)(pmap(jnp.cos)(jnp.asarray(x) + 1)),
        lambda pmap, x: lax.population_count(pmap(jnp.argsort)(x)[1:]) + jnp.arange(4),
        lambda pmap, x: lax.population_count(pmap(jnp.argsort)(x)),
        lambda pmap, x: jnp.fft.fft(pmap(jnp.fft.fft)(x)).real.sum(0),
        lambda pmap, x: jax.grad(lambda x: pmap(lambda y: lax.psum(y**2, "i"), "i")(x).sum())(x),
        lambda pmap, x: jax.vmap(pmap(jnp.cumsum))(jnp.stack([x, -x])),
        lambda pmap, x: pmap(jnp.cumsum).lower(x).compile()(x),
        lambda pmap, x: pmap(jnp.cumsum)(x[:2]),
    ],
)
def test_arguments_results_and_transformations(everywhere, program, placement):
    with metalsafe.configure(placement=placement):
        run(program, ROWS)


@pytest.mark.filterwarnings("ignore:.*includes a pmap")
@pytest.mark.parametrize("function", [jnp.sort, lambda x: jax.pure_callback(np.sort, x, x)])
@pytest.mark.parametrize("jit", [jax.jit, metalsafe.jit])
def test_inside_a_jit(request, jit, function):
    if jit is jax.jit:
        request.getfixturevalue("everywhere")
    outer = jit(lambda x: jax.pmap(lambda row: function(row))(x) + 1)
    for _ in range(2):
        np.testing.assert_array_equal(outer(jnp.asarray(ROWS)), np.sort(ROWS) + 1)


@pytest.mark.parametrize("placement", ["gpu", "cpu"])
def test_an_argument_committed_to_the_gpu_and_a_list_of_its_one_device(everywhere, placement):
    with metalsafe.configure(placement=placement):
        sort = jax.pmap(jnp.sort, devices=jax.devices())
        np.testing.assert_array_equal(sort(jax.device_put(ROWS, GPU)), np.sort(ROWS))


@traced_first
def test_with_the_switch_off_only_a_marked_function_is_helped():
    bits = np.int32([7, 1, 255, 0])
    assert jax.pmap(metalsafe.jit(lax.population_count))(bits).tolist() == [3, 1, 8, 0]
    with pytest.raises(ValueError):
        jax.pmap(lambda x: x + 1)(bits)


def test_the_check_for_nans(everywhere):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.pmap(jnp.log)(-abs(ROWS))


def test_nested_pmaps(everywhere):
    if not hasattr(jax.pmap(abs), "trace"):
        pytest.skip("later JAX has no nested pmap")
    run(lambda pmap, x: pmap(pmap(lambda y: lax.psum(y, "j") * lax.psum(y, "i"), "j"), "i")(x), floats(2, 2))


def test_more_devices_than_the_cpu_has_is_still_an_error(everywhere):
    with pytest.raises(ValueError):
        jax.pmap(jnp.sin)(floats(5))


@traced_first
def test_fallback_error_refuses_the_cpus_devices(everywhere):
    with metalsafe.configure(fallback="error"):
        assert jax.pmap(jnp.sin)(ROWS).devices() == {GPU}
        with pytest.raises(metalsafe.FallbackError, match="spread over 4 devices"):
            jax.pmap(lambda x: jax.pure_callback(np.sort, x, x))(ROWS)


@traced_first
def test_a_long_loop_of_small_steps_goes_to_the_cpus_devices_with_no_warning(everywhere, typical):
    with metalsafe.configure(placement="auto"):
        assert run(mapped(lambda x: lax.fori_loop(0, 50_000, lambda _, y: jnp.cos(y), x)), ROWS) == (CPUS, [])


def test_numpyro_counts_the_cpus_devices(everywhere, tmp_path, monkeypatch):
    if importlib.util.find_spec("numpyro") is None:
        (tmp_path / "numpyro" / "infer").mkdir(parents=True)
        (tmp_path / "numpyro" / "__init__.py").touch()
        (tmp_path / "numpyro" / "infer" / "mcmc.py").write_text("from jax import local_device_count")
        monkeypatch.syspath_prepend(tmp_path)
    count = importlib.import_module("numpyro.infer.mcmc").local_device_count
    assert (count(), jax.local_device_count()) == (4, 1)
    metalsafe.disable()
    assert count() == 1
