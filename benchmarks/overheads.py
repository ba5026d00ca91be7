"""What metalsafe itself costs, each as a ratio to plain JAX in the same run."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

import metalsafe
from benchmarks.common import ON_A_MAC, Call, print_table, ratio, start


def cached_call() -> float:
    """A cached call of a repaired program that is all on the GPU, against `jax.jit`"""
    x, function = jnp.ones(8), lambda x: jnp.maximum(x, 0) + x
    ours, theirs = metalsafe.jit(function), jax.jit(function)
    return ratio(lambda: ours(x), lambda: theirs(x), 3000)


def _chain(steps: int, every: int, extra: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        for step in range(steps):
            x = jnp.sin(x @ x.T) * 0.5 + (extra(x) if step % every == every - 1 else 1)
        return x

    return function


def _first_call(steps: int, rounds: int) -> float:
    x = jnp.ones((8, 8))
    ours, theirs = (lambda jit=jit: jit(_chain(steps, 10, jax.nn.relu))(x) for jit in (metalsafe.jit, jax.jit))
    return ratio(ours, theirs, 1, rounds)


def first_call_small() -> float:
    """The first call of a program of 5 equations that has been checked before"""
    return _first_call(1, 30)


def first_call_large() -> float:
    """The same for 2,000 equations, some of them repaired"""
    return _first_call(400, 3)


def growth() -> float:
    """Time per equation to repair and plan, at 20,000 equations against 2,000"""

    def explain(steps: int) -> Call:
        return lambda: metalsafe.explain(_chain(steps, 100, jnp.linalg.eigvalsh))(np.ones((8, 8), np.float32))

    return ratio(explain(4000), explain(400), 1, 2) / 10


def plan() -> float:
    """A call of a GPU, CPU, GPU plan, against the same split written by hand"""
    gpu, cpu, x = jax.devices()[0], jax.devices("cpu")[0], jnp.eye(16) + 0.1
    before, middle, after = (lambda x: x @ x.T), jnp.linalg.eigvalsh, (lambda w, x: x * w)
    ours = metalsafe.jit(lambda x: after(middle(before(x)), x))
    first, second, third = jax.jit(before), jax.jit(middle), jax.jit(after)
    return ratio(lambda: ours(x), lambda: third(jax.device_put(second(jax.device_put(first(x), cpu)), gpu), x), 200)


def progress_bar() -> float:
    """A scan that calls back on every 100th step, against CPU JAX"""

    def function(x: Any) -> Any:
        def step(x: Any, i: Any) -> Any:
            lax.cond(i % 100 == 0, lambda: io_callback(lambda _: None, None, i), lambda: None)
            return jnp.sin(x @ x), x.sum()

        return lax.scan(step, x, jnp.arange(2000))

    x = jnp.ones((32, 32))
    ours, theirs, on_cpu = metalsafe.jit(function), jax.jit(function), jax.device_put(x, jax.devices("cpu")[0])
    return ratio(lambda: ours(x), lambda: theirs(on_cpu), 1)


def _eager_script(size: int) -> Any:
    x = jnp.linspace(0.0, 1.0, size)
    table = jnp.stack([x, jnp.sin(x), jnp.exp(-x)], 1)
    centred = table - table.mean(0)
    return jnp.where(x > 0.5, x, 0).sum() + (centred.T @ centred).trace() + jnp.sort(-x)[::2].std()


def _switched(call: Call, calls: int, rounds: int) -> float:
    def side(switch: Callable[[], None]) -> float:
        switch()
        return ratio(call, lambda: np.sort(np.sin(np.arange(1e4))), calls, rounds)

    # The switch empties JAX's caches, so the two sides cannot be interleaved. Each is timed against the same work.
    return min(side(metalsafe.enable) for _ in range(2)) / min(side(metalsafe.disable) for _ in range(2))


def eager_first() -> float:
    """An eager script on new shapes, each operation being checked, with the switch on against off"""
    sizes = itertools.count(100)
    return _switched(lambda: _eager_script(next(sizes)), 1, 5)


def eager_cached() -> float:
    """The same script again, with the switch on against off"""
    return _switched(lambda: _eager_script(50), 50, 9)


def many_leaves() -> float:
    """The second call of a program of 10,000 small arrays, placed by speed, against CPU JAX"""

    def second_call(jit: Any) -> float:
        leaves = [jax.device_put(np.full(4, number, np.float32)) for number in range(10_000)]
        function, seconds = jit(lambda leaves: [leaves[0] + 1, *leaves[1:]]), []
        for _ in range(2):
            begin = time.perf_counter()
            results = jax.block_until_ready(function(leaves))
            seconds.append(time.perf_counter() - begin)
            del results
        return seconds[1]

    with metalsafe.configure(placement="fastest"):
        metalsafe.enable()
        ours = min(second_call(jax.jit) for _ in range(2))
        metalsafe.disable()
    with jax.default_device(jax.devices("cpu")[0]):
        return ours / min(second_call(jax.jit) for _ in range(2))


def program_size() -> float:
    """MPS operations in an attention block's training step, against the bare plugin's"""
    from metalsafe.emulator import check

    def loss(weights: Any, x: Any) -> Any:
        q, k, v, up, down = weights
        x = x + jax.nn.softmax((x @ q) @ (x @ k).T / 8) @ (x @ v)
        x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return jnp.mean((x + jax.nn.gelu(x @ up) @ down) ** 2)

    def size(jit: Any) -> int:
        weights, x = [np.ones((64, 64), np.float32)] * 5, np.ones((32, 64), np.float32)
        module = check(jit(jax.value_and_grad(loss)), weights, x).module
        return module.count('"mps.') - module.count('"mps.constant"')

    return size(metalsafe.jit) / size(jax.jit)


def main() -> None:
    start()
    measures = [cached_call, first_call_small, first_call_large, growth, plan, progress_bar, eager_first, eager_cached]
    measures += [many_leaves] if ON_A_MAC else [many_leaves, program_size]
    print_table(["Measure", "Ratio"], [[measure.__doc__, f"{measure():.2f}"] for measure in measures])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        os.environ["METALSAFE_CACHE_DIR"] = store
        main()
