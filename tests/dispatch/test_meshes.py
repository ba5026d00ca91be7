"""A mesh of the one GPU must act as a mesh of one CPU device does: the same values, types and shardings."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.compare import CPU, GPU, assert_equal

import metalsafe
from metalsafe.compat.names import enable_x64

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")]
A = np.float32([[2, 1], [0, 3]])
LARGE = np.int32([2**24 + 1, 5, 2**30 + 3, 7])  # the bare plugin sorts these wrongly
KINDS = ["with", "unset", *(["Auto", "Explicit"] if hasattr(jax, "set_mesh") else [])]


@contextlib.contextmanager
def mesh_of(device, kind):
    """ "unset" is a mesh that only the arrays and the options name."""
    types = {"axis_types": (getattr(jax.sharding.AxisType, kind),)} if kind in ("Auto", "Explicit") else {}
    mesh = Mesh(np.array([device]), ("x",), **types)
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", DeprecationWarning)  # of `with mesh:`
        if device is CPU:
            stack.enter_context(jax.default_device(CPU))
        if kind != "unset":
            stack.enter_context(jax.set_mesh(mesh) if types else mesh)
        yield mesh


def rows(x, mesh):
    return jax.device_put(x, NamedSharding(mesh, P("x")))


def whole(x, mesh):
    return jax.device_put(x, NamedSharding(mesh, P()))


def mapped(function, mesh, out):
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=out, check_vma=False)
    from jax.experimental.shard_map import shard_map

    return shard_map(function, mesh, P("x"), out, check_rep=False)


def spectrum(a):
    return jnp.sort(abs(jnp.linalg.eigvals(a)))


def in_float64(a):
    return ((a.astype(np.float64) + 1e-12) - a) * 1e12


def with_jax_in_a_callback(a):
    return jax.pure_callback(lambda b: np.asarray(jnp.sin(b) + jnp.ones(2)), jax.ShapeDtypeStruct(a.shape, a.dtype), a)


def logged_scan(a):
    seen = []

    def step(total, row):
        io_callback(lambda row: seen.append(row.tolist()), None, row, ordered=True)
        return total + row.sum(), total

    result = jax.jit(lambda a: lax.scan(step, np.float32(0), a))(a)
    jax.effects_barrier()
    return result, np.float32(seen)


def x64(program):
    def run(mesh):
        with enable_x64(True):
            return program(mesh)

    return run


def chained(mesh):
    wide = jax.jit(in_float64)(rows(A, mesh))
    narrow = (wide * rows(np.float64(A), mesh)).astype(np.float32)
    return wide, narrow, narrow + rows(A, mesh), jnp.zeros(2) + jnp.asarray(np.float64([1, 2]))


def restored(mesh):
    """As NetKet loads a saved state: each array gets the sharding of the one that it replaces."""
    old, new = whole(np.complex128(A), mesh) * 2, whole(np.complex128(A), mesh)
    constrain = functools.partial(lax.with_sharding_constraint, shardings=old.sharding)
    return [
        abs(x).astype(np.float32)
        for x in (constrain(new), jax.jit(constrain)(new), jax.device_put(new, old.sharding) + old)
    ]


PROGRAMS = {
    "repaired": lambda mesh: (jax.jit(jnp.sort)(LARGE), jnp.sort(whole(LARGE, mesh))),
    "sharded": lambda mesh: jax.jit(lambda a: (jnp.cumsum(a, 1), a.max()))(rows(A, mesh)),
    "plan": lambda mesh: jax.jit(spectrum)(A),
    "plan of sharded": lambda mesh: jax.jit(lambda a, b: (a * spectrum(b), 2.0))(rows(A, mesh), whole(A, mesh)),
    "ahead of time": lambda mesh: jax.jit(spectrum).lower(whole(A, mesh)).compile()(whole(A, mesh)),
    "out_shardings": lambda mesh: [
        jax.jit(function, out_shardings=NamedSharding(mesh, P("x")))(A) for function in (spectrum, jnp.tanh)
    ],
    "eager": lambda mesh: (spectrum(jnp.asarray(A)), jnp.fft.fft(whole(A, mesh)), jnp.zeros(2), rows(A, mesh) * 1j),
    "keys": lambda mesh: jax.jit(lambda key: (jax.random.split(key), spectrum(jax.random.normal(key, (2, 2)))))(
        jax.random.key(0)
    ),
    "gradient": lambda mesh: jax.grad(lambda a: jnp.linalg.eigvalsh(a)[0])(whole(A, mesh)),
    "callback": lambda mesh: jax.jit(with_jax_in_a_callback)(whole(A, mesh)),
    "scan": lambda mesh: logged_scan(whole(A, mesh)),
    "shard_map": lambda mesh: jax.jit(mapped(lambda a: lax.psum(spectrum(a), "x"), mesh, P()))(rows(A, mesh)),
    "eager shard_map": lambda mesh: mapped(lambda a: a * spectrum(a), mesh, P("x"))(rows(A, mesh)),
    "restored": x64(restored),
    "float64": x64(chained),
    "float64 shard_map": x64(lambda mesh: jax.jit(mapped(in_float64, mesh, P("x")))(rows(np.float64(A), mesh))),
}


def described(mesh):
    return None if mesh is None or mesh.empty else (mesh.axis_names, getattr(mesh, "axis_types", None))


def placement(x):
    """What a program can learn of where an array is, but the device. Types that the GPU lacks stay on the CPU."""
    if not isinstance(x, jax.Array):
        return None
    typed = jax.typeof(x).sharding if hasattr(jax, "typeof") else None
    on_mesh = x.dtype in (np.float64, np.complex64) or described(getattr(x.sharding, "mesh", None))
    return on_mesh, typed and (described(typed.mesh), typed.spec)


@pytest.fixture(scope="module", params=[*((kind, "auto") for kind in KINDS), (KINDS[-1], "fastest")], ids="-".join)
def kind(request):
    with metalsafe.configure(placement=request.param[1]):
        yield request.param[0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_mesh_of_the_gpu_acts_as_one_of_the_cpu(everywhere, name, kind):
    with mesh_of(CPU, kind) as mesh:
        expected = PROGRAMS[name](mesh)
    with mesh_of(GPU, kind) as mesh:
        actual = PROGRAMS[name](mesh)
    assert_equal(actual, expected, slack=10)
    if name in ("float64", "restored") and kind in ("with", "unset"):
        return  # where no mesh is set, one that only an array on the CPU had may be forgotten
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert placement(got) == placement(want), (got, want)


def test_a_marked_function_and_its_explanation_under_a_mesh(kind):
    with mesh_of(GPU, kind) as mesh:
        a = rows(A, mesh)
        result = metalsafe.jit(lambda a: a * spectrum(whole(a, mesh)))(a)
        assert "eig" in str(metalsafe.explain(spectrum)(whole(A, mesh)))
    np.testing.assert_allclose(result, A * [2, 3], rtol=1e-5)
    assert result.sharding.mesh == mesh


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no references")
def test_a_program_that_only_jax_itself_can_run(everywhere, kind):
    def program(mesh):
        total = jax.new_ref(whole(A, mesh))
        result = jax.jit(lambda ref, a: (ref.__setitem__(..., ref[...] + a), jnp.sin(a))[1])(total, whole(A, mesh))
        return total[...] + whole(A, mesh), result + whole(A, mesh)

    with mesh_of(CPU, kind) as mesh:
        expected = program(mesh)
    with mesh_of(GPU, kind) as mesh:
        assert_equal(program(mesh), expected)
