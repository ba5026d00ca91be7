"""Estimates how long an operation takes on each device. The plugin has no cost analysis, so this reads shapes.

The figures give orders of magnitude, which is all that placement needs. `metalsafe selftest` replaces those that
it can measure.
"""

import dataclasses
import math

from metalsafe.ir.nodes import Block, Op

UNKNOWN_TRIPS = 100  # taken for a while loop


@dataclasses.dataclass(frozen=True)
class Machine:
    """Seconds, floating-point operations per second and bytes per second. docs/placement.md lists the sources."""

    gpu_call: float = 290e-6  # reported: one small call on jax-metal; a loop pays it on every trip
    crossing: float = 500e-6  # reported: such a call takes 0.45 to 1.5 ms with a wait; this is the wait
    gpu_operation: float = 5e-6  # inferred: a reported 0.66 ms for a CartPole step, less the call, over 70 operations
    gpu_flops: float = 2.6e12  # reported: batched float32 matrix products on jax-metal
    cpu_flops: float = 4.4e11  # reported: a product of 4096² matrices in 315 ms on an M3's CPU
    lapack_flops: float = 2.3e10  # reported: a Cholesky factor of 128² in 0.03 ms on the same CPU
    lapack_call: float = 0.3e-6  # assumed, for each matrix of a batch
    cpu_call: float = 20e-6  # assumed
    cpu_operation: float = 0.05e-6  # assumed
    callback: float = 270e-6  # measured on Linux, for a direct call
    gpu_bandwidth: float = 1e11  # assumed
    cpu_bandwidth: float = 3e10  # assumed
    transfer_bandwidth: float = 1e10  # assumed

    def on_gpu(self, op: Op) -> float:
        if op.name in _VIEWS:
            return 0.0
        return self.gpu_operation + max(flops(op) / self.gpu_flops, _bytes(op) / self.gpu_bandwidth)

    def on_cpu(self, op: Op) -> float:
        if op.name in _VIEWS:
            return 0.0
        if op.name in _CUBIC or op.name == "fft":
            return _batch(op) * self.lapack_call + flops(op) / self.lapack_flops
        rate = self.cpu_flops if op.name in ("dot_general", "conv_general_dilated") else self.lapack_flops
        return self.cpu_operation + max(flops(op) / rate, _bytes(op) / self.cpu_bandwidth)

    def all_on_cpu(self, block: Block) -> float:
        def seconds(op: Op) -> float:
            if not op.blocks:
                return self.on_cpu(op)
            return sum(map(self.all_on_cpu, op.blocks)) * (1 / len(op.blocks) if op.name == "cond" else trips(op))

        return sum(map(seconds, block.ops))


_VIEWS = frozenset({"reshape", "squeeze", "broadcast_in_dim", "optimization_barrier", "bitcast_convert_type"})
_WINDOWED = frozenset({"dynamic_slice", "slice", "gather"})
# Operations per rows x columns x the lesser of the two.
_CUBIC = {"cholesky": 1 / 3, "lu": 2 / 3, "geqrf": 4 / 3, "householder_product": 4 / 3, "triangular_solve": 1}
_CUBIC |= {"eigh": 9, "svd": 20, "eig": 25, "schur": 25, "hessenberg": 10 / 3, "tridiagonal": 4 / 3, "geqp3": 2}


def trips(op: Op) -> int:
    return op.params.get("length") or op.params.get("trips") or (1 if op.name == "cond" else UNKNOWN_TRIPS)


def flops(op: Op) -> float:
    """The work of one run: of every trip of a loop, and of the mean branch of a cond."""
    if op.blocks:
        total = sum(flops(inner) for block in op.blocks for inner in block.ops)
        return total / len(op.blocks) if op.name == "cond" else total * trips(op)
    if op.name in _VIEWS or not op.outputs:
        return 0.0
    size = max(value.size for value in op.outputs) * (4 if op.output.dtype.kind == "c" else 1)
    if op.name == "dot_general":
        return 2.0 * size * math.prod(op.inputs[0].shape[axis] for axis in op.params["dimension_numbers"][0][0])
    if op.name == "conv_general_dilated":
        kernel = op.inputs[1]
        return 2.0 * size * kernel.size / max(kernel.shape[op.params["dimension_numbers"].rhs_spec[0]], 1)
    if op.name in _CUBIC:
        side = min(op.inputs[0].shape[-2:])
        return _CUBIC[op.name] * side * (op.output if op.name == "triangular_solve" else op.inputs[0]).size
    if op.name == "fft":
        return 5.0 * op.output.size * math.log2(max(math.prod(op.params["fft_lengths"]), 2))
    if op.name in ("sort", "top_k"):
        return op.inputs[0].size * math.log2(max(op.inputs[0].shape[op.params.get("dimension", -1)], 2))
    if op.name == "threefry2x32":
        return 100.0 * size
    if "window_dimensions" in op.params:
        return float(size * math.prod(op.params["window_dimensions"]))
    if op.name == "dynamic_update_slice" or op.name.startswith("scatter"):
        return float(op.inputs[1 if op.name == "dynamic_update_slice" else 2].size)
    return float(size if op.name in _WINDOWED else max([size, *(value.size for value in op.inputs)]))


def _batch(op: Op) -> int:
    return 1 if op.name == "fft" else math.prod(op.inputs[0].shape[:-2])


def _bytes(op: Op) -> int:
    if op.name in _WINDOWED:
        return 2 * op.output.nbytes
    if op.name == "dynamic_update_slice" or op.name.startswith("scatter"):
        return 2 * sum(value.nbytes for value in op.inputs[1:])
    return sum(value.nbytes for value in (*op.inputs, *op.outputs))


def gpu_seconds(repaired: Block, machine: Machine) -> dict[Op, float]:
    """For each of the user's operations but loops and branches, the time of all that the rules made of it."""
    seconds: dict[Op, float] = {}

    def add(block: Block, times: float) -> None:
        for op in block.ops:
            if op.origin is None:
                continue
            if op.origin.blocks:  # the user's own loop, whose trips the caller counts
                for inner in op.blocks:
                    add(inner, times / op.params.get("unroll", 1))
                continue
            repeats = times * trips(op) if op.blocks else times
            own = machine.gpu_call if op.blocks else machine.on_gpu(op)
            seconds[op.origin] = seconds.get(op.origin, 0.0) + own * repeats
            for inner in op.blocks:
                add(inner, repeats)

    add(repaired, 1.0)
    return seconds
