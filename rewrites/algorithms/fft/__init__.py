"""The FFT as matrix products and elementwise operations on real and imaginary parts.

Each axis is transformed in turn, with the array seen as `[before, axis, after]`, so that no axis is transposed.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from metalsafe.rewrites.algorithms.fft import real
from metalsafe.rewrites.algorithms.fft.chirps import by_convolution
from metalsafe.rewrites.algorithms.fft.radices import has_stages, stages_for
from metalsafe.rewrites.algorithms.fft.stages import Parts, in_stages, reshaped

# XLA's numbers for the four transforms. What holds them differs between JAX releases.
_FFT, _IFFT, _RFFT, _IRFFT = range(4)


def transform(x: Any, *, fft_type: Any, fft_lengths: Sequence[int], **_: Any) -> Any:
    """Takes and gives a real array, or a pair for a complex one."""
    z: Parts = x if isinstance(x, tuple) else (x,)
    kind, shape = int(getattr(fft_type, "value", fft_type)), list(z[0].shape)
    if 0 in shape or not fft_lengths:
        return NotImplemented
    axes = range(-len(fft_lengths), 0)
    for axis in axes if kind == _IRFFT else reversed(axes):
        z = reshaped(z, math.prod(shape[:axis]), shape[axis], -1)
        if axis == -1 and kind in (_RFFT, _IRFFT):
            z = real.forward(z) if kind == _RFFT else real.inverse(z, fft_lengths[-1])
        else:
            z = _complex(z, 1 if kind in (_IFFT, _IRFFT) else -1)
        shape[axis] = z[0].shape[1]
    if kind in (_IFFT, _IRFFT):
        z = tuple(part * np.float32(1 / math.prod(fft_lengths)) for part in z)
    z = reshaped(z, *shape)
    return z[0] if kind == _IRFFT else z


def _complex(z: Parts, sign: int) -> Parts:
    length = z[0].shape[1]
    if has_stages(length):
        return in_stages(z, stages_for(*z[0].shape), sign)
    return by_convolution(z, length, length, sign)
