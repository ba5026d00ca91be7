"""Programs on which the graph compiler of macOS 27 aborts."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, Value, captures, is_float
from metalsafe.ir.passes import Pass
from metalsafe.rewrites.algorithms.axes import other_axes, padded_at_end
from metalsafe.rewrites.algorithms.geometry import is_elementwise
from metalsafe.rewrites.registry import Example, Macs, Match, defect, rules_of
from metalsafe.rewrites.rules.conditions import plain_defect
from metalsafe.rewrites.samples import floats

rule = rules_of("macOS 27")

_FROM_27 = Macs(since_macos=(27,))
_TOO_MANY_PADS = 12
_SHORT_CHAIN = 8
_STEPS_FOLLOWED = 256
_SOFTMAX = ("div", "exp")  # from its last step backwards


def _has_two_unit_axes(x: Value) -> bool:
    return x.ndim == 5 and x.shape.count(1) >= 2


@plain_defect(
    "dot_general",
    symptom="aborts on a product whose operand has five axes, two of them of size 1",
    source="pytorch#187201",
    macs=_FROM_27,
)
def flattened_product(op: Op) -> Match | None:
    (x, y), ((summed, _), (batch, _)) = op.inputs, op.params["dimension_numbers"]
    if batch or not summed or not is_float(x.dtype):
        return None
    if _has_two_unit_axes(x):
        return Match(summed=tuple(summed)) if len(summed) < 4 else None
    before = x.made_by("reshape")  # the user may have flattened it
    if before and tuple(summed) == (x.ndim - 1,) and before.params["dimensions"] is None:
        source = before.inputs[0]
        return Match(source, y, summed=(4,)) if _has_two_unit_axes(source) and source.shape[4] == x.shape[-1] else None
    return None


@rule(
    flattened_product,
    evidence="mac",
    example=Example(jnp.matmul, floats(2, 1, 2, 1, 4), floats(4, 2)),
    near_miss=Example(jnp.matmul, floats(2, 3, 2, 1, 4), floats(4, 2)),
)
def product_with_batch_axes(x: Any, y: Any, *, summed: Any, dimension_numbers: Any, precision: Any, out: Any) -> Any:
    """`x @ w` becomes a batched product with a broadcast `w`, which the plugin does not flatten."""
    free = other_axes(x.ndim, summed)
    rows = max(free, key=x.shape.__getitem__)
    batch = [axis for axis in free if axis != rows]
    y = lax.broadcast(y, [x.shape[axis] for axis in batch])
    numbers = (summed, [axis + len(batch) for axis in dimension_numbers[0][1]]), (batch, range(len(batch)))
    return jnp.moveaxis(lax.dot_general(x, y, numbers, precision), len(batch), free.index(rows)).reshape(out.shape)


def _key_width(weights: Value) -> int:
    """If these are the softmax of a product, the number of terms that it sums. Otherwise 0."""
    pending = [(weights, 0)]  # each with how many steps of the softmax lie after it
    seen: set[tuple[Value, int]] = set()
    while pending and len(seen) < _STEPS_FOLLOWED:
        value, passed = pending.pop()
        if (op := value.maker) is None or (value, passed) in seen:
            continue
        seen.add((value, passed))
        if op.name == "dot_general" and passed == len(_SOFTMAX):
            return math.prod(op.inputs[0].shape[axis] for axis in op.params["dimension_numbers"][0][0])
        if is_elementwise(op) or op.name in ("transpose", "reshape"):
            passed += op.name in _SOFTMAX[passed : passed + 1]
            pending += [(x, passed) for x in op.inputs if x.size == weights.size]
    return 0


@plain_defect(
    "dot_general",
    symptom="aborts on an attention whose keys are wider than its values",
    source="coreai-onnx",
    macs=_FROM_27,
)
def narrow_values(op: Op) -> Match | None:
    summed, batch = op.params["dimension_numbers"]
    for side, values in enumerate(op.inputs):
        free = other_axes(values.ndim, (*summed[side], *batch[side]))
        if len(free) == 1 and 1 < values.shape[free[0]] < (width := _key_width(op.inputs[1 - side])):
            return Match(side=side, axis=free[0], width=width)
    return None


def _attention(q: Any, k: Any, v: Any) -> Any:
    return jax.nn.softmax(q @ k.mT) @ v


@rule(
    narrow_values,
    evidence="compiler",
    example=Example(_attention, floats(2, 5, 8), floats(2, 7, 8), floats(2, 7, 4)),
    near_miss=Example(_attention, floats(2, 5, 8), floats(2, 7, 8), floats(2, 7, 8)),
)
def widen_values(*operands: Any, side: int, axis: int, width: int, original: Any, out: Any) -> Any:
    """The values of an attention are padded to the width of its keys, and the result is cut back."""
    wide = [padded_at_end(x, 0, axis, width) if i == side else x for i, x in enumerate(operands)]
    return lax.slice(original(*wide), [0] * out.ndim, out.shape)


@plain_defect(
    "add",
    symptom="aborts on a sum of 12 or more padded arrays, as in the gradient of many slices",
    source="coreai-onnx",
    macs=_FROM_27,
)
def sum_of_many_pads(op: Op) -> Match | None:
    terms: list[Value] = []
    pending = list(op.inputs)
    while pending:
        value = pending.pop()
        if (inner := value.made_by("add")) and len(terms) + len(pending) < _STEPS_FOLLOWED:
            pending += inner.inputs
        else:
            terms.append(value)
    return Match(*reversed(terms)) if len({x for x in terms if x.made_by("pad")}) >= _TOO_MANY_PADS else None


def _side_by_side(xs: Any) -> Any:
    return sum(lax.pad(x, 0.0, [(4 * i, 4 * (len(xs) - 1 - i), 0)]) for i, x in enumerate(xs))


@rule(
    sum_of_many_pads,
    evidence="compiler",
    example=Example(_side_by_side, floats(12, 4)),
    near_miss=Example(_side_by_side, floats(11, 4)),
)
def sum_short_chains(*terms: Any, out: Any) -> Any:
    """A long sum of padded arrays becomes sums of eight, which are stacked and then summed."""
    chains = (functools.reduce(jnp.add, terms[i : i + _SHORT_CHAIN]) for i in range(0, len(terms), _SHORT_CHAIN))
    return jnp.stack([jnp.broadcast_to(chain, out.shape) for chain in chains]).sum(0, out.dtype)


@defect(
    "while",
    symptom="aborts on several loops whose float carries start as constant zeros",
    source="coreai-onnx",
    macs=_FROM_27,
)
def loop_starts_from_zeros(op: Op) -> Match | None:
    zeros = frozenset(i for i, x in enumerate(op.inputs) if is_float(x.dtype) and _is_zero(x))
    return Match(zeros=zeros) if zeros else None


def _is_zero(value: Value) -> bool:
    if isinstance(value.constant, np.ndarray):
        return not value.constant.any()
    return bool(value.scalar == 0) or (value.foldable and value.scalar is None)  # a compiler may find that it is


def _plus_computed_zero(start: Any, *data: Any) -> Any:
    """The comparison keeps a NaN or an infinity in the data out of the product."""
    if not data:
        return lax.optimization_barrier(start)
    first = lax.slice(data[0], [0] * data[0].ndim, [1] * data[0].ndim).reshape(())
    flag = (first == first.dtype.type(0)).astype(start.dtype)
    return start - flag * start.dtype.type(0)


def _two_loops(x: Any, start: float) -> Any:
    return [lax.fori_loop(0, count, lambda _, y: y / 2 + x, jnp.full(4, start)) for count in (3, 5)]


@rule(
    loop_starts_from_zeros,
    kind="finish",
    evidence="mac",
    example=Example(functools.partial(_two_loops, start=0.0), floats(4)),
    near_miss=Example(functools.partial(_two_loops, start=1.0), floats(4)),
)
def start_from_data(build: Pass, op: Op, *, zeros: frozenset[int]) -> Any:
    """A float carry that starts as constant zeros starts from `0 * (x == 0)`, for some `x` that the loop reads."""
    read = [*op.inputs, *(build.values.get(x, x) for x in captures(op.blocks))]
    data = [x for x in read if x.size and not x.foldable][:1]
    starts = [build.call(_plus_computed_zero, x, *data)[0] if i in zeros else x for i, x in enumerate(op.inputs)]
    return build.visit(build.copy(op, starts))
