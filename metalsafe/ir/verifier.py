"""Checks that a block is well formed. The tests have every pass call it on its result."""

from collections.abc import Callable, Sequence

from metalsafe.ir.nodes import Block, Op, Type, Value

AFTER_EVERY_PASS: list[Callable[[Block], None]] = []  # empty outside the tests


class Malformed(BaseException):
    """Not an Exception, which the engine would answer by running the program on the CPU."""


def checked(block: Block) -> Block:
    for check in AFTER_EVERY_PASS:
        check(block)
    return block


def verify(block: Block) -> None:
    """Raises `Malformed` unless each value is made once before its use, and loops and branches agree on their types."""
    _verify(block, set(), set())


def _verify(block: Block, scope: set[Value], seen: set[Value]) -> None:
    own: list[Value] = []

    def define(values: Sequence[Value], maker: Op | None) -> None:
        for value in values:
            if value in seen or value.constant is not None:
                raise Malformed(f"{value} of {maker or 'a block'} is defined twice, or is a constant")
            if value.maker is not maker:
                raise Malformed(f"{value} is made by {maker}, and names {value.maker} as its maker")
            seen.add(value)
        own.extend(values)
        scope.update(values)

    def use(values: Sequence[Value], user: object) -> None:
        for value in values:
            if value.constant is None and value not in scope:
                raise Malformed(f"{user} uses {value}, which is not in scope")

    define(block.inputs, None)
    for op in block.ops:
        use(op.inputs, op)
        for inner in op.blocks:
            _verify(inner, scope, seen)
        if op.blocks:
            _verify_control(op)
        define(op.outputs, op)
    use(block.outputs, "the end of a block")
    scope.difference_update(own)


def _verify_control(op: Op) -> None:
    def types(values: Sequence[Value], carries: int | None = None) -> list[Type]:
        """Past the carries, of one row."""
        return [(x.shape[carries is not None and i >= carries :], x.dtype) for i, x in enumerate(values)]

    body = op.blocks[-1]
    if op.name == "cond":
        pairs = [(types([*branch.inputs, *branch.outputs]), types(op.outputs)) for branch in op.blocks]
    elif op.name == "while":
        pairs = [(types(x), types(op.inputs)) for x in (op.outputs, op.blocks[0].inputs, body.inputs, body.outputs)]
        pairs.append((types(op.blocks[0].outputs), [((), bool)]))
    else:
        count = op.params["carries"]
        pairs = [(types(body.inputs), types(op.inputs, count)), (types(body.outputs), types(op.outputs, count))]
        pairs.append((types(op.outputs[:count]), types(op.inputs[:count])))
    for found, expected in pairs:
        if found != expected:
            raise Malformed(f"a {op.name} has {found} where it needs {expected}")
