"""Holds an element type that the GPU lacks in arrays of other types, as one pass over a whole block."""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from metalsafe.ir.nodes import CALLBACKS, Block, Op, Value, constant
from metalsafe.ir.passes import Pass, template
from metalsafe.ir.tracing import is_wide

Parts = Sequence[Any]


class Carrier(abc.ABC):
    """How values of some element types are held. Each part has the shape of the whole."""

    @abc.abstractmethod
    def parts(self, dtype: Any) -> tuple[Any, ...]:
        """The dtype of each part, or () for a type that this carrier leaves alone."""

    @abc.abstractmethod
    def split(self, whole: Any) -> Parts:
        """The parts of a NumPy array, or of a traced one."""

    @abc.abstractmethod
    def join(self, parts: Parts, dtype: Any) -> Any:
        """The whole of NumPy parts, or of traced ones."""

    @abc.abstractmethod
    def translate(self, op: Op) -> Callable[..., Any] | None:
        """The operation as an array function, or None if there is none.

        The function gets a tuple of parts for each carried operand and an array for any other, and gives its
        results in the same way. It may decline by returning NotImplemented. It must depend on nothing but the
        operation's primitive, parameters, types and `variant`, by which it is cached.
        """

    def variant(self, op: Op) -> Hashable:
        """Whatever else `translate` reads of the operation."""
        return None

    def decompose(self, op: Op) -> Callable[..., Any] | None:
        """For an operation with no translation, an array function of wholes whose operations have one."""
        return None


class Carry(Pass):
    """Gives a block that takes and gives parts. An operation with no translation gets wholes, and so stays blocked."""

    tracks_origins = True

    def __init__(self, carrier: Carrier) -> None:
        super().__init__()
        self.translated: list[Op] = []
        self._carrier = carrier
        self._parts: dict[Value, Sequence[Value]] = {}
        self._decomposed: Op | None = None  # the user's operation whose pieces are being carried

    def run(self, block: Block) -> Block:
        return self._block(block)

    def _block(self, block: Block) -> Block:
        inputs: list[Value] = []
        for value in block.inputs:
            inputs += [Value(value.shape, dtype) for dtype in self._carrier.parts(value.dtype)] or [value.fresh()]
        return self.block(inputs, lambda *parameters: self._inline(block, parameters))

    def _inline(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        self._define(block.inputs, arguments)
        for op in block.ops:
            self._define(op.outputs, self._operation(op))
        return self._flat(block.outputs)

    def _count(self, value: Value) -> int:
        return len(self._carrier.parts(value.dtype)) or 1

    def _define(self, wholes: Sequence[Value], flat: Sequence[Value]) -> None:
        parts = iter(flat)
        for whole in wholes:
            self._parts[whole] = [next(parts) for _ in range(self._count(whole))]

    def _flat(self, wholes: Sequence[Value]) -> list[Value]:
        for whole in wholes:
            if whole not in self._parts:  # a constant
                carried = self._carrier.parts(whole.dtype)
                halves = self._carrier.split(np.asarray(whole.constant)) if carried else ()
                self._parts[whole] = [constant(np.asarray(part)) for part in halves] or [whole]
        return [part for whole in wholes for part in self._parts[whole]]

    def _operation(self, op: Op) -> Sequence[Value]:
        inputs = self._flat(op.inputs)
        with self.replacing(self._decomposed or op):
            if op.blocks:
                params = op.params
                if op.name == "scan":
                    params = params | {"carries": sum(map(self._count, op.inputs[: params["carries"]]))}
                return self.control(op.name, params, inputs, [self._block(block) for block in op.blocks])
            if not any(self._carrier.parts(value.dtype) for value in (*op.inputs, *op.outputs)):
                return self.add(self.copy(op, inputs))
            if (block := self._translation(op, inputs)) is not None:
                if not self._decomposed:
                    self.translated.append(op.origin or op)
                return self.splice(block, inputs)
            if (block := self._decomposition(op)) is not None:
                return self._carry_decomposition(op, block, inputs)
            results = self.add(self.copy(op, [self._whole(value) for value in op.inputs]))
            return [part for result in results for part in self._split(result)]

    def _decomposition(self, op: Op) -> Block | None:
        function = None if _is_untouchable(op) else self._carrier.decompose(op)
        if function is None:
            return None
        x64 = any(is_wide(value.dtype) for value in (*op.inputs, *op.outputs))
        key = ("wholes", type(self._carrier), op.primitive, *op.params.items())
        return template(function, [value.type for value in op.inputs], key, x64=x64)

    def _carry_decomposition(self, op: Op, block: Block, inputs: Sequence[Value]) -> Sequence[Value]:
        outer = self._decomposed
        if not outer:
            self.translated.append(op.origin or op)
        self._decomposed = outer or op
        try:
            return self._inline(block, inputs)
        finally:
            self._decomposed = outer

    def _translation(self, op: Op, inputs: Sequence[Value]) -> Block | None:
        function = None if _is_untouchable(op) else self._carrier.translate(op)
        if function is None:
            return None

        def on_flat(*flat: Any) -> Any:
            parts = iter(flat)
            groups = [
                tuple(next(parts) for _ in self._carrier.parts(value.dtype)) or next(parts) for value in op.inputs
            ]
            return function(*groups)

        types = tuple(value.type for value in (*op.inputs, *op.outputs))
        expected = [(x.shape, dtype) for x in op.outputs for dtype in self._carrier.parts(x.dtype) or [x.dtype]]
        x64 = any(is_wide(dtype) for _, dtype in [*expected, *(value.type for value in inputs)])
        key = (type(self._carrier), op.primitive, *op.params.items(), types, self._carrier.variant(op))
        block = template(on_flat, [value.type for value in inputs], key, x64=x64, keep_whole=frozenset({op.name}))
        assert block is None or [value.type for value in block.outputs] == expected, (op, block)
        return block

    def _whole(self, value: Value) -> Value:
        parts = self._flat([value])
        if not self._carrier.parts(value.dtype):
            return parts[0]
        return self.call(_join, *parts, carrier=type(self._carrier), dtype=value.dtype)[0]

    def _split(self, value: Value) -> Sequence[Value]:
        return self.call(_split, value, carrier=type(self._carrier)) if self._carrier.parts(value.dtype) else [value]


def _is_untouchable(op: Op) -> bool:
    return bool(op.effects or op.signature or op.name in CALLBACKS or (op.site and op.site.pinned))


@functools.cache
def instance(carrier: Callable[[], Carrier]) -> Carrier:
    return carrier()


def _join(*parts: Any, carrier: type[Carrier], dtype: Any) -> Any:
    return instance(carrier).join(parts, dtype)


def _split(whole: Any, *, carrier: type[Carrier]) -> Parts:
    return instance(carrier).split(whole)
