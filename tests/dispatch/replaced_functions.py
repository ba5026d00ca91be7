"""Run by test_plugins.py: under metalsafe, the functions that jax-mps replaces mean what their own documents say."""

import importlib.util
import sys
import warnings

import jax
import numpy as np

from metalsafe.emulator import device

# Importing the emulator has imported metalsafe, which a user whose plugin starts first has not.
if sys.argv[1] == "plugin first":
    sys.meta_path[:] = [finder for finder in sys.meta_path if getattr(finder, "package", "") != "jax_plugins.mps.ops"]
own = jax.nn.gelu, jax.nn.dot_product_attention
device.install(plugin="jax-mps", chip="M5")
gelu, attention = jax.nn.gelu, jax.nn.dot_product_attention  # as `from jax.nn import gelu` keeps them
q = np.random.default_rng(0).normal(size=(2, 4, 4, 8)).astype(np.float32)
mask = np.tril(np.ones((2, 1, 4, 4), bool))
masked = jax.jit(lambda q: attention(q, q, q, mask=mask))
x = q.reshape(16, 16)
if sys.argv[1] == "plugin first":
    from metalsafe.compat import jax_mps

    assert abs(masked(q) - own[1](q, q, q, mask=mask)).max() > 1, "the plugin's patch is gone"
    assert abs(jax.numpy.dot(x, x) - x @ x).max() > 1e-3, "the stand-in does not round to TF32"
    jax_mps.watch()

import metalsafe  # noqa: E402

warnings.simplefilter("ignore", metalsafe.FallbackWarning)
metalsafe.enable()
assert (jax.nn.gelu, jax.nn.dot_product_attention) == own
weights = np.exp(np.einsum("btnh,bsnh->bnts", q, q) / 8**0.5) * mask
expected = np.einsum("bnts,bsnh->btnh", weights / weights.sum(-1, keepdims=True), q)
np.testing.assert_allclose(masked(q), expected, atol=1e-5)
np.testing.assert_allclose(jax.vmap(gelu)(np.ones(3, np.float32)), 0.841192, 1e-5)
np.testing.assert_allclose(jax.grad(jax.grad(gelu))(0.0), 0.797885, 1e-5)
np.testing.assert_allclose(gelu(np.float32(1), approximate=False), 0.841345, 1e-5)

if importlib.util.find_spec("flax"):
    from flax import nnx

    normed = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    unscaled = nnx.LayerNorm(16, use_scale=False, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(jax.vmap(unscaled)(x), normed, atol=1e-4)
    assert nnx.LayerNorm(16, dtype=np.float16, rngs=nnx.Rngs(0))(x).dtype == np.float16
    np.testing.assert_allclose(jax.jvp(nnx.gelu, (0.0,), (1.0,))[1], 0.5)

np.testing.assert_allclose(jax.numpy.dot(x, x), x @ x, atol=1e-5)
print("product on", metalsafe.explain(jax.numpy.dot)(x, x).to_dict()["steps"][0]["device"])
