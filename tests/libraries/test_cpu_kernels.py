"""Libraries whose kernels have a lowering only for the CPU need no adapter: those operations go there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compare import assert_same

pytestmark = pytest.mark.on_gpu
TIMES = np.linspace(0, 3, 16, dtype=np.float32)


def test_jax_finufft_and_its_gradient():
    finufft = pytest.importorskip("jax_finufft")

    def power(x):
        return jnp.abs(finufft.nufft1(8, jnp.cos(x).astype(jnp.complex64), x)).sum()

    assert assert_same(jax.value_and_grad(power), TIMES, slack=10)
