"""Transforms of real rows, where an element of the spectrum stands for its conjugate at the mirrored index too.

JAX holds the elements whose index is in the lower half. Stages do half the work if they hold those whose lowest digit
is, but then half of the elements must be mirrored. With a single product that gains nothing.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.axes import stacked_pair
from metalsafe.rewrites.algorithms.fft.chirps import by_convolution
from metalsafe.rewrites.algorithms.fft.radices import has_stages, real_stages_for
from metalsafe.rewrites.algorithms.fft.roots import Parts
from metalsafe.rewrites.algorithms.fft.stages import in_stages, reshaped


def forward(x: Parts) -> Parts:
    """From `[rows, length, 1]` to `[rows, length // 2 + 1, 1]`."""
    rows, length, _ = x[0].shape
    kept = length // 2 + 1
    if not has_stages(length):
        return by_convolution(x, length, kept, -1)
    stages, halved = real_stages_for(rows, length, inverse=False)
    if not halved:
        return in_stages(x, stages, -1, kept=kept)
    z, radix = in_stages(x, stages, -1, halved=True), stages[0].radix
    z, count, half = reshaped(z, rows, length // radix, -1), -(-kept // radix), (radix + 1) // 2
    mirrored = _mirrored(tuple(part[:, -count:, 1 - radix % 2 :] for part in z))
    z = tuple(stacked_pair(part[:, :count, :half], other, 2) for part, other in zip(z, mirrored))
    return tuple(part[..., :radix].reshape(rows, -1, 1)[:, :kept] for part in reshaped(z, rows, count, -1))


def inverse(z: Parts, length: int) -> Parts:
    """From `[rows, length // 2 + 1, 1]` to `[rows, length, 1]`, not scaled."""
    rows, kept, _ = z[0].shape
    # The imaginary parts of the first element, and of the last one for an even length, are never read.
    places = lax.broadcasted_iota(np.int32, (1, kept, 1), 1)
    paired = (places > 0) & (places < (length + 1) // 2)
    z = z[0], jnp.where(paired, z[1], np.float32(0))
    doubled = tuple(part * jnp.where(paired, np.float32(2), np.float32(1)) for part in z)
    if not has_stages(length):
        return by_convolution(doubled, length, length, 1)[:1]
    stages, halved = real_stages_for(rows, length, inverse=True)
    if len(stages) == 1:
        return in_stages(z, stages, 1, to_real=True, halved=True)
    if halved:
        z = reshaped(_by_lowest_digit(reshaped(z, rows, kept), length, stages[-1].radix), rows, -1, 1)
        return in_stages(z, stages, 1, to_real=True, halved=True)
    # The last element would need a pad for one more digit, so it is added by itself.
    (x,) = in_stages(tuple(part[:, :-1] for part in doubled), stages, 1, to_real=True)
    return ((x.reshape(rows, -1, 2) + z[0][:, -1:] * np.array([[[1, -1]]], np.float32)).reshape(x.shape),)


def _by_lowest_digit(z: Parts, length: int, radix: int) -> Parts:
    rows, half = len(z[0]), radix // 2 + 1
    count, is_odd = divmod(length // radix, 2)
    end = count * radix

    def runs(part: Any, start: int) -> Any:
        return part[:, start : start + end].reshape(rows, count, radix)

    first = tuple(runs(part, 0)[..., :half] for part in z)
    last = _mirrored(tuple(runs(part, 1)[..., -half:] for part in z))
    if is_odd:
        return tuple(jnp.concatenate([a, x[:, None, end : end + half], b], 1) for a, x, b in zip(first, z, last))
    return tuple(stacked_pair(a, b, 1) for a, b in zip(first, last))


def _mirrored(z: Parts) -> Parts:
    """The conjugates, with all but the first axis reversed. Both parts take one launch."""
    real, imag = reshaped(z, len(z[0]), -1)
    real, imag = jnp.split(lax.rev(stacked_pair(real, imag, 0), [2]), 2)
    return reshaped((real, -imag), *z[0].shape)
