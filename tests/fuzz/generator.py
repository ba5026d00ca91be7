"""Builds a random program, one recipe after another, keeping the steps that JAX accepts."""

import itertools
import math
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metalsafe.compat.names import enable_x64

from . import control, recipes, windows  # noqa: F401 (they fill the table)
from .program import HEADER, Function, Program, Step, Variable, execute, literal
from .table import RECIPES

_DTYPES = {
    "f": {"float32": 12, "float16": 1, "bfloat16": 1.5},
    "i": {"int32": 6, "int8": 1, "int16": 0.5, "int64": 4},
    "u": {"uint32": 2, "uint8": 1.5, "uint16": 0.5, "uint64": 2},
    "b": {"bool": 3},
    "c": {"complex64": 0.7},
}
_KIND = {dtype: kind for kind, dtypes in _DTYPES.items() for dtype in dtypes}
_SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-7, -3e-9, 300.0, -70000.0, 3e9]
_SCOPE = execute(HEADER)


class Refused(Exception):
    """JAX does not accept this step, or its result is of no use."""


class Generator(random.Random):
    """What a recipe draws on: random choices, the variables in scope, and `emit`."""

    most_elements, most_axes = 6000, 6

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.x64 = self.random() < 0.1
        self.special = self.choice([0, 0, 0.1, 0.3])  # the share of special values in the data
        self.depth = 0
        self.arguments: dict[Variable, str] = {}
        self.scope: list[Variable] = []
        self.steps: list[Step] = []
        self._numbers = itertools.count()
        self._specs: dict[str, Any] = {}

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def dtype(self, kinds: str = "fiubc") -> str:
        weights = {name: w for kind in kinds for name, w in _DTYPES[kind].items() if self.x64 or "int64" not in name}
        return self.choices(list(weights), list(weights.values()))[0]

    def length(self) -> int:
        return self.choices([0, 1, 2, 3, 4, 5, 7], [0.3, 3, 5, 6, 4, 2, 1])[0]

    def extent(self, low: int, high: int) -> int:
        """A size of a convolution, a window or a matrix."""
        return self.randint(low, high)

    def shape(self, rank: int | None = None) -> tuple[int, ...]:
        if rank is None and self.chance(0.08):  # the plugin folds in other ways beyond 32 and 1,024 elements
            return self.choice([(37,), (3, 50), (130,), (17, 2, 9), (1031,), (35, 33), (2, 1100)])
        rank = self.choices(range(6), [1, 5, 6, 4, 1.5, 0.5])[0] if rank is None else rank
        return tuple(min(self.length(), 3 if rank > 3 else 7) for _ in range(rank))

    def axis(self, x: Variable) -> int:
        return self.randrange(x.ndim)

    def axes(self, x: Variable) -> tuple[int, ...]:
        return tuple(sorted(self.sample(range(x.ndim), self.randint(min(x.ndim, 1), x.ndim))))

    def permutation(self, count: int) -> tuple[int, ...]:
        return tuple(self.sample(range(count), count))

    def number(self, dtype: str) -> Any:
        kind, special = _KIND[dtype], self.chance(self.special)
        if kind == "b":
            return self.chance(0.5)
        if kind == "c":
            return complex(round(self.gauss(0, 1.5), 2), round(self.gauss(0, 1.5), 2))
        if kind == "f":
            return self.choice(_SPECIAL) if special else round(self.gauss(0, 1.5), self.choice([0, 2, 4]))
        info = np.iinfo(dtype)
        if special:
            return self.choice([info.min, info.max, info.max // 2 + 2, 0, self.randint(info.min, info.max)])
        return self.randint(max(info.min, -4), 9)

    def data(self, shape: Sequence[int], dtype: str) -> str:
        """The text of a random NumPy array."""
        size = math.prod(shape)
        with np.errstate(over="ignore"):
            values = np.array([self.number(dtype) for _ in range(min(size, 61))], jnp.dtype(dtype))
        return literal(values.reshape(shape)) if size <= 61 else f"np.resize({literal(values)}, {tuple(shape)})"

    def variable(self, shape: Sequence[int], dtype: str, weak: bool = False) -> Variable:
        variable = Variable(f"v{next(self._numbers)}", tuple(shape), dtype)
        self._specs[variable.name] = jax.ShapeDtypeStruct(variable.shape, jnp.dtype(dtype), weak_type=weak)
        return variable

    def argument(self, shape: Sequence[int], dtype: str, text: str | None = None) -> Variable:
        variable = self.variable(shape, dtype)
        self.arguments[variable] = text or self.argument_text(shape, dtype)
        return variable

    def argument_text(self, shape: Sequence[int], dtype: str) -> str:
        return self.data(shape, dtype)

    def fresh(self, shape: Sequence[int], dtype: str) -> Variable:
        """An argument, a constant, a fill, an iota or a broadcast. The plugin treats each in its own way."""
        shape, form = tuple(shape), self.choices(range(5), [6, 1.5, 1, 1.5, 1.5])[0]
        if form == 1 and math.prod(shape) <= 100_000:
            return self.emit(f"jnp.asarray({self.data(shape, dtype)})")
        if form == 2:
            return self.emit(f"jnp.full({shape}, {self.data((), dtype)})")
        if form == 3 and shape:
            counts = "int32" if dtype == "bool" else dtype
            iota = f"lax.broadcasted_iota(jnp.{counts}, {shape}, {self.randrange(len(shape))})"
            return self.emit(f"{iota} < 2" if dtype == "bool" else f"{iota} * {self.data((), dtype)}")
        if form == 4 and shape:
            smaller = [1 if self.chance(0.5) else size for size in shape][self.randrange(len(shape)) :]
            return self.emit(f"jnp.broadcast_to({self.argument(smaller, dtype)}, {shape})")
        return self.argument(shape, dtype)

    def pick(self, kinds: str = "fiubc", rank: int = 0) -> Variable:
        """A variable of one of these kinds and at least this rank, most often the latest, so that chains form."""
        if not self.scope or self.chance(0.08):
            x = self.fresh(self.shape(), self.dtype(kinds))
        else:
            x = self.scope[-1] if self.chance(0.75) else self.choice(self.scope)
        if x.ndim < rank:
            x = self.converted(x, self.shape(rank - x.ndim) + x.shape, x.dtype)
        return x if _KIND[x.dtype] in kinds else self.converted(x, x.shape, self.dtype(kinds))

    def like(self, shape: Sequence[int], dtype: str) -> Variable:
        """Some variable of this type."""
        known = [x for x in self.scope if x.type == (tuple(shape), dtype)]
        if known and self.chance(0.35):
            return self.choice(known)
        if self.scope and self.chance(0.2):
            return self.converted(self.choice(self.scope), shape, dtype)
        return self.fresh(shape, dtype)

    def converted(self, x: Variable, shape: Sequence[int], dtype: str) -> Variable:
        if x.dtype != dtype:
            x = self.emit(f"{x}{'.real' * (x.dtype == 'complex64')}.astype(jnp.{dtype})")
        return x if x.shape == tuple(shape) else self.emit(f"jnp.resize({x}, {tuple(shape)})")

    def indices(self, shape: Sequence[int], length: int) -> Variable:
        """Positions along an axis of this length, some of them outside it."""
        dtype = self.choice(["int32", "int32", self.dtype("iu")])
        if self.chance(0.25):
            return self.like(shape, dtype)
        low = -2 if _KIND[dtype] == "i" else 0
        values = [self.randint(low, min(length + 1, 127)) for _ in range(math.prod(shape))]
        text = literal(np.array(values, dtype).reshape(shape))
        return self.emit(f"jnp.asarray({text})") if self.chance(0.25) else self.argument(shape, dtype, text)

    def emit(self, text: str, *functions: Function) -> Variable:
        """Adds a step, and returns its last result."""
        step = Step((), text, functions)
        inner = {x.name for f in functions for x in _defined(f)}
        names = sorted(step.reads() - inner)
        lines = [f"def step({', '.join(names)}):", *(f"    {line}" for f in functions for line in f.lines())]
        scope = dict(_SCOPE)
        exec("\n".join([*lines, f"    return {text}"]), scope)
        try:
            tree = jax.eval_shape(scope["step"], *(self._specs[name] for name in names))
        except (TypeError, ValueError, IndexError, NotImplementedError, AssertionError, OverflowError) as error:
            raise Refused(text) from error
        types = jax.tree.leaves(tree)
        if tree is not types[0]:
            text = f"jax.tree.leaves({text})" + "[0]" * (len(types) == 1)
        if any(x.dtype.name not in _KIND or x.size > self.most_elements or x.ndim > self.most_axes for x in types):
            raise Refused(text)
        results = tuple(self.variable(x.shape, x.dtype.name, x.weak_type) for x in types)
        self.steps.append(Step(results, text, functions))
        self.scope += results
        return results[-1]

    def extend(self, count: int) -> None:
        """Applies this many recipes."""
        usable = {recipe: weight for recipe, (weight, nests) in RECIPES.items() if not nests or self.depth < 2}
        for _ in range(10 * count):
            steps, known = len(self.steps), len(self.scope)
            try:
                self.choices(list(usable), list(usable.values()))[0](self)
                count -= 1
            except Refused:
                del self.steps[steps:], self.scope[known:]
            if not count:
                return

    def result(self, x: Variable) -> Variable:
        """What the program gives for a variable."""
        return x

    def function(self, types: Sequence[Any], finish: Callable[..., Sequence[Variable]]) -> Function:
        """A random function of parameters of these types, which sees the outer scope. `finish` picks its results."""
        outer = self.steps, self.scope
        parameters = tuple(self.variable(*type) for type in types)
        self.steps, self.scope = [], [*self.scope, *self.sample(parameters, len(parameters))]
        self.depth += 1
        try:
            self.extend(self.randint(0, 3))
            results = tuple(finish(*parameters))
            return Function(f"f{next(self._numbers)}", parameters, tuple(self.steps), results).pruned()
        finally:
            self.steps, self.scope = outer
            self.depth -= 1


def _defined(function: Function) -> list[Variable]:
    steps = list(function.walk())
    functions = [function, *(inner for step in steps for inner in step.functions)]
    return [x for f in functions for x in f.parameters] + [x for step in steps for x in step.results]


def generate(seed: int, number: int, kind: type[Generator] = Generator) -> Program:
    """The same seed and number give the same program on one release of JAX."""
    generator = kind(f"{seed} {number}")
    with enable_x64(generator.x64), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generator.extend(generator.randint(2, 7))
        read = set().union(*(step.reads() for step in generator.steps))
        results = tuple(
            map(generator.result, [x for x in generator.scope if x.name not in read or generator.chance(0.1)])
        )
    return Program(generator.arguments, tuple(generator.steps), results, generator.x64).pruned()
