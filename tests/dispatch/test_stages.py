"""What JAX offers beside calling a function: export, cost analysis, transfer guards and its own checks."""

import inspect

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from support.compare import CPU, GPU, assert_equal, assert_same, on_plain_cpu
from support.primitives import only_on_cpu

import metalsafe
from metalsafe.compat.names import enable_x64
from metalsafe.rewrites.samples import floats

pytestmark = [pytest.mark.engine, pytest.mark.on_gpu, pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")]
X = floats(8, 8)


def repaired(x):
    return jnp.log(x > 0) + x @ x


def split(x):
    return only_on_cpu(x @ x) @ x


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("placement", ["auto", "fastest", "cpu"])
def test_an_exported_function_is_repaired(everywhere, placement):
    with metalsafe.configure(placement=placement):
        exported = jax.export.export(jax.jit(repaired))(X)
        assert_equal(jax.jit(lambda x: exported.call(x) + 1)(X), on_plain_cpu(repaired, X) + 1)


@pytest.mark.filterwarnings("error")
def test_the_probe_can_check_a_function_that_was_exported_for_the_gpu(everywhere):
    exported = jax.export.export(jax.jit(repaired))(X)
    with metalsafe.configure(guard="probe"):
        results = jax.jit(lambda xs: jax.lax.map(exported.call, xs))(np.stack([X, -X]))
    assert results.devices() == {GPU}
    assert_equal(results[1], on_plain_cpu(repaired, -X))


def test_the_derivative_of_an_exported_function(everywhere):
    def function(x, n):
        return (jnp.sin(x) * n).sum()

    exported = jax.export.export(jax.jit(function))(X, np.int32(3))
    assert_equal(jax.grad(exported.call)(X, np.int32(3)), on_plain_cpu(jax.grad(function), X, np.int32(3)))


def test_a_plan_says_why_it_cannot_be_exported_and_can_be_for_the_cpu(everywhere):
    with pytest.raises(NotImplementedError, match=r"only_on_cpu at .*test_stages.py.*platforms=\['cpu'\]"):
        jax.export.export(jax.jit(split))(X)
    assert_equal(jax.export.export(jax.jit(split), platforms=["cpu"])(X).call(X), on_plain_cpu(split, X))


@pytest.mark.parametrize("placement", ["gpu", "fastest"])
@pytest.mark.parametrize("how", ["bare", "symbolic", "for_both"])
def test_a_function_that_was_exported_unrepaired_runs_on_the_cpu(request, how, placement):
    def count(x):
        return jax.lax.population_count(x.astype(np.int32))  # which jax-metal refuses

    if how != "bare":
        request.getfixturevalue("everywhere")
    given = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), X.dtype) if how == "symbolic" else X
    exported = jax.export.export(jax.jit(count), platforms=[GPU.platform, "cpu"] if how == "for_both" else None)(given)
    with metalsafe.configure(placement=placement):
        assert_equal(metalsafe.jit(exported.call)(X), on_plain_cpu(count, X))
        assert_equal(metalsafe.jit(lambda x: exported.call(x @ x) + 1)(X), on_plain_cpu(count, X @ X) + 1)


@pytest.mark.parametrize("function", [repaired, split])
def test_cost_analysis_is_near_the_cpus_and_has_its_form(function):
    with jax.default_device(CPU):
        theirs = jax.jit(function).lower(X)
    ours = metalsafe.jit(function).lower(X)
    assert ours.cost_analysis()["flops"] == pytest.approx(theirs.cost_analysis()["flops"], rel=0.3)
    got, want = ours.compile().cost_analysis(), theirs.compile().cost_analysis()
    assert type(got) is type(want) and jax.tree.leaves(got)


def test_a_transfer_guard_stops_the_users_transfers_and_not_a_plans():
    function, x = metalsafe.jit(split), jax.device_put(X)
    with jax.transfer_guard("disallow"):
        result = function(x)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
            function(X)
    assert_equal(result, on_plain_cpu(split, X))


@pytest.mark.parametrize("placement", ["auto", "cpu", "fastest"])
def test_a_cpu_programs_arguments_on_the_gpu_pass_a_transfer_guard(placement):
    x = jax.jit(jnp.negative)(X)
    with metalsafe.configure(placement=placement), enable_x64(True):
        function = metalsafe.jit(lambda x: x.astype(np.float64) / 3)
        results = [function(x), function(-X)]
        compiled = function.lower(x).compile()
        with jax.transfer_guard("disallow"):
            results += [function(x), function(x), compiled(x)]
    assert x.devices() == {GPU}
    for result in results:
        np.testing.assert_allclose(np.asarray(result), -X.astype(np.float64) / 3, rtol=1e-15)


def test_float0_passes_jaxs_own_checks():
    with jax.enable_checks(True):
        gradient = jax.grad(lambda n, x: (x * n).sum(), argnums=(0, 1), allow_int=True)
        assert_same(gradient, np.int32([1, 2]), floats(2))
        assert metalsafe.jit(lambda zero: zero)(np.zeros(2, jax.dtypes.float0)).dtype == jax.dtypes.float0


def test_donating_a_result_spares_the_array_that_a_callback_kept():
    kept = []

    def step(z):
        jax.debug.callback(kept.append, z := z * 2)
        return z

    function, z = metalsafe.jit(step, donate_argnums=0), np.ones(3, np.complex64)
    for _ in range(3):
        z = function(z)
    assert [complex(np.asarray(array)[0]) for array in kept] == [2, 4, 8]


def test_a_function_compiled_under_x64_is_called_without_it():
    def function(x):
        x = jax.lax.cond(x[0] > 0, lambda v: jax.pure_callback(np.negative, v, v), lambda v: v, x)
        return (x * jnp.arange(3)).astype(np.float32)

    with enable_x64(True):
        compiled = metalsafe.jit(function).lower(floats(3)).compile()
    assert compiled(np.float32([1, 2, 3])).tolist() == [0, -2, -6]


def test_where_uncommitted_arguments_are_does_not_compile_a_program_again():
    function, before = metalsafe.jit(lambda x: x + 3), metalsafe.stats()["programs"]
    assert function(function(X)).devices() == {GPU}
    assert metalsafe.stats()["programs"] == before + 1


@pytest.mark.parametrize("given_to", ["jit", "compile"])
@pytest.mark.parametrize(("function", "segments"), [(repaired, 1), (split, 3)])
def test_compiler_options_reach_every_segment_and_a_wrong_one_is_refused(tmp_path, function, segments, given_to):
    if given_to == "jit" and "compiler_options" not in inspect.signature(jax.jit).parameters:
        pytest.skip("this JAX takes them only when it compiles")

    def run(**options):
        if given_to == "jit":
            return metalsafe.jit(function, compiler_options=options)(X)
        return metalsafe.jit(function).lower(X).compile(compiler_options=options)(X)

    assert_equal(run(xla_dump_to=str(tmp_path)), on_plain_cpu(function, X))
    assert sum("metalsafe_options" not in x.name for x in tmp_path.glob("*before_optimizations.txt")) == segments
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'misspelt'"):
        run(misspelt=True)
