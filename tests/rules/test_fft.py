"""The FFT on the GPU equals the CPU's, for every kind of length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu, on_plain_cpu
from support.forms import repaired, shaped
from test_complex_numbers import normal

from metalsafe.rewrites.algorithms import fft


@pytest.mark.parametrize("lengths", [(1, 2, 7, 67), (144,), (263,)], ids=["direct", "stages", "prime"])
def test_the_four_transforms(lengths):
    def function(z):
        return [[jnp.fft.fft(z, n), jnp.fft.ifft(z, n), jnp.fft.rfft(z.real, n), jnp.fft.irfft(z, n)] for n in lengths]

    assert_same_on_gpu(function, normal(2, 270))


# Between them: a real stage that holds the whole spectrum and one that holds half; odd radices and odd numbers of rows
# to mirror; a matrix that is repeated for a batch and one that is not; and a convolution along an outer axis.
@pytest.mark.parametrize("shape", [(2, 135), (4096,), (2, 3 * 257), (2, 263, 2), (2, 67, 1)])
def test_every_arrangement_of_stages_is_accurate(shape):
    lengths, z = shape[1:] or shape, normal(*shape)
    half = z[..., : shape[-1] // 2 + 1]
    operands = [(z.real, z.imag), (z.real, z.imag), z.real, (half.real, half.imag)]
    results = on_plain_cpu(
        lambda x: [fft.transform(y, fft_type=i, fft_lengths=lengths) for i, y in enumerate(x)], operands
    )
    for name, x, result in zip(("fftn", "ifftn", "rfftn", "irfftn"), (z, z, z.real, half), results):
        exact = getattr(np.fft, name)(x * np.float64(1), lengths, range(-len(lengths), 0))
        ours = np.asarray(result[0]) + 1j * np.asarray(result[1]) if isinstance(result, tuple) else np.asarray(result)
        assert np.linalg.norm(ours - exact) < 6e-7 * np.linalg.norm(exact), name


def test_rows_of_very_different_scales_do_not_mix():
    x = normal(4, 2048).real * np.float32([[1e-20], [1e20], [np.nan], [1]])
    real, _ = on_plain_cpu(lambda x: fft.transform(x, fft_type=2, fft_lengths=(2048,)), x)
    exact = np.fft.rfft(x.astype(float)).real
    for row in (0, 1, 3):
        assert np.linalg.norm(np.asarray(real)[row] - exact[row]) < 6e-7 * np.linalg.norm(exact[row])


@pytest.mark.parametrize(("name", "length"), [("fft", 1024), ("rfft", 512), ("irfft", 513)])
def test_a_batch_of_short_rows_takes_one_product_and_no_copy(name, length):
    rows = shaped(4096, length, dtype=np.float32 if name == "rfft" else np.complex64)
    names = [op.name for op in repaired(getattr(jnp.fft, name), rows).block.ops]
    assert [x for x in names if x in ("dot_general", "transpose", "concatenate", "rev", "pad")] == ["dot_general"]


def test_several_axes():
    def function(z):
        return jnp.fft.fftn(z), jnp.fft.ifft2(z, axes=(0, 2)), jnp.fft.rfftn(z.real), jnp.fft.irfftn(z, (3, 5, 7))

    assert_same_on_gpu(function, normal(3, 5, 6))


def test_the_real_inverse_ignores_what_the_cpu_ignores():
    def function(z, ignored):
        return [jnp.fft.irfft(lax.complex(z.real, ignored)[..., part]) for part in (np.s_[:], np.r_[:3, 72])]

    ignored = normal(73).imag.copy()
    ignored[[0, -1]] = np.nan, np.inf
    assert_same_on_gpu(function, normal(73), ignored)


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
        return lax.complex(*fft.transform((z.real, z.imag), fft_type=0, fft_lengths=(length,)))

    z = normal(length)
    exact = np.fft.fft(z.astype(complex))
    ours, cpu = (np.linalg.norm(np.asarray(on_plain_cpu(f, z)) - exact) for f in (function, jnp.fft.fft))
    assert ours < 3 * cpu
    program = jax.make_jaxpr(function)(z)
    assert len(program.eqns) < 1000
    assert sum(table.size for table in program.consts) < length / 2
