"""Times the calls, crossings and throughput that the cost model needs, with operations that no plugin gets wrong."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metalsafe.compat.arrays import put

_SIDE, _ELEMENTS, _CALLS = 1024, 1 << 22, 100


def best_seconds(action: Callable[[], Any], rounds: int = 7) -> float:
    """After one call to warm up."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        jax.block_until_ready(action())
        times.append(time.perf_counter() - start)
    return min(times[1:])


def figures(gpu: Any, cpu: Any) -> dict[str, float]:
    """By the names of `Machine`'s fields."""
    negate, square = jax.jit(lambda x: -x), jax.jit(lambda x: x @ x)
    tiny, long, matrix = (np.ones(shape, np.float32) for shape in (8, _ELEMENTS, (_SIDE, _SIDE)))

    def timed(function: Any, host: Any, device: Any) -> float:
        x = put(host, device)
        return best_seconds(lambda: function(x))

    def queued(x: Any) -> Any:
        for _ in range(_CALLS):
            x = negate(x)
        return x

    def round_trip(host: Any) -> float:
        return best_seconds(lambda: np.asarray(negate(put(host, gpu))))

    def beyond(seconds: float, overhead: float) -> float:
        return max(seconds - overhead, seconds / 10)

    found = {}
    for name, device in (("gpu", gpu), ("cpu", cpu)):
        waiting = timed(negate, tiny, device)
        found[f"{name}_call"] = timed(queued, tiny, device) / _CALLS
        found[f"{name}_flops"] = 2 * _SIDE**3 / beyond(timed(square, matrix, device), waiting)
        found[f"{name}_bandwidth"] = 2 * long.nbytes / beyond(timed(negate, long, device), waiting)
    found["crossing"] = beyond(round_trip(tiny), found["gpu_call"])
    found["transfer_bandwidth"] = 2 * long.nbytes / beyond(round_trip(long), timed(negate, long, gpu))
    return found
