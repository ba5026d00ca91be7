"""Bluestein's method, for a length with a large prime factor.

2jk = j² + k² - (k - j)² makes the transform a convolution, which may have any length that is enough.
"""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from metalsafe.rewrites.algorithms.fft.radices import cost_of, stages_for
from metalsafe.rewrites.algorithms.fft.roots import SMALL, Parts, digits, multiplied, parts_of, roots, times
from metalsafe.rewrites.algorithms.fft.stages import in_stages, reshaped


def by_convolution(z: Parts, length: int, kept: int, sign: int) -> Parts:
    """The first `kept` elements of the transform along the middle of three axes, which is zero beyond its end."""
    before, given, after = z[0].shape
    least = given + kept - 1
    sizes = [odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 7, 9, 15, 25)]
    size = min(sizes, key=lambda size: size * cost_of(before, size, after))
    chirp, stages = _chirp(length, sign), stages_for(before, size, after)

    def chirped(w: Parts) -> Parts:
        return times(w, tuple(part[None, : w[0].shape[1], None] for part in chirp))

    def kernel(part: Any, arrays: Any) -> Any:
        return arrays.concatenate([part[:kept], np.zeros(size - least, np.float32), part[given - 1 : 0 : -1]]) / size

    if length <= SMALL:
        spectrum = parts_of(np.fft.fft(kernel(roots(-sign * np.arange(length) ** 2, 2 * length), np)))
    else:
        conjugate = reshaped((kernel(chirp[0], jnp), -kernel(chirp[1], jnp)), 1, size, 1)
        spectrum = in_stages(conjugate, stages_for(1, size, 1), -1)
    product = times(in_stages(chirped(z), stages, -1), reshaped(spectrum, 1, size, 1))
    return chirped(in_stages(product, stages, 1, kept=kept))


def _chirp(length: int, sign: int) -> Parts:
    """exp(±πi k² / length). For a sum of digits, k² is a sum of terms that each depend on two of them."""
    if length <= SMALL:
        return parts_of(roots(sign * np.arange(length) ** 2, 2 * length))
    places, tables = digits(length, 3), []
    for i, j in itertools.combinations(range(len(places)), 2):
        squares = (places[j] ** 2 if i == 0 else 0) + (places[0] ** 2 if j == 1 else 0)
        tables.append(roots(sign * (2 * places[i] * places[j] + squares), 2 * length))
    return tuple(part.ravel()[:length] for part in multiplied(tables))
