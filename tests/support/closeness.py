"""The tests' own idea of equal arrays, which shares no code with the guard's."""

import jax.numpy as jnp
import numpy as np

RELATIVE = {
    "bfloat16": 5e-2,
    "float16": 1e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-10,
    "complex128": 1e-10,
}


def assert_close(got, want, slack=1):
    """Integers are equal. Floats are within rounding of their own size, or of a typical element's."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if not want.dtype.itemsize:
        return
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        np.testing.assert_array_equal(got, want)
        return
    relative = RELATIVE.get(want.dtype.name, 1e-3) * slack
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        got, want = got.astype(wide), want.astype(wide)
        sizes = np.abs(want[np.isfinite(want)])
        np.testing.assert_allclose(got, want, rtol=relative, atol=relative * np.median(sizes) if sizes.size else 0)
