"""How fast each device is, and so how long an operation takes there. docs/placement.md has the defaults' sources."""

import dataclasses
import math
from collections.abc import Mapping

from metalsafe.backend import costs
from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.passes import plainer_form

SMALL_LAPACK_SIDE = 128
# LAPACK's iterations are scalar code, which for a small matrix takes far longer than its flops. In calls per element.
_ITERATING = {"eigh": 0.2, "svd": 0.25}
_PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
# They take several times as long as an addition.
_FUNCTIONS = frozenset("""
    exp exp2 expm1 log log1p logistic sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh pow cbrt
    erf erfc erf_inv lgamma digamma polygamma igamma igammac zeta bessel_i0e bessel_i1e sort top_k
""".split())  # fmt: skip  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Rates:
    """One device, in seconds, floating-point operations per second and bytes per second."""

    call: float
    trip: float  # of a loop with a fixed number of them
    open_trip: float  # of a loop whose test depends on the data
    branch: float
    operation: float
    flops: float  # of matrix products
    stream: float  # the bytes of a matrix that is multiplied by a vector
    bandwidth: float  # of elementwise arithmetic
    function_bandwidth: float  # of functions such as sin

    def of(self, op: Op) -> float:
        """The seconds of an operation without blocks."""
        if op.name in costs.VIEWS or not op.outputs:
            return 0.0
        if (plain := plainer_form(op)) is not None:  # the plugin has one kernel for all of these
            return self.operation + sum(
                max(self.of(inner) - self.operation, 0) for inner in plain.walk() if not inner.blocks
            )
        if op.name in _PRODUCTS or op.name in costs.CUBIC or op.name == "fft":
            moved = max(sum(value.nbytes for value in side) for side in (op.inputs, op.outputs))
            return self.operation + max(costs.flops(op) / self.flops, moved / self.stream)
        bandwidth = self.function_bandwidth if op.name in _FUNCTIONS else self.bandwidth
        return costs.passes(op) * (self.operation + costs.bytes_moved(op) / bandwidth)

    def of_fused(self, op: Op, read: set[Value] | None) -> float:
        """The seconds of one of `costs.fusions`. An elementwise operation takes as long as a multiply-add."""
        if read is None:
            return 0.0 if op.name == "slice" else 2 * costs.flops(op) / self.flops
        return self.operation + sum(value.nbytes for value in (*read, op.output)) / self.bandwidth

    def of_control(self, op: Op) -> float:
        """The seconds that a loop or a branch takes beside those of its blocks."""
        if op.name == "cond":
            return self.branch
        if op.name == "while":
            return costs.trips(op) * (self.open_trip if costs.is_open(op) else self.trip)
        length, stacks = op.params["length"], [*op.inputs[op.params["carries"] :], *op.outputs[op.params["carries"] :]]
        stepping = length * (2 + len(stacks)) * self.operation + 2 * sum(x.nbytes for x in stacks) / self.bandwidth
        return stepping + length / op.params["unroll"] * self.trip


@dataclasses.dataclass(frozen=True)
class Machine:
    gpu: Rates = Rates(290e-6, 1e-3, 1e-3, 290e-6, 5e-6, 2.6e12, 8.1e10, 1e11, 1e11)
    cpu: Rates = Rates(20e-6, 0.02e-6, 0.02e-6, 0.02e-6, 0.05e-6, 4.4e11, 3e10, 3e10, 8e9)
    crossing: float = 500e-6  # the wait for a GPU's result
    transfer_bandwidth: float = 1e10
    callback: float = 270e-6
    lapack_call: float = 0.3e-6  # for each matrix of a batch
    lapack_flops: float = 2.3e10  # up to SMALL_LAPACK_SIDE
    large_lapack_flops: float = 3.33e11
    large_lapack_side: float = 2048

    def with_figures(self, figures: Mapping[str, float]) -> "Machine":
        """A device's rates are named like `gpu_call`. Unknown names are those of a later release, and are skipped."""

        def known(record: object, prefix: str) -> dict[str, float]:
            names = [name for name, old in vars(record).items() if not isinstance(old, Rates)]
            return {name: figures[prefix + name] for name in names if prefix + name in figures}

        gpu = dataclasses.replace(self.gpu, **known(self.gpu, "gpu_"))
        cpu = dataclasses.replace(self.cpu, **known(self.cpu, "cpu_"))
        return dataclasses.replace(self, gpu=gpu, cpu=cpu, **known(self, ""))

    def on_cpu(self, op: Op) -> float:
        if op.blocks:
            inner = sum(map(self.all_on_cpu, op.blocks))
            return self.cpu.of_control(op) + inner * costs.runs(op)
        if (plain := plainer_form(op)) is not None:
            return self.all_on_cpu(plain)
        if op.name == "fft":
            return self.lapack_call + costs.flops(op) / self.lapack_flops
        if op.name in costs.CUBIC:
            *batch, rows, columns = op.inputs[0].shape
            side = min(rows, columns)
            calls = math.prod(batch) * (1 + _ITERATING.get(op.name, 0) * side**2)
            return calls * self.lapack_call + costs.flops(op) / self._lapack_rate(side)
        return self.cpu.of(op)

    def all_on_cpu(self, block: Block) -> float:
        return sum(map(self.on_cpu, block.ops))

    def cpu_program(self, block: Block) -> float:
        """The seconds of one call of the block as a CPU program."""
        return self.cpu.call + self.all_on_cpu(block)

    def _lapack_rate(self, side: int) -> float:
        """It grows as a power of the size, towards the rate of products."""
        way = math.log(max(side / SMALL_LAPACK_SIDE, 1)) / math.log(max(self.large_lapack_side / SMALL_LAPACK_SIDE, 2))
        growth = self.large_lapack_flops / self.lapack_flops
        rate = self.lapack_flops * growth ** (way if growth > 1 else min(way, 1))
        return min(rate, max(self.cpu.flops, self.large_lapack_flops, self.lapack_flops))

    def on_gpu(self, repaired: Block) -> dict[Op, float]:
        """For each of the user's operations but loops and branches, the time of all that the rules made of it."""
        seconds: dict[Op, float] = {}

        def add(block: Block, times: float) -> None:
            fusions = costs.fusions(block)
            for op in block.ops:
                if op.origin is None:
                    continue
                if op.origin.blocks:  # the user's own loop, whose trips the caller counts
                    for inner in op.blocks:
                        add(inner, times / op.origin.params["unroll"] if op.origin.name == "scan" else times)
                    continue
                if op in fusions:
                    own = self.gpu.of_fused(op, fusions[op])
                else:
                    own = self.gpu.of_control(op) if op.blocks else self.gpu.of(op)
                seconds[op.origin] = seconds.get(op.origin, 0.0) + own * times
                for inner in op.blocks:
                    add(inner, times * costs.runs(op))

        add(repaired, 1.0)
        return seconds


# Where the published timings of a plugin differ from jax-metal's.
_PUBLISHED: dict[str, dict[str, float]] = {
    "jax-graft": {
        "gpu_call": 190e-6, "crossing": 130e-6, "gpu_operation": 3e-6, "gpu_flops": 2.8e12,
        "gpu_trip": 4e-6, "gpu_open_trip": 130e-6, "gpu_branch": 130e-6,
    },
    "jax-mps": {"gpu_trip": 20e-6, "gpu_open_trip": 600e-6, "gpu_branch": 600e-6},
}  # fmt: skip


def default_machine(distribution: str) -> Machine:
    return Machine().with_figures(_PUBLISHED.get(distribution, {}))
