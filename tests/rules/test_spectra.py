"""`eigh` and `svd` of batches of small matrices run on the GPU, and agree with the CPU up to the vectors' signs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu, on_plain_cpu, plan_of
from test_complex_numbers import normal
from test_linalg import lower_only

from metalsafe.rewrites.algorithms.linalg import jacobi
from metalsafe.rewrites.rules.linalg import ALGORITHMS


@pytest.fixture(autouse=True)
def _short_trips(monkeypatch):
    """They compile faster."""
    monkeypatch.setattr(jacobi, "_ROUNDS_PER_TRIP", 2)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def hard_matrices(rows, columns, kind):
    """Random, ill-conditioned, with repeated values, of low rank, of ones and of zeros, tiny, and huge."""
    size = min(rows, columns)
    left, right = (np.linalg.qr(kind(normal(n, size)))[0] for n in (rows, columns))
    spectra = np.logspace(0, -7, size), (-1.0) ** np.arange(size), np.arange(size) < size / 3
    plain = kind(normal(rows, columns, seed=1))
    special = [(left * values) @ adjoint(right) for values in spectra]
    return np.array([plain, *special, plain * 0 + 1, plain * 0, plain * 1e-30, plain * 1e35], plain.dtype)


def assert_factors(a, u, values, vh, exact):
    size = values.shape[1]
    scale = abs(exact).max(1)[:, None, None] + 1e-99
    assert (abs((u[..., :size] * values[:, None].astype(float)) @ vh[:, :size] - a) / scale).max() < 2e-6
    assert (abs(values - exact) / scale[..., 0]).max() < 2e-6
    for product in (adjoint(u) @ u, vh @ adjoint(vh)):
        assert abs(product - np.eye(product.shape[1])).max() < 3e-6


def assert_largest_is_positive(rows):
    ties = abs(rows) > abs(rows).max(2, keepdims=True) - 1e-5
    assert (ties & (rows.real > 0) & (abs(rows.imag) < 1e-6)).any(2).all()


def test_a_function_of_a_matrix_with_its_gradient():
    def loss(a):
        values, vectors = jnp.linalg.eigh(a)
        return (((vectors * jnp.tanh(values)[..., None, :]) @ vectors.mT) * np.tri(3, dtype=np.float32)).sum()

    assert_same_on_gpu(jax.value_and_grad(loss), normal(2, 4, 3, 3).real + np.diag(np.float32([-4, 0, 4])), slack=10)


def test_the_nearest_orthogonal_matrix_with_its_gradient():
    def loss(a):
        u, values, vh = jnp.linalg.svd(a, full_matrices=False)
        return ((u @ vh) * np.tri(2, 3, dtype=np.float32)).sum() + values[:, 0].sum()

    assert_same_on_gpu(jax.value_and_grad(loss), normal(8, 2, 3).real, slack=10)


def test_complex_values_from_the_upper_triangle():
    a = lower_only(normal(8, 2, 2)).swapaxes(1, 2)
    assert_same_on_gpu(lambda a: lax.linalg.eigh(a, lower=False, symmetrize_input=False)[1], a)


@pytest.mark.parametrize("shape", [(7, 4, 4), (8, 65, 65)], ids=["few", "large"])
def test_the_others_stay_on_the_cpu(shape):
    for function in (jnp.linalg.eigvalsh, jnp.linalg.svdvals):
        assert "CPU" in plan_of(function, np.ones(shape, np.float32))


# The emulator is slow to compile large programs, so the rest run the algorithms themselves on the CPU.


@pytest.mark.parametrize(("size", "kind"), [(1, np.real), (33, np.real), (6, np.asarray)])
def test_eigh_of_hard_matrices(size, kind):
    a = hard_matrices(size, size, kind)
    a = (a + adjoint(a)) / 2
    given = np.concatenate([a, np.full_like(a[:1], np.nan)])
    vectors, values = jax.device_get(on_plain_cpu(lambda a: ALGORITHMS["eigh"](a, lower=True), lower_only(given)))
    assert np.isnan(values[-1]).all()
    assert_factors(a, vectors[:-1], values[:-1], adjoint(vectors[:-1]), np.linalg.eigvalsh(a.astype(complex)))
    assert_largest_is_positive(adjoint(vectors[:-1]))


@pytest.mark.parametrize(
    ("shape", "kind", "full"), [((6, 5), np.real, True), ((3, 9), np.real, True), ((7, 2), np.asarray, False)]
)
def test_svd_of_hard_matrices(shape, kind, full):
    a = hard_matrices(*shape, kind)
    values, u, vh = jax.device_get(on_plain_cpu(lambda a: ALGORITHMS["svd"](a, full_matrices=full, compute_uv=True), a))
    assert [x.shape for x in (u, values, vh)] == [x.shape for x in np.linalg.svd(a, full)]
    assert_factors(a, u, values, vh, np.linalg.svd(a.astype(complex), compute_uv=False))
    assert_largest_is_positive(adjoint(u) if shape[0] < shape[1] else vh)
