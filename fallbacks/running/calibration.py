"""Measures the rates of both devices with a few small programs, whose sizes grow until they can be timed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from metalsafe.backend.lowering import GpuCode, lower_for_cpu
from metalsafe.backend.rates import SMALL_LAPACK_SIDE
from metalsafe.backend.target import Target
from metalsafe.compat.arrays import put
from metalsafe.compat.lowering import runner
from metalsafe.guard import watch
from metalsafe.ir.passes import template
from metalsafe.system import clock

SECONDS = 2.0  # past this, the finer rates are taken from the coarser ones
_SHORTEST = 2e-3  # seconds of work that can be timed
_QUEUED, _COUNTED_TRIPS, _LONG_BODY, _LAPACK_BATCH = 6, 6, 20, 16
_NAME = "metalsafe_measure"
Action = Callable[[], Any]


class Unmeasurable(Exception):
    """The GPU cannot run one of these programs."""


def _negate(x: Any) -> Any:
    return -x


def _product(x: Any, y: Any) -> Any:
    return x @ y


def _arithmetic(x: Any) -> Any:
    return (x * x + x) * x


def _functions(x: Any) -> Any:
    return lax.exp(lax.sin(x))


def _cholesky(x: Any) -> Any:
    return lax.linalg.cholesky_p.bind(x)


def _steps(x: Any, matrix: Any, count: int) -> Any:
    """Two operations each, which no compiler can fuse with the next step's."""
    for _ in range(count):
        x = x @ matrix + matrix
    return x


def _open_loop(trips: Any, matrix: Any, *, steps: int, branches: bool = False) -> Any:
    def body(state: Any) -> Any:
        number, x = state
        step = functools.partial(_steps, x, matrix, steps)
        return number + 1, lax.cond(number < trips - 1, step, lambda: x * matrix) if branches else step()

    return lax.while_loop(lambda state: state[0] < trips, body, (np.int32(0), matrix))[1]


def _counted_loop(matrix: Any) -> Any:
    return lax.scan(lambda x, _: (_steps(x, matrix, 1), None), matrix, length=_COUNTED_TRIPS)[0]


def _filled(*shape: int) -> Any:
    return np.full(shape, 0.125, np.float32)


def _seconds(action: Action) -> float:
    start = clock.now()
    jax.block_until_ready(action())
    return max(clock.now() - start, 1e-7)


def _beyond(seconds: float, overhead: float) -> float:
    """Noise must not make a time zero or negative."""
    return max(seconds - overhead, seconds / 50)


