"""What goes to the CPU, and how the user hears of it."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support.children import run_on_gpu, write_script
from support.compare import CPU, GPU, assert_equal, assert_same, assert_same_on_gpu, on_plain_cpu, plan_of
from support.mapping import shard_map

import metalsafe
from metalsafe.compat.names import enable_x64
from metalsafe.rewrites.samples import floats

pytestmark = [pytest.mark.engine, pytest.mark.on_gpu]
X = floats(3, 3)
quiet = pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")


def test_one_warning_for_each_place():
    def function(x):
        first = jnp.linalg.eigvalsh(x)
        return first + jnp.linalg.eigvalsh(x + 1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (2, 3, 3):
            metalsafe.jit(function)(floats(size, size))
    line = function.__code__.co_firstlineno
    found = sorted((x.message.operation, x.message.filename, x.message.lineno, x.lineno) for x in caught)
    assert found == [("eigh", __file__, line + 1, line + 1), ("eigh", __file__, line + 2, line + 2)]
    assert all(x.message.reason and x.message.reason in str(x.message) for x in caught)


def test_fallback_error_and_quiet():
    with metalsafe.configure(fallback="error"), pytest.raises(metalsafe.FallbackError) as raised:
        metalsafe.jit(lambda x: jnp.linalg.eigvalsh(x))(X)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.operation, copy.filename, copy.reason) == ("eigh", __file__, raised.value.reason)
    with metalsafe.configure(fallback="quiet"):
        assert assert_same(lambda x: jnp.linalg.eigvalsh(x), X) == []


def test_warnings_do_not_flood_an_eager_script(tmp_path):
    lines = "\n".join(f"x = jnp.ones({size}).sum()" for size in range(2, 30))
    script = write_script(
        tmp_path, f"import jax, jax.numpy as jnp\njax.config.update('jax_enable_x64', True)\n{lines}\nprint(x)"
    )
    run = run_on_gpu(script, cwd=tmp_path)
    assert run.stdout == "29.0\n", run.stderr
    assert run.stderr.count("FallbackWarning") == 8
    assert run.stderr.count("METALSAFE_REPORT") == 1


def test_only_the_float64_part_goes_to_the_cpu():
    def function(x, wide):
        return jnp.tanh(x @ x) @ (wide @ (x @ x.T).astype(np.float64)).astype(np.float32), wide * 2

    with enable_x64(True):
        assert plan_of(function, X, np.eye(3) * 3) == ["GPU", "CPU", "GPU"]
        (warning,) = assert_same(function, X, np.eye(3) * 3, x64=True)
        narrow, wide = metalsafe.jit(function)(X, np.eye(3))
        assert "float64" in warning.reason
        assert (narrow.devices(), wide.devices()) == ({GPU}, {CPU})
        assert (wide + 1).devices() == {CPU}


def test_python_numbers_under_x64_need_no_cpu_program():
    def function(x, scale, count):
        return jnp.where(x > 0, x * scale, 0.5) + count + jnp.arange(3.0).astype(np.float32)

    assert_same_on_gpu(function, X, 2.5, 3, x64=True)


def test_uint64_arguments_and_results():
    assert_same_on_gpu(lambda x: (x + x, x >> 1), np.array([3, 2**63 + 5], np.uint64), x64=True)


def test_float64_narrows_only_by_consent():
    def function(x, index):
        noise = jax.random.normal(jax.random.key(0), (3, 3))
        return lax.scan(lambda c, row: (c + row @ x, c), x[0], x.at[index].add(noise[0]))[1] + 1e-12

    with enable_x64(True), metalsafe.configure(float64="float32", fallback="error"):
        result, expected = (
            metalsafe.jit(function)(X.astype(np.float64), 1),
            on_plain_cpu(function, X.astype(np.float64), 1),
        )
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, expected, rtol=1e-4)
    np.testing.assert_array_equal(result, np.asarray(result).astype(np.float32))


def _primitive(name):
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    return primitive


def test_another_librarys_primitive_stays_on_the_gpu_if_its_contents_can():
    masked = _primitive("masked")
    mlir.register_lowering(masked, mlir.lower_fun(lambda x: x * (jnp.arange(3) < 2), multiple_results=False))
    assert_same_on_gpu(masked.bind, X)
    assert_same_on_gpu(lambda x: sparse.BCOO.fromdense(x * (x > 0), nse=9) @ x, X)


def test_an_opaque_primitive_goes_to_the_cpu():
    opaque = _primitive("opaque")
    mlir.register_lowering(opaque, lambda _, x: [x])
    (warning,) = assert_same(lambda x: opaque.bind(x + 1) * 2, X)
    assert warning.operation == "opaque"


@quiet
@pytest.mark.parametrize("guard", ["off", "remember"])
def test_a_primitive_that_no_backend_has_fails_as_on_the_cpu(guard):
    with metalsafe.configure(guard=guard), pytest.raises(NotImplementedError, match="platform cpu"):
        metalsafe.jit(lambda x: _primitive("nowhere").bind(x + 1))(X)


def test_one_device_meshes_and_their_collectives():
    def collectives(x):
        gathered = lax.all_gather(x, "i").sum(0) + lax.ppermute(x, "i", [(0, 0)]) + lax.axis_index("i")
        return lax.psum(gathered, "i") * (jnp.arange(3) < 2) + lax.pmax(x, "i") + lax.pmean(x, "i")

    def function(device):
        mesh, spec = Mesh([device], "i"), PartitionSpec("i")
        inside = shard_map(collectives, mesh=mesh, in_specs=spec, out_specs=spec)
        return lambda x: inside(lax.with_sharding_constraint(x, NamedSharding(mesh, spec)))

    with metalsafe.configure(fallback="error"):
        assert_equal(metalsafe.jit(function(GPU))(X), on_plain_cpu(function(CPU), X))


def test_several_devices_pass_through(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, numpy as np, metalsafe
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        x = jax.device_put(np.ones(2, np.float32), NamedSharding(Mesh(jax.devices("cpu"), "i"), PartitionSpec("i")))
        before = metalsafe.stats()["programs"]
        y = metalsafe.jit(lambda x: x + 1)(x)
        total = jax.pmap(lambda v: jax.lax.psum(v, "i"), "i", devices=jax.devices("cpu"))(np.ones(2))
        compiled = metalsafe.stats()["programs"] - before
        print(np.asarray(y).tolist(), np.asarray(total).tolist(), len(y.devices()), compiled)
        """,
    )
    run = run_on_gpu(script, cwd=tmp_path, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert run.stdout == "[2.0, 2.0] [2.0, 2.0] 2 0\n", run.stderr


@pytest.mark.parametrize("device", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("how", ["closed over", "compile time", "nested"])
def test_a_huge_constant_is_passed_as_an_argument(device, how):
    owner = np.arange(40_000) % 600
    matrix = np.arange(600)[:, None] == owner  # 24 MB

    def function(v):
        if how == "compile time":
            with jax.ensure_compile_time_eval():
                return (jnp.arange(600)[:, None] == jnp.asarray(owner)) @ v
        return jnp.matmul(matrix, v) if how == "closed over" else jax.jit(lambda w: jnp.matmul(matrix, w))(v)

    v = floats(40_000)
    with jax.default_device(device):
        jitted = metalsafe.jit(function)
        assert len(jitted.lower(v).as_text()) < 20_000
        jitted(v)
        before = metalsafe.stats()["bytes_crossed"]
        result = jitted(v)
    assert metalsafe.stats()["bytes_crossed"] - before <= v.nbytes
    assert result.devices() == {device}
    np.testing.assert_allclose(result, np.bincount(owner, v), atol=1e-3)
