"""What placement costs on invented machines: the time charged, over that of the better of all-CPU and all-GPU.

It needs the emulator, and says nothing of any real GPU. With --virtual, metalsafe sees the invented time in place of
the real one, so the figures are the same on every run, however busy this machine is.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import metalsafe
from metalsafe.emulator import clock, device
from metalsafe.formatting import table_text


def _matrix(rows: int, columns: int) -> Any:
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)


def _trained(side: int, steps: int, *, logs: bool = False) -> Any:
    def loss(weights: Any, x: Any) -> Any:
        return jnp.mean((jax.nn.relu(x @ weights) @ weights.T - x) ** 2)

    step = jax.jit(lambda weights, x: (weights - 0.1 * jax.grad(loss)(weights, x), loss(weights, x)))
    weights, x, average = _matrix(side, side), jnp.asarray(_matrix(side, side)), 0.0
    for _ in range(steps):
        weights, value = step(weights, x)
        average = 0.9 * average + jnp.log(value) if logs else average
    return weights + average


def large_steps() -> Any:
    return _trained(256, 100, logs=True)


def medium_steps() -> Any:
    return _trained(96, 400)


def small_steps() -> Any:
    return _trained(4, 2000)


def eager() -> Any:
    x = jnp.eye(5)
    for _ in range(1000):
        x = jnp.cos(x @ x) / 3
    return x


def sampler() -> Any:
    """One call, with many short trips and a loop in each that only the data ends."""

    def draw(x: Any, _: Any) -> Any:
        _, x = lax.while_loop(lambda s: s[0] < 3 + (s[1][0] > 0), lambda s: (s[0] + 1, jnp.sin(s[1] + 1)), (0, x))
        return x, x[0]

    return jax.jit(lambda x: lax.scan(draw, x, length=1000)[1])(_matrix(1, 8)[0])


def wide_solver() -> Any:
    """One call, whose trips an argument tells."""

    def solve(x: Any, trips: Any) -> Any:
        return lax.fori_loop(0, trips, lambda _, y: jnp.cos(y) * 0.5 + x, x)

    return jax.jit(solve)(_matrix(100, 800), 800)


def products_then_a_small_loop() -> Any:
    """Each half is faster on another device."""

    def function(x: Any, trips: Any) -> Any:
        row = lax.fori_loop(0, 100, lambda _, y: jnp.sin(y @ x), x)[0, :4]
        return lax.fori_loop(0, trips, lambda _, y: jnp.cos(y), row)

    return jax.jit(function)(_matrix(320, 320), 3000)


PROGRAMS: list[Callable[[], Any]] = [
    large_steps, medium_steps, small_steps, eager, sampler, wide_solver, products_then_a_small_loop,
]  # fmt: skip


def _run_here(machine: str, virtual: bool) -> dict[str, float]:
    device.install(depth="nothing")
    clock.install(clock.MACHINES[machine], virtual=virtual)
    metalsafe.enable()
    seconds = {}
    for program in PROGRAMS:
        before = sum(clock.charged.values())
        np.asarray(program())
        seconds[program.__name__] = sum(clock.charged.values()) - before
    return seconds


def _run(machine: str, placement: str, store: str, virtual: bool) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.placement", "--child", machine, *["--virtual"] * virtual]
    environment = os.environ | {"METALSAFE_PLACEMENT": placement, "METALSAFE_CACHE_DIR": store}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for name, machine in clock.MACHINES.items() if machine.rates is None]
    parser.add_argument("machines", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--virtual", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.machines) - set(names):
        parser.error(f"there is no machine named {unknown.pop()}")
    for machine in options.machines:
        if options.child:
            print(json.dumps(_run_here(machine, options.virtual)))
            continue
        with tempfile.TemporaryDirectory() as store:
            # With a fixed device no decision depends on the time, so there is no need to sleep.
            runs = [_run(machine, side, store, True) for side in ("cpu", "gpu")]
            runs += [_run(machine, "fastest", store, options.virtual) for _ in range(2)]
        best = {name: min(runs[0][name], runs[1][name]) for name in runs[0]}
        rows = [[name, *(f"{run[name] / best[name]:.2f}" for run in runs)] for name in best]
        rows.append(["together", *(f"{sum(run.values()) / sum(best.values()):.2f}" for run in runs)])
        print(table_text([[machine, "CPU", "GPU", "first run", "second run"], *rows]), flush=True)


if __name__ == "__main__":
    main()
