"""The loops and blocks that large matrices take, tried on small ones by shrinking the limits."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from support.compare import assert_equal, assert_same_on_gpu, on_plain_cpu
from test_complex_numbers import normal
from test_linalg import cholesky, definite, lower_only

import metalsafe
from metalsafe.rewrites.algorithms import linalg
from metalsafe.rewrites.rules.linalg import ALGORITHMS


@pytest.fixture
def small_limits(monkeypatch):
    for module in (linalg.cholesky, linalg.lu, linalg.reflections, linalg.solves):
        monkeypatch.setattr(module, "unrolled", lambda _, real: max(real // 16, 1))
    monkeypatch.setattr(linalg.cholesky, "_BLOCK_WORK", 1 << 13)
    monkeypatch.setattr(linalg.panels, "_MOST_TRIPS", 4)
    monkeypatch.setattr(linalg.solves, "_MOST_BLOCKS", 2)
    monkeypatch.setattr(linalg.solves, "_BLOCKS_PER_TRIP", 2)


def test_cholesky_in_nested_loops(small_limits):
    a = definite(normal(3, 29, 29).real)
    a[1, 25, 25] = -1
    assert_same_on_gpu(cholesky, lower_only(a))


def test_lu_in_nested_loops(small_limits):
    assert_same_on_gpu(lax.linalg.lu, normal(2, 11, 14).real, slack=10)


def test_qr_in_nested_loops(small_limits):
    assert_same_on_gpu(lambda a: tuple(jnp.linalg.qr(a)), normal(2, 15, 11).real, slack=10)


def test_a_solve_in_a_loop_is_finite_only_as_far_as_substitution_is(small_limits):
    a, b = np.tril(definite(normal(4, 37, 37).real)), normal(4, 37, 2).real.copy()
    a[1, 20, 20], a[2, 21, 19], a[2, 35, 3], b[3, 9, 1] = 0, np.nan, np.nan, np.inf

    x = metalsafe.jit(lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True, lower=True))(a, b)
    expected = np.array([scipy.linalg.blas.strsm(1, *system, lower=True) for system in zip(a, b)])
    assert_equal(np.asarray(x), np.where(np.isfinite(expected), expected, np.nan))
    assert np.isfinite(expected).sum(1).tolist() == [[37, 37], [20, 20], [21, 21], [37, 9]]


# The emulator is slow to compile large programs, so the rest run the algorithms themselves on the CPU.


@pytest.mark.parametrize(("left_side", "lower", "transpose_a"), list(itertools.product([False, True], repeat=3)))
def test_a_solve_in_a_loop_with_every_flag(small_limits, left_side, lower, transpose_a):
    flags = {"left_side": left_side, "lower": lower, "transpose_a": transpose_a}
    flags |= {"conjugate_a": lower, "unit_diagonal": left_side == transpose_a}
    a, b = lower_only(definite(normal(2, 35, 35)) / 99), normal(2, 35, 3)
    a, b = a if lower else a.swapaxes(1, 2), b if left_side else b.swapaxes(1, 2)
    actual = on_plain_cpu(lambda a, b: ALGORITHMS["triangular_solve"](a, b, **flags), a, b)
    assert_equal(actual, on_plain_cpu(lambda a, b: lax.linalg.triangular_solve(a, b, **flags), a, b), slack=10)


def test_complex_matrices_in_panels(small_limits):
    a = normal(1, 7, 5)
    assert_equal(tuple(on_plain_cpu(ALGORITHMS["lu"], a)), tuple(on_plain_cpu(lax.linalg.lu, a)), slack=10)
    h = definite(a @ a.swapaxes(1, 2))
    assert_equal(np.tril(on_plain_cpu(ALGORITHMS["cholesky"], h)), np.tril(on_plain_cpu(cholesky, h)), slack=10)
    q = on_plain_cpu(lambda a: ALGORITHMS["householder_product"](*ALGORITHMS["geqrf"](a)), a)
    assert_equal(q, on_plain_cpu(jnp.linalg.qr, a).Q, slack=10)


def test_inverted_blocks_keep_the_residual_of_substitution():
    size = 520
    points = np.linspace(0, 1, size)
    kernel = np.exp(-50 * (points[:, None] - points) ** 2)
    differences = np.linalg.matrix_power(np.eye(size) - np.eye(size, k=1), 3)
    a = np.float32(
        [scipy.linalg.cholesky(kernel + 1e-10 * np.eye(size)), scipy.linalg.lu(np.float32(kernel))[2], differences]
    )
    b = np.concatenate([normal(3, size, 1).real, a @ normal(3, size, 1).imag], 2)

    def residuals(solve):
        x = np.asarray(on_plain_cpu(lambda a, b: solve(a, b, left_side=True, lower=False), a, b), float)
        return np.linalg.norm(a @ x - b, axis=1) / np.linalg.norm(abs(a) @ abs(x), axis=1)

    assert (residuals(ALGORITHMS["triangular_solve"]) < 5 * residuals(lax.linalg.triangular_solve)).all()


@pytest.mark.parametrize("kind", [np.real, np.asarray], ids=["real", "complex"])
def test_dependent_columns_leave_q_orthogonal(kind):
    a = kind(normal(16, 6, 2)) @ kind(normal(16, 2, 5, seed=1))
    a[..., -1], a[0], a[1] = kind(normal(16, 6, seed=2)), 1, 0

    def function(a):
        packed, taus = ALGORITHMS["geqrf"](a)
        return ALGORITHMS["householder_product"](packed, taus), jnp.triu(packed[:, :5])

    q, r = jax.device_get(on_plain_cpu(function, a))
    assert abs(q.conj().swapaxes(1, 2) @ q - np.eye(5)).max() < 2e-6
    assert abs(q @ r - a).max() < 1e-5
