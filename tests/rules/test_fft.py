"""The FFT on the GPU equals the CPU's, for every kind of length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu, on_plain_cpu
from test_complex_numbers import normal

from metalsafe.rewrites.algorithms import fft


@pytest.mark.parametrize("lengths", [(1, 2, 7, 64), (90,), (67,)], ids=["direct", "stages", "prime"])
def test_the_four_transforms(lengths):
    def function(z):
        return [[jnp.fft.fft(z, n), jnp.fft.ifft(z, n), jnp.fft.rfft(z.real, n), jnp.fft.irfft(z, n)] for n in lengths]

    assert_same_on_gpu(function, normal(2, 90))


def test_several_axes():
    def function(z):
        return jnp.fft.fftn(z), jnp.fft.ifft2(z, axes=(0, 2)), jnp.fft.rfftn(z.real), jnp.fft.irfftn(z, (3, 5, 7))

    assert_same_on_gpu(function, normal(3, 5, 6))


def test_the_real_inverse_ignores_what_the_cpu_ignores():
    def function(z, ignored):
        return [jnp.fft.irfft(lax.complex(z.real, ignored)[..., part]) for part in (np.s_[:], np.r_[:3, 40])]

    ignored = normal(41).imag.copy()
    ignored[[0, -1]] = np.nan, np.inf
    assert_same_on_gpu(function, normal(41), ignored)


def test_in_a_loop_and_under_grad():
    def energy(x):
        smooth = lax.fori_loop(0, 3, lambda _, y: jnp.fft.irfft(jnp.fft.rfft(y) * 0.9j) + y, x)
        return (abs(jnp.fft.fft(smooth)) ** 2).sum()

    assert_same_on_gpu(jax.grad(energy), normal(12).real)


def test_tables_that_are_built_on_the_gpu():
    assert_same_on_gpu(jnp.fft.fft, normal(8209))


@pytest.mark.parametrize("length", [2**20, 1_000_003])
def test_a_million_points_are_accurate_and_need_a_small_program(length):
    def function(z):
        return fft.transform(z, fft_type=0, fft_lengths=(length,))

    z = normal(length)
    exact = np.fft.fft(z.astype(complex))
    ours, cpu = (np.linalg.norm(np.asarray(on_plain_cpu(f, z)) - exact) for f in (function, jnp.fft.fft))
    assert ours < 10 * cpu
    program = jax.make_jaxpr(function)(z)
    assert len(program.eqns) < 200
    assert sum(table.size for table in program.consts) < length / 10
