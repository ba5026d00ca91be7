"""A program as lines of Python, so that what is printed after a failure is exactly what ran."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

HEADER = "import jax\nimport jax.numpy as jnp\nimport numpy as np\nfrom jax import lax\nfrom numpy import inf, nan\n"
_loads = itertools.count()
_NAME = re.compile(r"\bv\d+\b")


@dataclasses.dataclass(frozen=True)
class Variable:
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def type(self) -> tuple[tuple[int, ...], str]:
        return self.shape, self.dtype

    def __repr__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True)
class Step:
    """`results = text`, after the definitions of the functions that the text calls."""

    results: tuple[Variable, ...]
    text: str
    functions: tuple["Function", ...] = ()

    def reads(self) -> set[str]:
        return set(_NAME.findall(self.text)).union(*(function.reads() for function in self.functions))

    def lines(self) -> Iterator[str]:
        for function in self.functions:
            yield from function.lines()
        types = ", ".join(f"{result.dtype}{list(result.shape)}" for result in self.results)
        yield f"{', '.join(map(str, self.results))} = {self.text}  # {types}"


@dataclasses.dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Variable, ...]
    steps: tuple[Step, ...]
    results: tuple[Variable, ...]

    def reads(self) -> set[str]:
        return {result.name for result in self.results}.union(*(step.reads() for step in self.steps))

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for function in step.functions:
                yield from function.walk()

    def pruned(self) -> "Function":
        needed, kept = {result.name for result in self.results}, []
        for step in reversed(self.steps):
            if any(result.name in needed for result in step.results):
                kept.append(dataclasses.replace(step, functions=tuple(inner.pruned() for inner in step.functions)))
                needed |= kept[-1].reads()
        return dataclasses.replace(self, steps=tuple(reversed(kept)))

    def lines(self) -> Iterator[str]:
        yield f"def {self.name}({', '.join(map(str, self.parameters))}):"
        yield from (f"    {line}" for step in self.steps for line in step.lines())
        yield f"    return {', '.join(map(str, self.results))}"


@dataclasses.dataclass(frozen=True)
class Program:
    arguments: dict[Variable, str]  # the text of each one's value
    steps: tuple[Step, ...]
    results: tuple[Variable, ...]
    x64: bool = False

    @property
    def main(self) -> Function:
        return Function("main", tuple(self.arguments), self.steps, self.results)

    def pruned(self) -> "Program":
        main = self.main.pruned()
        needed = main.reads()
        arguments = {variable: text for variable, text in self.arguments.items() if variable.name in needed}
        return Program(arguments, main.steps, self.results, self.x64)

    def source(self) -> str:
        values = "".join(f"    {text},\n" for text in self.arguments.values())
        note = "# Needs jax_enable_x64.\n" * self.x64
        return f"{note}{HEADER}\n" + "\n".join(self.main.lines()) + f"\n\narguments = [\n{values}]\n"

    def load(self) -> tuple[Callable[..., Any], list[Any]]:
        """A new function each time, so that no cache of JAX's knows it, and its arguments."""
        scope = execute(self.source())
        return scope["main"], scope["arguments"]


def execute(source: str) -> dict[str, Any]:
    scope: dict[str, Any] = {}
    # A fallback is told once for each file and line, so every load has a name of its own.
    exec(compile(source, f"<random program {next(_loads)}>", "exec"), scope)
    return scope


def literal(array: Any) -> str:
    """Text that gives this NumPy array."""
    values = ", ".join(str(x).replace("infj", "inf*1j").replace("nanj", "nan*1j") for x in array.ravel())
    text = f"np.array({values if not array.ndim else f'[{values}]'}, jnp.{array.dtype.name})"
    return text if array.ndim < 2 else f"{text}.reshape{array.shape}"
