"""How many bytes of arrays each device holds now, and how many of them are held twice."""

import jax

from metalsafe.compat import backends
from metalsafe.formatting import bytes_text
from metalsafe.system.plugins import APPLE_PLATFORMS

COPIED: dict[int, int] = {}  # the size of each copy that is kept between calls


def to_dict() -> dict[str, int]:
    started = backends.started()  # asking must start none
    return {
        "gpu_bytes": sum(_bytes_on(platform) for platform in started if platform in APPLE_PLATFORMS),
        "cpu_bytes": _bytes_on("cpu") if "cpu" in started else 0,
        "bytes_held_twice": sum(list(COPIED.values())),
    }


def line(sizes: dict[str, int]) -> str:
    gpu, cpu, twice = map(bytes_text, sizes.values())
    return f"Arrays now: {gpu} on the GPU, {cpu} on the CPU, {twice} of them held twice"


def _bytes_on(platform: str) -> int:
    return sum(array.nbytes for array in jax.live_arrays(platform))
