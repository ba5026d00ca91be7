"""The peak memory of plans against the same program on the CPU, and whether long runs leak."""

import concurrent.futures
import gc
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import metalsafe
from benchmarks.common import ON_A_MAC, peak_bytes, print_table, resident_bytes, start

_SIDE = 5000  # 100 MB an array
_REPEATS = 5  # since the allocator's free lists move a compiling process's size by megabytes


def _corner(x: Any) -> Any:
    return jnp.linalg.eigvalsh(x[:4, :4]).max()


def small_crossings(x: Any) -> Any:
    """Eight rounds on a 100 MB array, each with a small step on the CPU"""
    for _ in range(8):
        x = jnp.sin(x) * _corner(x)
    return x


def with_transposes(x: Any) -> Any:
    """The same with a transpose in each round"""
    for _ in range(8):
        x = jnp.sin(x.T) * _corner(x)
    return x


def large_crossings(x: Any) -> Any:
    """Eight rounds in which the whole array crosses and returns"""
    for _ in range(8):
        x = metalsafe.on_cpu(lambda y: jnp.cos(y.T) * _corner(y))(jnp.sin(x.T) / x.sum())
    return x


def elementwise_crossings(x: Any) -> Any:
    """The same with work that the CPU fuses into one pass"""
    for _ in range(8):
        x = metalsafe.on_cpu(jnp.cos)(jnp.sin(x))
    return x


def products(x: Any) -> Any:
    """Eight layers of a network, each with a small step on the CPU"""
    x = x.reshape(-1, 50)
    for _ in range(8):
        x = jnp.tanh(x @ jnp.eye(50)) * metalsafe.on_cpu(jnp.cos)(x.mean())
    return x


def driven_loop(x: Any) -> Any:
    """The second as a loop that the host drives"""
    return lax.fori_loop(0, 8, lambda _, y: jnp.sin(y.T) * _corner(y), x)


def _peak(program: Callable[[Any], Any], on_gpu: bool) -> int:
    """What the argument and one call add to the process's peak, once the program is compiled."""
    start()
    with jax.default_device(jax.devices()[0] if on_gpu else jax.devices("cpu")[0]):
        compiled = metalsafe.jit(program).lower(jax.ShapeDtypeStruct((_SIDE, _SIDE), np.float32)).compile()
        before = resident_bytes()
        jax.block_until_ready(compiled(jnp.ones((_SIDE, _SIDE))))
    return peak_bytes() - before


def _growth(kind: str, safe: bool) -> tuple[int, int]:
    """In bytes and in Python objects, after a warm-up."""
    start()
    jit, x = metalsafe.jit if safe else jax.jit, jnp.eye(4)
    cached = jit((lambda y: y * _corner(y)) if kind == "plan" and safe else jax.nn.relu)

    def run(count: int) -> None:
        for number in range(count):
            jax.block_until_ready(jit(lambda y, n=number: jax.nn.relu(y) + n)(x) if kind == "new" else cached(x))

    def held() -> tuple[int, int]:
        if not ON_A_MAC:
            from metalsafe.emulator import device

            device.compilations.clear()  # the emulator's own log
        gc.collect()
        return resident_bytes(), len(gc.get_objects())

    run(200)
    before = held()
    run(2000 if kind == "new" else 100_000)
    after = held()
    return after[0] - before[0], after[1] - before[1]


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peaks() -> None:
    rows = []
    for program in (small_crossings, with_transposes, large_crossings, elementwise_crossings, products, driven_loop):
        # The first process compares each segment with the CPU, and the second trusts it.
        *ours, theirs = (_apart(_peak, program, on_gpu) for on_gpu in (True, True, False))
        rows.append([program.__doc__, f"{theirs / 1e6:.0f} MB", *(f"{size / theirs:.2f}" for size in ours)])
    print_table(["Program", "CPU JAX", "Plan, while it is checked", "Plan, once it is trusted"], rows)


def leaks() -> None:
    runs = {
        "gpu": "100,000 cached calls, all on the GPU",
        "plan": "100,000 calls of a plan",
        "new": "2,000 new programs",
    }
    rows = []
    for kind, label in runs.items():
        repeats = range(_REPEATS if kind == "new" else 1)
        sides = [statistics.median_low(_apart(_growth, kind, safe) for _ in repeats) for safe in (True, False)]
        rows.append([label, *(f"{size / 1e6:+.1f} MB, {objects:+,} objects" for size, objects in sides)])
    print_table(["Run", "Growth with metalsafe", "With `jax.jit`"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        os.environ["METALSAFE_CACHE_DIR"] = store
        peaks()
        leaks()
