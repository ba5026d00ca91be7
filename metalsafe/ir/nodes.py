"""The engine's view of a program: a jaxpr with no calls, no PRNG key types, and loops that see outer values.

| name  | inputs       | blocks                                                   | params                           |
| while | carries      | condition and body, each taking the carries              | trips, if known                  |
| scan  | carries + xs | body: carries + slices to carries + slices               | length, reverse, unroll, carries |
| cond  | index        | one per branch, taking nothing                           |                                  |

Every other operation is one JAX primitive with JAX's own parameters.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from metalsafe.reasons import Reason

CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback", "debug_print"})
Type = tuple[tuple[int, ...], Any]  # shape and dtype


class Value:
    """An array in a program, and what is known of it before the program runs."""

    __slots__ = (
        "__weakref__",
        "bounds",
        "broadcast",
        "constant",
        "dtype",
        "foldable",
        "maker",
        "no_nan",
        "scalar",
        "shape",
    )

    def __init__(self, shape: tuple[int, ...], dtype: Any, maker: "Op | None" = None) -> None:
        self.shape, self.dtype, self.maker = shape, dtype, maker
        self.constant: Any = None  # the array itself, for a constant, which has no maker and is in scope everywhere
        self.scalar: Any = None  # the NumPy scalar that every element equals
        self.bounds: tuple[int, int] | None = None  # the least and the greatest that an integer or bool can be
        self.foldable = False  # whether a compiler may work it out from constants alone
        self.broadcast = False  # whether a compiler may fold it into a broadcast of an array with several axes
        self.no_nan = False

    @property
    def type(self) -> Type:
        return self.shape, self.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def within(self, low: int, high: int) -> bool:
        """Whether every element of an integer array is surely in this closed range."""
        least, greatest = self.bounds or limits(self.dtype)
        return low <= least and greatest <= high

    def made_by(self, *names: str) -> "Op | None":
        return self.maker if self.maker and self.maker.name in names else None

    def fresh(self) -> "Value":
        """A new input of a block, with what is known of this one."""
        value = Value(self.shape, self.dtype)
        value.bounds = self.bounds
        return value

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Site(NamedTuple):
    """Where an operation was written, and what held there."""

    source: Any  # JAX's source information
    caller: "Site | None"  # the call or loop that it is in
    partitionable: bool  # JAX's choice of threefry stream
    pinned: bool  # inside metalsafe.on_cpu


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Op:
    name: str
    primitive: Any
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    blocks: Sequence["Block"] = ()
    effects: frozenset[Any] = frozenset()
    site: Site | None = None
    signature: tuple[list[Any], list[Any]] | None = None  # JAX's types, where it takes or gives PRNG keys
    # Set while a program is repaired:
    origin: "Op | None" = None  # the user's operation that this one helps to compute
    cured: frozenset[str] = frozenset()  # the defects whose rules made it
    in_loop: bool = False
    in_branch: bool = False  # inside a cond
    shows_bits: bool = False  # its result may leave the program, or be read as bits, before any arithmetic
    blocked: Reason | None = None  # why the GPU cannot take it

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def must_run(self) -> bool:
        return bool(self.effects)

    def reads(self) -> list[Value]:
        """Its inputs, and the outer values that its blocks use."""
        return self.inputs + captures(self.blocks) if self.blocks else self.inputs

    def walk(self) -> Iterator["Op"]:
        yield self
        for block in self.blocks:
            yield from block.walk()

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.name}{self.inputs}"


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def values(self) -> Iterator[Value]:
        """Every value that the block takes, gives, makes or uses, some more than once."""
        yield from self.inputs
        yield from self.outputs
        for op in self.ops:
            yield from op.inputs
            yield from op.outputs
            for block in op.blocks:
                yield from block.values()


def captures(blocks: Iterable[Block]) -> list[Value]:
    """The values that these blocks use and do not define, constants included, in order of first use."""
    found: dict[Value, None] = {}
    for block in blocks:
        defined = set(block.inputs)
        for op in block.ops:
            found.update((value, None) for value in op.reads() if value not in defined)
            defined.update(op.outputs)
        found.update((value, None) for value in block.outputs if value not in defined)
    return list(found)


def closed(ops: Sequence[Op], outputs: Sequence[Value]) -> Block:
    """These operations as a block that takes all that they use but constants."""
    block = Block([], list(ops), list(outputs))
    block.inputs = [value for value in captures([block]) if value.constant is None]
    return block


def with_sources(ops: Sequence[Op], remade: Collection[Op]) -> list[Op]:
    """The operations, and those of `remade` that they need, in no particular order."""
    found = dict.fromkeys(ops)
    pending = list(ops) if remade else []
    while pending:
        for value in pending.pop().reads():
            if value.maker and value.maker in remade and value.maker not in found:
                found[value.maker] = None
                pending.append(value.maker)
    return list(found)


def constant(array: Any) -> Value:
    if isinstance(array, np.generic) or (isinstance(array, np.ndarray) and not array.shape):
        return _scalar(array.dtype, array.tobytes())
    return _constant(array)


_scalars: "weakref.WeakValueDictionary[tuple[Any, bytes], Value]" = weakref.WeakValueDictionary()


def _scalar(dtype: np.dtype[Any], data: bytes) -> Value:
    """Equal scalars share a value, so that equal operations on them can be merged."""
    key = dtype, data
    return _scalars.get(key) or _scalars.setdefault(key, _constant(np.frombuffer(data, dtype).reshape(())))


def _constant(array: Any) -> Value:
    value = Value(tuple(array.shape), array.dtype)
    value.constant, value.foldable = array, True
    if isinstance(array, np.ndarray) and 0 < array.size <= 1 << 20:
        value.scalar = array.flat[0] if array.size == 1 else None
        value.no_nan = bool((array == array).all())
        if array.dtype.kind in "biu":
            value.bounds = int(array.min()), int(array.max())
    return value


@functools.cache
def limits(dtype: Any) -> tuple[int, int]:
    """The range of an integer or bool type."""
    if dtype == np.bool_:
        return 0, 1
    bits = int(dtype.name.rpartition("int")[2])
    return (0, 2**bits - 1) if dtype.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


@functools.cache
def is_float(dtype: Any) -> bool:
    return "float" in dtype.name


@functools.cache
def is_integer(dtype: Any) -> bool:
    return "int" in dtype.name