class Calibration:
    """`figures` are named as `Machine.with_figures` takes them. They are measured in order of importance."""

    def __init__(self, target: Target) -> None:
        self._target, self._deadline = target, clock.now() + SECONDS
        self._waiting: dict[str, float] = {}  # for a call that does no work
        self._length: dict[str, int] = {}  # of an array whose elementwise work can be timed
        self.figures: dict[str, float] = {}
        with jax.transfer_guard("allow"):
            for measure in (self._calls, self._products, self._elementwise, self._loops):
                measure("gpu")
                measure("cpu")
            for finer in (self._stream, self._function_rates, self._lapack, self._other_control):
                if clock.now() < self._deadline:
                    finer()

    def _compiled(self, side: str, function: Callable[..., Any], arguments: Sequence[Any], **options: Any) -> Any:
        types = [(x.shape, x.dtype) for x in arguments]
        block = template(functools.partial(function, **options), types, (function, *options.items()), x64=False)
        assert block is not None
        if side == "cpu":
            lowering = lower_for_cpu(block, self._target.cpu, _NAME)
            return runner(lowering, lowering.compile())

        code, problem = GpuCode(block, self._target, _NAME), Unmeasurable(f"it fails on its {function.__name__[1:]}")
        if code.repair.blocked or (record := watch.record_of(code)).avoid(block):
            raise problem
        lowering, guard = code.lower(), watch.Watch(code, record, may_probe=False)
        try:  # a crash here must not come again either, but the values are of no interest
            run = guard.compile(lambda: runner(lowering, lowering.compile()))
            given = [put(x, self._target.gpu) for x in map(np.asarray, arguments)]
            guard.run(lambda: jax.block_until_ready(run(*given)), lambda: list(map(np.asarray, arguments)))
        except watch.Rerouted:
            raise problem from None
        return run

    def _best(self, side: str, run: Callable[..., Any], make: Callable[[], Sequence[Any]], warm: bool = False) -> float:
        """The least of a few times, since a busy moment only ever adds to one."""
        action = functools.partial(run, *jax.block_until_ready([put(x, getattr(self._target, side)) for x in make()]))
        times = [_seconds(action) for _ in range(2 if warm or side == "gpu" else 3)]
        return min(times + [_seconds(action) for _ in range(4 if min(times) < _SHORTEST else 0)])

    def _work(self, side: str, function: Callable[..., Any], make: Callable[[], Sequence[Any]]) -> float:
        return _beyond(self._best(side, self._compiled(side, function, make()), make), self._waiting[side])

    def _grown(self, side: str, work: Callable[[int], float], size: int, most: int, power: int) -> tuple[int, float]:
        """A size whose work stands out from a call's own time, and its seconds. Work grows as `size ** power`."""
        enough = max(_SHORTEST, self._waiting[side])
        while (seconds := work(size)) < enough and size < most:
            size = min(size << max(1, round(np.log2(2 * enough / seconds) / power)), most)
        return size, seconds

    def _calls(self, side: str) -> None:
        run = self._compiled(side, _negate, [_filled(8)])

        def queued(x: Any) -> Any:
            for _ in range(_QUEUED):
                (x,) = run(x)
            return x

        self._waiting[side] = self._best(side, run, lambda: [_filled(8)])
        self.figures[f"{side}_call"] = call = self._best(side, queued, lambda: [_filled(8)], warm=True) / _QUEUED
        if side == "gpu":
            there_and_back = self._best(side, lambda x: np.asarray(run(x)[0]), lambda: [_filled(8)], warm=True)
            self.figures["crossing"] = _beyond(there_and_back, call)

    def _products(self, side: str) -> None:
        side_length, seconds = self._grown(
            side, lambda n: self._work(side, _product, lambda: [_filled(n, n)] * 2), 256, 2048, 3
        )
        self.figures[f"{side}_flops"] = flops = 2 * side_length**3 / seconds
        self.figures[f"{side}_stream"] = 2 * flops  # until it is measured: as if memory were no limit

    def _elementwise(self, side: str) -> None:
        length, seconds = self._grown(
            side, lambda n: self._work(side, _arithmetic, lambda: [_filled(n)]), 1 << 18, 1 << 23, 1
        )
        self._length[side] = length
        self.figures[f"{side}_bandwidth"] = self.figures[f"{side}_function_bandwidth"] = 3 * 8 * length / seconds
        if side == "gpu":
            host = _filled(min(length, 1 << 21))
            times = [_seconds(lambda: np.array(put(host, self._target.gpu))) for _ in range(3)]
            self.figures["transfer_bandwidth"] = 2 * host.nbytes / min(times)

    def _trip(self, side: str, **options: Any) -> float:
        run = self._compiled(side, _open_loop, [np.int32(0), _filled(4, 4)], **options)

        def work(trips: int) -> float:
            seconds = self._best(side, run, lambda: [np.array(trips, np.int32), _filled(4, 4)], warm=True)
            return _beyond(seconds, self._waiting[side])

        trips, seconds = self._grown(side, work, 4, 1 << 18, 1)
        return seconds / trips

    def _loops(self, side: str) -> None:
        short, long = self._trip(side, steps=1), self._trip(side, steps=_LONG_BODY)
        self.figures[f"{side}_operation"] = operation = _beyond(long, short) / (2 * _LONG_BODY - 2)
        for name in ("open_trip", "trip", "branch"):
            self.figures[f"{side}_{name}"] = _beyond(short, 4 * operation)  # the step, the count and the test

    def _other_control(self) -> None:
        """Some plugins wait for the host at a loop's test or a branch, and some do not."""
        operation, trip = self.figures["gpu_operation"], self.figures["gpu_open_trip"]
        counted = self._work("gpu", _counted_loop, lambda: [_filled(4, 4)]) / _COUNTED_TRIPS
        self.figures["gpu_trip"] = _beyond(counted, 4 * operation)
        self.figures["gpu_branch"] = _beyond(self._trip("gpu", steps=1, branches=True), trip + 7 * operation)
        self.figures["cpu_branch"] = self.figures["cpu_operation"]

    def _stream(self) -> None:
        for side in ("gpu", "cpu"):
            seconds = self._work(side, _product, lambda: [_filled(2048, 2048), _filled(2048, 1)])
            self.figures[f"{side}_stream"] = 4 * 2048**2 / seconds

    def _function_rates(self) -> None:
        for side, length in self._length.items():
            length = min(length, 1 << 20) if side == "cpu" else length
            seconds = self._work(side, _functions, functools.partial(lambda n: [_filled(n)], length))
            self.figures[f"{side}_function_bandwidth"] = 2 * 8 * length / seconds

    def _lapack(self) -> None:
        def work(side_length: int, batch: int = 1) -> float:
            return self._work("cpu", _cholesky, lambda: [np.tile(np.eye(side_length, dtype=np.float32), (batch, 1, 1))])

        self.figures["lapack_flops"] = _LAPACK_BATCH * SMALL_LAPACK_SIDE**3 / 3 / work(SMALL_LAPACK_SIDE, _LAPACK_BATCH)
        side_length, seconds = self._grown("cpu", work, 768, 1536, 3)
        self.figures |= {"large_lapack_side": float(side_length), "large_lapack_flops": side_length**3 / 3 / seconds}
