"""Arrays of more than 16 axes, such as the state of a quantum circuit.

An operation on one becomes an operation on fewer axes, between two reshapes. A reshape to many axes has no cure, but
nothing reads it once the next operation has been rewritten too. So only an argument or a result needs the CPU.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Block, Op, Value, constant
from metalsafe.ir.passes import Pass
from metalsafe.rewrites.algorithms import geometry, low_rank
from metalsafe.rewrites.algorithms.geometry import REDUCTIONS, Indexing, active_axes, is_elementwise
from metalsafe.rewrites.algorithms.indices import SCATTERS
from metalsafe.rewrites.algorithms.low_rank import INDEX_AXES
from metalsafe.rewrites.registry import ANY, Example, Match, defect, rules_of
from metalsafe.rewrites.samples import floats

rule = rules_of("Large arrays")

_SOURCE = "a check in pytorch"
_INDEXING = ("gather", *SCATTERS)
_ALONG = ("sort", "top_k", "concatenate", "rev", "pad", "slice", "dynamic_slice", "dynamic_update_slice")
# Any other operation is replaced by its own rules, which make it of these.
_MERGED = {*_INDEXING, *_ALONG, *REDUCTIONS, "reshape", "squeeze", "transpose", "broadcast_in_dim", "iota"} - {"reduce"}
_MERGED |= {"dot_general", "bitcast_convert_type"}


def _has_many(values: Sequence[Value]) -> bool:
    return any(value.ndim > geometry.MOST_AXES for value in values)


@defect(ANY, symptom="cannot hold an array of more than 16 axes", source=_SOURCE)
def many_axes(op: Op) -> Match | None:
    indexes = op.name in _INDEXING or op.name == "dynamic_update_slice"
    found = (
        _has_many(op.inputs)
        or _has_many(op.outputs)
        or (indexes and op.inputs[0].ndim + INDEX_AXES > geometry.MOST_AXES)
    )
    if not found or not (op.name in _MERGED or is_elementwise(op)) or not all(x.size for x in op.inputs):
        return None
    if op.name == "squeeze" or (op.name == "reshape" and op.params["dimensions"] is None):
        return Match(_before_reshapes(op.inputs[0]), form="in order", detail=_has_many(op.inputs))
    if op.name in _INDEXING:
        return Match(form="indexed", detail=Indexing.of(op))
    if op.name in _ALONG:
        return Match(form="along", detail=(tuple(active_axes(op) or ()), tuple(x.shape for x in op.outputs)))
    return Match(form="elementwise" if is_elementwise(op) else op.name, detail=None)


def _before_reshapes(value: Value) -> Value:
    while _has_many([value]) and (maker := value.made_by("reshape", "squeeze")):
        value = maker.inputs[0]
    return constant(np.asarray(value.constant).ravel()) if value.constant is not None else value


def _gate(state: Any, gate: Any) -> Any:
    qubits = state.reshape((2,) * int(math.log2(state.size)))
    return jnp.moveaxis(jnp.tensordot(gate, qubits, (1, 7)), 0, 7).ravel()


@rule(
    many_axes,
    evidence="compiler",
    again=True,
    example=Example(_gate, lambda: floats(2**17), floats(2, 2)),
    near_miss=Example(_gate, lambda: floats(2**16), floats(2, 2)),
)
def merge_axes(*operands: Any, form: str, detail: Any, operation: str, original: Any, out: Any, params: Any) -> Any:
    """An operation on more than 16 axes works on a reshaped array, in which neighbouring axes that it treats alike are
    one. A transpose that leaves too many becomes several.
    """
    x = operands[0] if operands else None
    match form:
        case "in order":
            return (
                operands[0].reshape(out.shape) if detail and operands[0].ndim <= geometry.MOST_AXES else NotImplemented
            )
        case "elementwise":
            return low_rank.elementwise(original, operands, out.shape)
        case "along":
            active, shapes = detail
            results = low_rank.along(operation, original, operands, active, **params)
            return [y.reshape(s) for y, s in zip(results if isinstance(results, list | tuple) else [results], shapes)]
        case "indexed":
            return low_rank.indexed(original, operands, detail, params["mode"], out.shape)
        case "transpose":
            return low_rank.transpose(x, params["permutation"])
        case "broadcast_in_dim":
            return low_rank.broadcast(x, out.shape, params["broadcast_dimensions"])
        case "iota":
            return low_rank.iota(out.dtype, out.shape, params["dimension"])
        case "dot_general":
            return low_rank.dot(original, operands[0], operands[1], params["dimension_numbers"]).reshape(out.shape)
        case "bitcast_convert_type":  # between types of different sizes, so the last axis of one side is special
            (x,) = operands
            return original(x.reshape(-1, x.shape[-1]) if x.ndim > out.ndim else x.ravel()).reshape(out.shape)
        case "reshape":
            return lax.transpose(x, params["dimensions"]).reshape(out.shape)
    return low_rank.reduction(original, x, params["axes"]).reshape(out.shape)


@defect("while", "scan", "cond", symptom="cannot carry an array of more than 16 axes through a loop", source=_SOURCE)
def many_axes_carried(op: Op) -> bool:
    return _has_many(op.inputs) or _has_many(op.outputs)


def _reshaped(x: Any, *, shape: tuple[int, ...]) -> Any:
    return x.reshape(shape)


def _flips(state: Any) -> Any:
    qubits = state.reshape((2,) * int(math.log2(state.size)))
    return lax.fori_loop(0, 3, lambda _, x: jnp.flip(x, 5) - x / 2, qubits).ravel()


@rule(
    many_axes_carried,
    kind="structure",
    evidence="compiler",
    again=True,
    example=Example(_flips, lambda: floats(2**17)),
    near_miss=Example(_flips, lambda: floats(2**16)),
)
def carry_flat(build: Pass, op: Op) -> list[Value]:
    """An array of more than 16 axes is flattened as it enters or leaves a loop or a branch, and on every trip."""
    carries = op.params["carries"] if op.name == "scan" else len(op.inputs) + len(op.outputs)

    def shapes(values: Sequence[Value], *, inside: bool) -> list[tuple[int, ...]]:
        """Past the carries of a scan, the values outside it have one more axis, which stays."""
        result = []
        for i, x in enumerate(values):
            rows = x.shape[: i >= carries and not inside]
            is_flat = x.ndim + (i >= carries and inside) > geometry.MOST_AXES
            result.append((*rows, math.prod(x.shape[len(rows) :])) if is_flat else x.shape)
        return result

    def reshaped(by: Pass, values: Sequence[Value], targets: Sequence[tuple[int, ...]]) -> list[Value]:
        return [by.call(_reshaped, x, shape=shape)[0] for x, shape in zip(values, targets)]

    def flat(block: Block) -> Block:
        copier = Pass()
        copier.tracks_origins, copier.replaced = True, op

        def body(*parameters: Value) -> list[Value]:
            results = copier.inline(block, reshaped(copier, parameters, [x.shape for x in block.inputs]))
            return reshaped(copier, results, shapes(results, inside=True))

        return copier.block([Value(s, x.dtype) for x, s in zip(block.inputs, shapes(block.inputs, inside=True))], body)

    new = build.copy(op, reshaped(build, op.inputs, shapes(op.inputs, inside=False)))
    new.blocks = [flat(block) for block in op.blocks]
    for value, shape in zip(new.outputs, shapes(op.outputs, inside=False)):
        value.shape = shape
    return reshaped(build, build.visit(new), [value.shape for value in op.outputs])
