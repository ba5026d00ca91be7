"""Writes into bool arrays, which the GPU loses."""

from typing import Any

import numpy as np
from jax import lax

from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.passes import Pass
from metalsafe.rewrites.registry import Example, defect, rules_of
from metalsafe.rewrites.samples import array, floats, ints

rule = rules_of("Bool updates")

_ON_ZERO_AND_ONE = {
    "scatter": lax.scatter,
    "scatter-add": lax.scatter_max,
    "scatter-max": lax.scatter_max,
    "scatter-mul": lax.scatter_min,
    "scatter-min": lax.scatter_min,
}


def _as_int32(flags: Any) -> Any:
    return flags.astype(np.int32)


def _as_bool(numbers: Any) -> Any:
    return lax.ne(numbers, np.int32(0))


@defect(
    "dynamic_update_slice",
    *_ON_ZERO_AND_ONE,
    symptom="loses the writes to a bool array that the program goes on to read",
    source="jax#20675, jax#20918, M3",
)
def bool_writes_lost(op: Op) -> bool:
    has_body = op.name == "scatter" and op.params["update_jaxpr"] is not None  # which another rule takes out first
    return op.output.dtype == np.bool_ and not has_body


@rule(
    bool_writes_lost,
    evidence="mac",
    example=Example(lambda x, i: x.at[i].set(True).sum(), np.zeros(5, bool), array([1, 3], np.int32)),
    near_miss=Example(lambda x, i: x.at[i].set(1).sum(), ints(5), array([1, 3], np.int32)),
)
def write_bools_as_int32(
    x: Any, *rest: Any, operation: str, original: Any, dimension_numbers: Any = None, mode: Any = None
) -> Any:
    """A scatter or a `dynamic_update_slice` of bools is done in int32, and its result compared with 0."""
    if operation == "dynamic_update_slice":
        return _as_bool(original(_as_int32(x), _as_int32(rest[0]), *rest[1:]))
    scatter = _ON_ZERO_AND_ONE[operation]
    return _as_bool(scatter(_as_int32(x), rest[0], _as_int32(rest[1]), dimension_numbers, mode=mode))


def _stacked_bools(op: Op) -> list[int]:
    stacks = range(op.params["carries"], len(op.outputs))
    return [i for i in stacks if op.outputs[i].dtype == np.bool_ and op.outputs[i].size]


@defect("scan", symptom="gives all False for the bools that a scan stacks", source="M3")
def scan_stacks_bools(op: Op) -> bool:
    return bool(_stacked_bools(op))


@rule(
    scan_stacks_bools,
    kind="structure",
    evidence="mac",
    example=Example(lambda x: lax.scan(lambda y, _: (-y, y > 0), x, length=3), floats(2)),
    near_miss=Example(lambda x: lax.scan(lambda y, _: (-y, y), x, length=3), floats(2)),
)
def stack_bools_as_int32(build: Pass, op: Op) -> list[Value]:
    """A scan stacks its bool outputs as int32, and they are converted once, after the loop."""
    (body,), bools, tail = op.blocks, _stacked_bools(op), Pass()
    outputs = [tail.call(_as_int32, y)[0] if i in bools else y for i, y in enumerate(body.outputs)]
    scan = build.copy(op, op.inputs)
    scan.blocks = [Block(body.inputs, body.ops + tail.ops, outputs)]
    scan.cured = op.cured - {scan_stacks_bools.name}  # scans in its body may have the defect too
    for i in bools:
        scan.outputs[i].dtype = np.dtype(np.int32)
    return [build.call(_as_bool, y)[0] if i in bools else y for i, y in enumerate(build.visit(scan))]
