"""Factorizations and solves on the GPU follow LAPACK's conventions, and match its residuals."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same, assert_same_on_gpu, on_plain_cpu
from test_complex_numbers import normal

import metalsafe
from metalsafe.rewrites.rules.linalg import ALGORITHMS


def definite(a):
    return a @ a.conj().swapaxes(-1, -2) + a.shape[-1] * np.eye(a.shape[-1], dtype=np.float32)


def lower_only(a):
    return np.where(np.tri(a.shape[-1], dtype=bool), a, np.float32(np.nan))


def cholesky(a):
    return lax.linalg.cholesky(a, symmetrize_input=False)


@pytest.mark.parametrize("kind", [np.real, np.asarray], ids=["real", "complex"])
def test_cholesky_reads_one_triangle_and_gives_nan_unless_definite(kind):
    a = definite(kind(normal(2, 3, 4, 4)))
    a[0, 1, 3, 3], a[1, 0], a[1, 1] = -1, 0, 1
    assert_same_on_gpu(lambda a, b: (cholesky(a), lax.linalg.cholesky_p.bind(b)), lower_only(a), a)


def test_cholesky_in_panels():
    a = definite(normal(3, 35, 35).real)
    a[1, 33, 33] = -1
    assert_same_on_gpu(cholesky, lower_only(a))


def test_triangular_solve_with_every_flag():
    def function(a, b):
        names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
        options = [dict(zip(names, flags)) for flags in itertools.product([False, True], repeat=5)]
        return [lax.linalg.triangular_solve(a if flags["lower"] else a.mT, b, **flags) for flags in options]

    assert_same_on_gpu(function, lower_only(definite(normal(2, 2))), normal(2, 2, seed=1))


@pytest.mark.parametrize(("size", "dtype"), [(35, np.float32), (3, np.float16)])
def test_triangular_solve_in_blocks_and_in_half_precision(size, dtype):
    def function(a, b):
        return lax.linalg.triangular_solve(a, b, left_side=True, lower=True), lax.linalg.triangular_solve(a.T, b.T)

    a, b = lower_only(definite(normal(size, size).real)), normal(size, 2).real
    assert_same_on_gpu(function, a.astype(dtype), b.astype(dtype))


@pytest.mark.parametrize("a", [normal(2, 2, 4).real, normal(2, 3, 2)], ids=["wide and real", "tall and complex"])
def test_lu_and_qr_of_rectangular_matrices(a):
    assert_same_on_gpu(lambda a: (lax.linalg.lu(a), tuple(lax.linalg.qr(a))), a)


def test_lu_of_many_rows():
    assert_same_on_gpu(lax.linalg.lu, normal(2, 21, 5).real, slack=10)


def test_lu_without_columns():
    assert_same(lax.linalg.lu, np.ones((3, 0), np.float32))


def test_singular_and_badly_scaled_matrices():
    a = np.float32(
        [[[0, 1, 2], [0, 2, 4], [0, -4, 1]], np.zeros((3, 3)), np.eye(3), [[1, 3, 4], [-1, 2, 0], [1, 0, 0]]]
    )
    assert_same_on_gpu(lambda a: (lax.linalg.lu(a), tuple(jnp.linalg.qr(a)), tuple(jnp.linalg.slogdet(a))), a)
    scales = np.float32([1e25, 1e-25]).reshape(2, 1, 1)
    assert_same_on_gpu(lambda a: jnp.linalg.qr(a, "r") / scales, normal(2, 3, 2).real * scales)


def test_what_is_built_on_them_with_gradients_in_a_scan():
    def loss(a, xs):
        def step(total, x):
            density = jax.scipy.stats.multivariate_normal.logpdf(x, jnp.linalg.solve(a, x), a)
            return total + density + jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a), x).sum(), None

        return lax.scan(step, jnp.linalg.inv(a).sum(), xs)[0]

    assert_same_on_gpu(jax.value_and_grad(loss), definite(normal(2, 2).real), normal(4, 2).imag)


def test_tridiagonal_solve():
    below, above = normal(2, 19).real * np.float32([np.arange(19) > 0, np.arange(19) < 18])
    assert_same_on_gpu(lax.linalg.tridiagonal_solve, below, normal(19).imag + 5, above, normal(19, 2).real)


def test_tridiagonal_solve_exchanges_rows():
    (below, above), b = normal(2, 2, 6).real.copy(), normal(2, 6, 3).real
    below[:, 0] = above[:, -1] = np.nan
    below[1, 1:] = 0
    x = np.asarray(on_plain_cpu(ALGORITHMS["tridiagonal_solve"], below, np.zeros_like(below), above, b))
    np.testing.assert_allclose((np.diag(below[0, 1:], -1) + np.diag(above[0, :-1], 1)) @ x[0], b[0], atol=1e-4)
    assert np.isnan(x[1]).all()


def test_spectral_solvers_stay_on_the_cpu_and_say_why():
    (warning,) = assert_same(jnp.linalg.eigvalsh, definite(normal(3, 3).real))
    assert "display" in warning.reason


# The emulator is slow to compile large programs, so the rest run the algorithms themselves on the CPU.


@pytest.mark.parametrize(("left", "transpose"), list(itertools.product([False, True], repeat=2)))
def test_multiplying_by_q(left, transpose):
    a, c = normal(3, 3), normal(3, 3, seed=1)
    (reflectors, taus), q = np.linalg.qr(a, "raw"), np.linalg.qr(a)[0]
    result = on_plain_cpu(lambda *x: ALGORITHMS["ormqr"](*x, left=left, transpose=transpose), reflectors.T, taus, c)
    q = q.conj().T if transpose else q
    np.testing.assert_allclose(np.asarray(result), q @ c if left else c @ q, atol=1e-5)


@pytest.mark.parametrize("kind", [np.real, np.asarray], ids=["real", "complex"])
def test_the_whole_range_of_float32(kind):
    def function(a, b):
        solved = jnp.linalg.solve(a, b), jax.scipy.linalg.solve_triangular(a, b)
        return *solved, *jnp.linalg.qr(a), lax.linalg.lu(a)[0], cholesky(a)

    scales = np.float32([1e-30, 1e-22, 1e20, 1e30]).reshape(4, 1, 1)
    a, b = definite(kind(normal(3, 3))), kind(normal(3, 2, seed=1))
    actual = metalsafe.jit(function)(a * scales, b * scales)
    for got, want in zip(actual, on_plain_cpu(function, a * scales, b * scales)):
        np.testing.assert_allclose(np.asarray(got), want, rtol=2e-4)
