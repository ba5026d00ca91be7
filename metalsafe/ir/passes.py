"""The interpreter that every pass is built on: it copies a block, one operation at a time, into a new one."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from metalsafe.compat.jaxprs import array_type
from metalsafe.ir import expansions
from metalsafe.ir.builder import Body, Builder, new_op
from metalsafe.ir.nodes import Block, Op, Type, Value
from metalsafe.ir.prune import prune
from metalsafe.ir.reader import Reader
from metalsafe.ir.tracing import Declined, Memo, is_wide, trace

_templates: Memo[Block | None] = Memo(1024)


def template(
    function: Callable[..., Any],
    types: Sequence[Type],
    key: Hashable,
    *,
    x64: bool,
    keep_whole: frozenset[str] = frozenset(),
) -> Block | None:
    """An array function as a block, or None if it declines. `key` must tell it from every other function."""

    def read() -> Block | None:
        try:
            jaxpr = trace(function, [array_type(*type) for type in types], x64=x64)
        except Declined:
            return None
        return Reader(with_sites=False, keep_whole=keep_whole).read(jaxpr)

    return _templates.get((key, tuple(types), x64, keep_whole), read)


def plainer_form(op: Op) -> Block | None:
    """What an operation that was kept whole stands for, by which its work can be counted. None for all others."""
    if op.blocks or op.signature or not (function := expansions.on_jax_values(op)):
        return None
    x64 = any(is_wide(value.dtype) for value in (*op.inputs, *op.outputs))
    return template(function, [value.type for value in op.inputs], (op.primitive, *op.params.items()), x64=x64)


class Pass(Builder):
    """By itself it gives an equal block, without the loop carries and branch results that never vary."""

    tracks_origins = False
    keep_whole: frozenset[str] = frozenset()  # see `Reader`

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Value, Value] = {}
        self.replaced: Op | None = None  # new operations inherit its site and origin
        self.in_loop = self.in_branch = False

    def run(self, block: Block) -> Block:
        return prune(self.block([value.fresh() for value in block.inputs], lambda *x: self.inline(block, x)))

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        """Visits the operations of a block that belongs to the program being read."""
        values = self.values
        values.update(zip(block.inputs, arguments, strict=True))
        for op in block.ops:
            values.update(zip(op.outputs, self.visit(self.copy(op, [values.get(x, x) for x in op.inputs]))))
        return [values.get(value, value) for value in block.outputs]

    def copy(self, op: Op, inputs: Sequence[Value]) -> Op:
        """The operation on new inputs. Its blocks are still the old ones."""
        new = new_op(op.name, op.primitive, op.params, inputs, [value.type for value in op.outputs])
        new.blocks, new.effects, new.signature = op.blocks, op.effects, op.signature
        new.in_loop, new.in_branch = self.in_loop, self.in_branch
        new.blocked = op.blocked if self.tracks_origins else None
        self._inherit(new, op if op.site or not self.replaced else self.replaced)
        return new

    def _inherit(self, new: Op, old: Op) -> None:
        new.site = old.site
        if self.tracks_origins:
            new.origin, new.cured = old.origin or old, old.cured

    def visit(self, op: Op) -> Sequence[Value]:
        """Adds whatever replaces a copied operation, and returns its results."""
        if not op.blocks:
            return self.add(op)
        with self.replacing(op):
            return self._branches(op) if op.name == "cond" else self._loop(op)

    @contextlib.contextmanager
    def replacing(self, op: Op) -> Iterator[None]:
        outer, self.replaced = self.replaced, op
        try:
            yield
        finally:
            self.replaced = outer

    def splice(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        """Visits the operations of a block that uses no outer values."""
        outer, self.values = self.values, {}
        try:
            return self.inline(block, arguments)
        finally:
            self.values = outer

    def call(self, function: Callable[..., Any], *arguments: Value, **options: Hashable) -> list[Value]:
        """Visits the operations of an array function. Define it once, not as a closure, so that it is traced once."""
        types = [value.type for value in arguments]
        x64 = any(is_wide(dtype) for _, dtype in types) or ("dtype" in options and is_wide(options["dtype"]))
        block = template(
            lambda *x: function(*x, **options), types, (function, *options.items()), x64=x64, keep_whole=self.keep_whole
        )
        assert block is not None
        return self.splice(block, arguments)

    def loop_block(self, inputs: list[Value], body: Body) -> Block:
        outer, self.in_loop = self.in_loop, True
        try:
            return self.block(inputs, body)
        finally:
            self.in_loop = outer

    def control(self, name: str, params: dict[str, Any], inputs: Sequence[Value], blocks: list[Block]) -> list[Value]:
        """Adds a loop or a cond whose blocks are already built, in the place of the operation being replaced."""
        types = [value.type for value in blocks[-1].outputs]
        if name == "scan":
            types[params["carries"] :] = [((params["length"], *s), dtype) for s, dtype in types[params["carries"] :]]
        op = new_op(name, None, params, inputs, types)
        op.blocks, op.in_loop = blocks, self.in_loop
        assert self.replaced is not None
        op.blocked = self.replaced.blocked
        self._inherit(op, self.replaced)
        return self.add(op)

    def _branches(self, op: Op) -> list[Value]:
        (index,) = op.inputs
        if index.scalar is not None and index.within(0, len(op.blocks) - 1):
            return self.inline(op.blocks[int(index.scalar)])
        outer, self.in_branch = self.in_branch, True
        try:
            blocks = [self.block([], lambda branch=branch: self.inline(branch)) for branch in op.blocks]
        finally:
            self.in_branch = outer
        results = self.control("cond", op.params, op.inputs, blocks)
        choices = zip(*(block.outputs for block in blocks))
        return [options[0] if len(set(options)) == 1 else result for options, result in zip(choices, results)]

    def _loop(self, op: Op) -> list[Value]:
        """Carries that the body only hands on, and empty ones, are replaced by their first value."""
        body = op.blocks[-1]
        count = op.params["carries"] if op.name == "scan" else len(op.inputs)
        fixed = [i < count and (x is body.outputs[i] or 0 in x.shape) for i, x in enumerate(body.inputs)]

        def rebuilt(block: Block) -> Block:
            def build(*parameters: Value) -> list[Value]:
                arguments = [start if same else x for start, same, x in zip(op.inputs, fixed, parameters)]
                return self.inline(block, arguments)

            return self.loop_block([value.fresh() for value in block.inputs], build)

        results = self.control(op.name, op.params, op.inputs, [rebuilt(block) for block in op.blocks])
        return [op.inputs[i] if i < count and fixed[i] else result for i, result in enumerate(results)]
