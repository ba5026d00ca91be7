"""complex64 as pairs of float32 gives the CPU's results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same, assert_same_on_gpu, on_plain_cpu
from support.forms import repaired

import metalsafe

INF, NAN = np.inf, np.nan
FUNCTIONS = "exp exp2 expm1 log log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh logistic"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 2)).astype(np.float32).view(np.complex64)[..., 0]


def grid(reals, imags):
    z = np.empty((len(reals), len(imags)), np.complex64)
    z.real, z.imag = np.array(reals)[:, None], imags
    return z.ravel()


def parts(function):
    """Comparing complex numbers would let a NaN in one part hide the other part."""
    return lambda *z: jax.tree.map(lambda w: (w.real, w.imag), function(*z))


def test_arguments_and_results_keep_every_bit():
    values = [0.0, -0.0, 1.5, INF, -INF, NAN]
    z = grid(values, values)
    result = metalsafe.jit(lambda z: z[::-1])(z)
    assert result.dtype == np.complex64
    assert np.asarray(result).tobytes() == z[::-1].tobytes()


def test_arithmetic_with_special_values():
    values = [0.0, -0.0, 1, -2, INF, -INF, NAN]
    z, w = np.meshgrid(grid(values, values), grid(values, values))
    assert_same_on_gpu(parts(lambda z, w: [z + w, z - w, z * w, z / w, lax.max(z, w), lax.min(z, w), -z.conj()]), z, w)
    assert_same_on_gpu(lambda z, w: [z == w, z != w, z < w, jnp.isnan(z), jnp.isinf(z)], z, w)


def test_division_and_size_neither_overflow_nor_vanish():
    z = normal(2, 8) * np.float32([[1e30], [1e-30]])
    assert_same_on_gpu(lambda z: [z / z[:, ::-1], abs(z[0]), abs(z[1]), lax.sign(z), jnp.sqrt(z[0]), jnp.log(z)], z)


def test_functions_of_ordinary_and_of_tiny_numbers():
    assert_same_on_gpu(lambda z: [getattr(lax, name)(z) for name in FUNCTIONS.split()], 2 * normal(64))
    z, names = (
        1e-6 * normal(16),
        ["expm1", "log1p", "sin", "tan", "sinh", "tanh", "arcsin", "arctan", "arcsinh", "arctanh"],
    )
    results = metalsafe.jit(lambda z: [getattr(jnp, name)(z) for name in names])(z)
    for name, result in zip(names, results):
        np.testing.assert_allclose(np.asarray(result), getattr(np, name)(z.astype(complex)), rtol=1e-5, err_msg=name)


def test_both_sides_of_the_branch_cuts():
    line, zeros = [-3, -1.5, -0.5, 0.5, 1.5, 3], [0.0, -0.0]
    cut = [lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.asin, lax.acosh, lax.atanh, lax.asinh, lax.atan, jnp.angle]
    assert_same_on_gpu(lambda z: [f(z) for f in cut], np.concatenate([grid(line, zeros), grid(zeros, line)]))


def test_an_overflow_on_the_real_axis_stays_real():
    results = metalsafe.jit(lambda z: [jnp.exp(z), jnp.sinh(z), jnp.cosh(z)])(np.complex64([100]))
    np.testing.assert_array_equal(np.asarray(results).view(np.float32), [[INF, 0]] * 3)


def test_functions_at_infinity():
    z = np.concatenate([grid([INF, -INF], [1, -2, INF]), grid([0, 1, -2], [INF, -INF]), grid([0, NAN], [0.5, NAN])])
    functions = [lax.abs, lax.log, lax.log1p, lax.sqrt, lax.sin, lax.cos, lax.tanh, lax.asin, lax.asinh, lax.acosh]
    assert_same_on_gpu(parts(lambda z: [f(z) for f in functions]), z)


def test_an_infinite_real_part_with_an_angle_that_is_not_known():
    z = grid([INF, -INF], [1, -2, INF, NAN])
    assert_same_on_gpu(parts(lambda z: [f(z) for f in (lax.exp, lax.exp2, lax.sinh, lax.cosh, lax.abs)]), z)


def test_powers():
    z, w = np.append(normal(12), np.complex64([0, 0, 1])), np.append(normal(12, seed=1), np.complex64([0, 2, NAN]))
    assert_same_on_gpu(lambda z, w: [z**w, z**2.5, 2**w, *(z**n for n in (0, 1, 7, -3))], z, w)
    assert_same_on_gpu(lambda z, w, n: [lax.atan2(z, w), lax.pow(z, n)], z[:12], w[:12], np.arange(12, dtype=np.int32))


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_casts_and_constants():
    def function(z, n):
        down = [lax.convert_element_type(z.real + 2j, dtype) for dtype in (np.float16, np.int32, np.bool_)]
        up = [x.astype(np.complex64) for x in (n, n > 2, n.astype(jnp.bfloat16))]
        return down, up, lax.iota(np.complex64, 5), z * normal(5, seed=3), lax.complex(z.imag, np.float32(1))

    assert_same_on_gpu(function, 3 * normal(5), np.arange(5, dtype=np.int32))


def test_dots_and_convolutions():
    def function(a, b, x):
        mixed = lax.dot_general(x.astype(np.int32), b, (((2,), (1,)), ((0,), (0,))), None, np.complex64)
        convolved = lax.conv_general_dilated(a, a[:, :, :2], (2,), "SAME")
        return a @ b, a @ x.mT, mixed, jnp.vdot(a, a), convolved, jnp.convolve(a[0, 0], b[0, 0])

    assert_same_on_gpu(function, normal(2, 3, 4), normal(2, 4, 5, seed=1), 4 * normal(2, 3, 4, seed=2).real)


@pytest.mark.parametrize("large_first", [True, False])
def test_a_large_operand_is_read_once(large_first):
    def function(large, small):
        operands = [(large, 2, 0), (small, 0, 2)][:: 1 if large_first else -1]
        (x, y), summed, batch = zip(*operands)
        return lax.dot_general(x, y, (([summed[0]], [summed[1]]), ([batch[0]], [batch[1]])))

    arguments = normal(2, 4096, 8), normal(8, 3, 2, seed=1)
    assert_same_on_gpu(function, *arguments)
    assert [op.name for op in repaired(function, *arguments).block.ops].count("dot_general") == 2


def test_reductions_and_cumulative_operations():
    def function(z):
        tied = lax.complex(jnp.round(z.real), z.imag)
        custom = lax.reduce(
            (z, z.real), (np.complex64(0), np.float32(0)), lambda x, y: (x[0] + y[0], x[1] + y[1]), (1,)
        )
        cumulative = [lax.cumsum(z, 1), lax.cumprod(z, 1, reverse=True), lax.cummax(tied, 1), lax.cummin(tied)]
        return z.sum(0), z.prod(), z.prod(1), z[:0].prod(0), tied.max(1), tied.min(), z.var(), custom, cumulative

    assert_same_on_gpu(function, normal(3, 7))


def test_windows():
    def function(z):
        geometry = (2, 3), (1, 2), [(1, 0), (1, 2)], (1, 2), (2, 1)
        folds = [(0, lax.add), (1, lax.mul), (-INF, lax.max), (INF, lax.min), (2, lax.mul)]
        return [lax.reduce_window(z, np.complex64(start), fold, *geometry) for start, fold in folds]

    assert_same_on_gpu(function, normal(4, 6))


def test_shapes_and_indexing():
    def function(z, rows):
        moved = jnp.concatenate([z.T[::-1], jnp.pad(z, 1, constant_values=2j)[:3, :5]]).reshape(5, 6)
        filled = [z.at[rows].get(mode="fill", fill_value=fill) for fill in (None, 1 - 2j)]
        updated = lax.dynamic_update_slice(z, z[:2, :1], (rows[0], rows[1]))
        return moved, z[rows], filled, updated, jnp.where(z.real > 0, z, 1j), lax.optimization_barrier((z, rows))

    assert_same_on_gpu(function, normal(5, 3), np.int32([4, 0, 9]))


def test_scatters_with_repeated_and_dropped_indices():
    def function(z, rows, new):
        z, new = (lax.complex(jnp.round(x.real), x.imag) for x in (z, new))
        at, once = z.at[rows], z.at[rows[:3]]
        return (
            at.add(new),
            at.mul(new),
            at.max(new),
            at.min(new, mode="clip"),
            once.set(new[:3]),
            once.mul(2j, unique_indices=True),
        )

    assert_same_on_gpu(function, normal(4, 3), np.int32([2, 7, 0, 2, 2]), normal(5, 3, seed=1))


def test_sorting():
    z = np.append(normal(12).real.round() + 1j * normal(12).imag, [NAN, complex(1, NAN)]).astype(np.complex64)
    assert_same_on_gpu(lambda z: (parts(jnp.sort)(z), jnp.argsort(z), lax.sort_key_val(z.imag[:12], z[:12])), z)


def test_control_flow_and_gradients():
    def loss(z, xs):
        def step(state, x):
            state = lax.cond(x.real > 0, lambda: state * x, lambda: jnp.exp(1j * state.real) + x)
            return state, abs(state).sum()

        return lax.scan(step, z, xs)[1].sum()

    def function(z, xs):
        halved = lax.while_loop(lambda w: abs(w).max() > 0.1, lambda w: w * 0.5j, z)
        return jax.vmap(jax.grad(loss), (0, None))(z, xs), halved

    assert_same_on_gpu(function, normal(2, 3), normal(5, seed=1))


def test_what_has_no_translation_runs_on_the_cpu():
    z = normal(4)
    assert assert_same(lambda z: (z * z).at[np.array([1, 1])].apply(jnp.square) + 1, z)
    assert assert_same(lambda z: (z * z).astype(np.complex128) / 3, z, x64=True)


def test_eager_operations(everywhere):
    z = jnp.exp(1j * jnp.arange(4.0))
    np.testing.assert_allclose(np.asarray(z), on_plain_cpu(lambda: jnp.exp(1j * jnp.arange(4.0))), rtol=1e-6)
    np.testing.assert_allclose(np.asarray(abs(z * z)), 1, rtol=1e-6)


def test_division_by_a_real_number_is_short_and_keeps_the_special_values():
    values = [0.0, -0.0, 1, -2, INF, -INF, NAN]
    z, x = np.meshgrid(grid(values, values), np.float32(values))

    def function(z, x):
        return [z / x, lax.div(z, x.astype(z.dtype)), *(lax.div(z, np.complex64(c)) for c in (3, 2j))]

    assert_same_on_gpu(parts(function), z, x)
    for divide, most in ((lambda z, x: z / x, 12), (lambda z, x: z / 3, 7)):
        assert sum(op.output.shape == z.shape for op in repaired(divide, z, x).block.ops) <= most


@pytest.mark.parametrize("scale", [1e-30, 1e-22, 1e20, 1e30])
def test_no_function_squares_a_size(scale):
    z, names = (
        np.float32(scale) * normal(8),
        ["sqrt", "log", "log1p", "arcsin", "arccos", "arcsinh", "arccosh", "arctanh"],
    )
    results = _at_any_scale(z, tuple(names))
    exact = z.astype(complex)
    expected = [*(getattr(np, name)(exact) for name in names), exact**-0.5, 1 / exact, abs(exact), exact / abs(exact)]
    for name, got, want in zip([*names, "rsqrt", "reciprocal", "abs", "sign"], results, expected, strict=True):
        want = exact if name == "log1p" and scale < 1 else want  # NumPy's own loses the real part
        np.testing.assert_allclose(np.asarray(got), want, rtol=1e-5, err_msg=name)


@functools.partial(metalsafe.jit, static_argnums=1)
def _at_any_scale(z, names):
    return [*(getattr(jnp, name)(z) for name in names), lax.rsqrt(z), 1 / z, abs(z), lax.sign(z)]
