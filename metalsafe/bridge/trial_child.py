"""The trial itself: a little of everything that jaxlib asks of a plugin, compared with the CPU.

No rule repairs these programs, so they hold only operations that jax-metal is known to get right.
"""

import gc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metalsafe.bridge import loading
from metalsafe.system.plugins import BRIDGE

_WEIGHTS = np.arange(-6, 6, dtype=np.float32).reshape(3, 4) / 8


def find_failure() -> str | None:
    loading.skip_trial()
    cpu = jax.local_devices(backend="cpu")[0]
    if failure := loading.failure():
        return failure
    found, expected = _compute(jax.local_devices(backend=BRIDGE.plugin.platform)[0], cpu), _compute(cpu, cpu)
    gc.collect()  # so that buffers and programs are destroyed here too
    for name, value in expected.items():
        same_type = (found[name].shape, found[name].dtype) == (value.shape, value.dtype)
        if not (same_type and np.allclose(found[name], value, rtol=1e-3, atol=1e-4)):
            return f"its trial got a wrong result for {name}"
    return None


def _compute(device: Any, cpu: Any) -> dict[str, Any]:
    committed = jax.device_put(_WEIGHTS, device)
    loss, gradient = jax.jit(jax.value_and_grad(lambda w: jnp.tanh(w.T @ w).sum()))(committed)
    with jax.default_device(device):
        integers = jax.jit(lambda n, k: n * k + 1)(np.arange(5, dtype=np.int32), 3)
    results = {
        "a sum": loss,
        "a gradient": gradient,
        "integers": integers,
        "a strided array": jax.device_put(_WEIGHTS.T, device),
        "a copy to the CPU": jax.device_put(gradient, cpu),
        "a copy from the CPU": jax.device_put(jax.device_put(_WEIGHTS, cpu), device),
        "a copy on the device": jax.device_put(committed, device, may_alias=False),
    }
    return {name: np.array(value) for name, value in results.items()}
