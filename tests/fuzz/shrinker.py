"""Makes a failing program smaller for as long as it fails in the same way."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from .judge import on_cpu
from .program import Function, Program, Step, Variable, literal


def shrink(program: Program, fails: Callable[[Program], bool], attempts: int = 120) -> Program:
    tried = set()
    while True:
        for candidate in map(Program.pruned, _candidates(program)):
            if _cost(candidate) < _cost(program) and (source := candidate.source()) not in tried:
                tried.add(source)
                if len(tried) > attempts:
                    return program
                if fails(candidate):
                    program = candidate
                    break
        else:
            return program


def _cost(program: Program) -> tuple[int, int, int]:
    computing = [step for step in program.main.walk() if not step.text.isidentifier()]
    odd = sum(text != _plain(variable) for variable, text in program.arguments.items())
    return len(computing), len(program.results), odd


def _candidates(program: Program) -> Iterator[Program]:
    """The boldest changes come first."""
    for step in program.steps:
        for result in step.results:
            yield dataclasses.replace(program, results=(result,))
    for result in program.results[1:]:
        yield dataclasses.replace(program, results=tuple(x for x in program.results if x != result))
    for step in program.steps:
        for function in step.functions:
            steps = program.steps[: program.steps.index(step)] + function.steps
            yield Program(program.arguments | _plainly(function.parameters), steps, function.results, program.x64)
    for step in reversed(program.steps):
        with contextlib.suppress(Exception):  # the CPU may refuse a part of a program too
            values = on_cpu(dataclasses.replace(program, results=step.results).pruned())
            yield _replaced(program, step, (), dict(zip(step.results, (literal(np.asarray(x)) for x in values))))
    known = [*program.arguments, *(x for step in program.main.walk() for x in _defined(step))]
    for step in program.main.walk():
        reads = [x for x in known if x.name in dataclasses.replace(step, functions=()).reads()]
        same = [next((x for x in reads if x.type == result.type), None) for result in step.results]
        if all(same):
            yield _replaced(program, step, [Step((new,), str(old)) for new, old in zip(step.results, same)], {})
        yield _replaced(program, step, (), _plainly(step.results))
    for variable in program.arguments:
        yield dataclasses.replace(program, arguments=program.arguments | _plainly([variable]))


def _defined(step: Step) -> list[Variable]:
    return [*step.results, *(x for function in step.functions for x in function.parameters)]


def _plain(variable: Variable) -> str:
    values = f"np.arange(1, {variable.size + 1}){' % 2' * (variable.dtype == 'bool')}"
    return f"np.array({values}, jnp.{variable.dtype}).reshape({variable.shape})"


def _plainly(variables: Iterable[Variable]) -> dict[Variable, str]:
    return {variable: _plain(variable) for variable in variables}


def _replaced(program: Program, old: Step, new: Iterable[Step], arguments: dict[Variable, str]) -> Program:
    """The program with other steps, or new arguments, in the place of one step at any depth."""

    def edited(function: Function) -> Function:
        steps: list[Step] = []
        for step in function.steps:
            steps += new if step is old else [dataclasses.replace(step, functions=tuple(map(edited, step.functions)))]
        return dataclasses.replace(function, steps=tuple(steps))

    return Program(program.arguments | arguments, edited(program.main).steps, program.results, program.x64)
