"""Single operations that a rule replaces, with no other work around them to hide its cost.

Each public function gives a function and the shapes of its arguments.
"""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.gpu_count.applications import Program, shaped


def fft_of_short_rows() -> Program:
    return jnp.fft.fft, [shaped(65_536, 64, dtype=jnp.complex64)]


def fft_of_rows() -> Program:
    return jnp.fft.fft, [shaped(4096, 1024, dtype=jnp.complex64)]


def fft_of_odd_rows() -> Program:
    return jnp.fft.fft, [shaped(4096, 945, dtype=jnp.complex64)]


def fft_of_prime_rows() -> Program:
    return jnp.fft.fft, [shaped(4096, 1009, dtype=jnp.complex64)]


def fft_of_a_million() -> Program:
    return jnp.fft.fft, [shaped(2**20, dtype=jnp.complex64)]


def rfft_of_frames() -> Program:
    return jnp.fft.rfft, [shaped(16_384, 512)]


def irfft_of_frames() -> Program:
    return jnp.fft.irfft, [shaped(16_384, 257, dtype=jnp.complex64)]


def fft2_of_an_image() -> Program:
    return jnp.fft.fft2, [shaped(2048, 2048, dtype=jnp.complex64)]


def rfft2_of_channels() -> Program:
    return jnp.fft.rfft2, [shaped(32, 32, 64, 64)]


def rfftn_of_a_volume() -> Program:
    return jnp.fft.rfftn, [shaped(256, 256, 256)]


def top_k_of_long_rows() -> Program:
    return lambda x: lax.top_k(x, 10), [shaped(256, 100_000)]


def embedding_gradient() -> Program:
    return jax.grad(lambda table, i: jnp.sin(table[i]).sum()), [shaped(50_000, 256), shaped(64, 2048, dtype=jnp.int32)]


def cholesky_of_4096() -> Program:
    return jnp.linalg.cholesky, [shaped(4096, 4096)]


def solve_of_2048() -> Program:
    return jnp.linalg.solve, [shaped(2048, 2048), shaped(2048, 64)]


def qr_of_a_tall_matrix() -> Program:
    return jnp.linalg.qr, [shaped(100_000, 128)]
