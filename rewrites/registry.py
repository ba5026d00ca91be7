"""Defects and rules.

A defect is a named condition on an operation, with its evidence. A rule is an equivalence, true on any backend,
that avoids one defect. An operation that has a defect and no rule that accepts it runs on the CPU.
"""

import dataclasses
import difflib
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from metalsafe import changes
from metalsafe.compat.primitives import primitive_names
from metalsafe.ir.nodes import Op, Value

F = TypeVar("F", bound=Callable[..., Any])
Evidence = Literal["mac", "compiler", "none"]
# array: an array function. structure: a function of the pass and the operation, for loops and branches.
# finish: the same, on the program after all other rules. carrier: a `Carrier` class, for an element type.
Kind = Literal["array", "structure", "finish", "carrier"]
Release = tuple[int, ...]  # of macOS: (15,) or (15, 2)
ANY = "*"  # as the name of an operation: all of them


class Match:
    """What a defect's condition can return in place of True: other operands for the rule, and facts for it.

    The facts are passed as keyword arguments, and must be hashable.
    """

    def __init__(self, *operands: Value, **facts: Any) -> None:
        self.operands, self.facts = operands, facts


class Example:
    """A function and its arguments. A large argument is given as a function that makes it, so that importing is quick.

    `memory` is the bytes that the example may take on a GPU, if that is much.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any, x64: bool = False, memory: int = 0) -> None:
        self.function, self._arguments, self.x64, self.memory = function, arguments, x64, memory

    @property
    def arguments(self) -> tuple[Any, ...]:
        return tuple(argument() if callable(argument) else argument for argument in self._arguments)


@dataclasses.dataclass(frozen=True)
class Macs:
    """The Macs that have a defect. Each range has its first member and lacks its `until`. A chip is 2 for M2."""

    since_macos: Release = ()
    until_macos: Release | None = None
    since_chip: int = 0
    until_chip: int | None = None

    def include(self, macos: Release | None, chip: int | None) -> bool:
        """What is unknown may be in the range."""
        early = (macos and macos < self.since_macos) or (chip and chip < self.since_chip)
        late = macos and self.until_macos and macos >= self.until_macos
        return not (early or late or (chip and self.until_chip and chip >= self.until_chip))


EVERY_MAC = Macs()


@dataclasses.dataclass(eq=False)
class Defect:
    name: str
    operations: tuple[str, ...]
    condition: Callable[[Op], Any]
    symptom: str  # completes "jax-metal ...", and is the reason that the user reads after a fallback
    source: str
    macs: Macs = EVERY_MAC
    modelled: bool = True  # whether the emulator shows it
    everywhere: bool = False  # the user's own, which every plugin is taken to have
    rules: list["Rule"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Rule:
    name: str
    function: Callable[..., Any]
    defect: Defect
    kind: Kind
    evidence: Evidence
    family: str  # the heading that it is listed under; empty for the user's own
    group: str | None
    optional: bool
    again: bool
    example: Example | None
    near_miss: Example | None
    keywords: frozenset[str] | None  # those that the function takes; None if it takes any

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "").partition("\n\n")[0].split())


DEFECTS: dict[str, Defect] = {}
RULES: dict[str, Rule] = {}
_lock = threading.Lock()


def defect(
    *operations: str, symptom: str, source: str, macs: Macs = EVERY_MAC, modelled: bool = True
) -> Callable[[Callable[[Op], Any]], Defect]:
    """Declares a defect of jax-metal. The function says whether an operation has it, with a bool or a `Match`."""

    def register(condition: Callable[[Op], Any]) -> Defect:
        if (known := DEFECTS.get(condition.__name__)) and not _is_repeat(known.condition, condition):
            raise ValueError(f"there is already a defect named {condition.__name__}")
        found = Defect(condition.__name__, operations, condition, symptom, source, macs, modelled)
        DEFECTS[found.name] = found
        return found

    return register


def rule(
    target: Any,
    *,
    when: Callable[[Op], Any] | None = None,
    name: str | None = None,
    group: str | None = None,
    kind: Kind = "array",
    evidence: Evidence = "none",
    optional: bool = False,
    again: bool = False,
    example: Example | None = None,
    near_miss: Example | None = None,
    family: str = "",
) -> Callable[[F], F]:
    """Replaces an operation on the GPU by an equal array function.

        @metalsafe.rule("tan", when=lambda op: op.inputs[0].dtype == np.float16)
        def tan_as_ratio(x):
            return jnp.sin(x) / jnp.cos(x)

    `target` is a primitive, its name, or several of them. The function gets the operands, and by keyword whichever
    of these it names: the primitive's parameters; `original`, the operation as a function of its operands;
    `operation`, its name; and `out`, the shape and dtype of its first result. It can decline by returning
    NotImplemented. It is not applied to the operations that it makes, unless `again` is set.
    An `optional` rule is a choice, which the cost model may turn down for the CPU.
    """

    def register(function: F) -> F:
        if not callable(function):
            raise TypeError(f"a rule must be a function, not {type(function).__name__}")
        title = name or getattr(function, "__name__", "")
        if not title.isidentifier():
            raise ValueError(f"a rule needs a name such as tan_as_ratio, not {title!r}: pass name=")
        with _lock:
            if title in RULES and not (family and _is_repeat(RULES[title].function, function)):
                raise ValueError(f"there is already a rule named {title}")
            cured = target if isinstance(target, Defect) else _own_defect(title, target, when)
            traits = kind, evidence, family, group, optional, again
            new = Rule(title, function, cured, *traits, example, near_miss, _keywords(function))
            RULES[title] = new
            cured.rules = list({each.name: each for each in (*cured.rules, new)}.values())
        if cured.everywhere:
            changes.announce()
        return function

    if not isinstance(target, Defect):
        _operation_names(target)  # a bare @rule fails here, where the mistake is
    return register


def _is_repeat(known: Callable[..., Any], new: Callable[..., Any]) -> bool:
    """Python runs a module again if Ctrl-C has cut its import short."""
    return known.__module__ == new.__module__


def rules_of(family: str) -> Callable[..., Callable[[F], F]]:
    """The decorator `rule` for a file of built-in rules."""
    return functools.partial(rule, family=family)


def _operation_names(target: Any) -> tuple[str, ...]:
    targets = target if isinstance(target, Sequence) and not isinstance(target, str) else [target]
    names = tuple(item if isinstance(item, str) else getattr(item, "name", None) for item in targets)
    if not names or not all(isinstance(item, str) for item in names):
        raise TypeError(f'a rule needs the primitive that it replaces, as in @metalsafe.rule("tan"), not {target!r}')
    known = primitive_names()
    for unknown in (item for item in targets if isinstance(item, str) and item not in known):
        guesses = "".join(f" Did you mean {guess!r}?" for guess in difflib.get_close_matches(unknown, known, 1))
        raise ValueError(f"JAX has no primitive named {unknown!r}.{guesses} Pass a library's own as the object.")
    return names  # type: ignore[return-value]


def _own_defect(name: str, target: Any, when: Callable[[Op], Any] | None) -> Defect:
    found = Defect(f"own:{name}", _operation_names(target), when or bool, "", "your own code", everywhere=True)
    DEFECTS[found.name] = found
    return found


def own_operations() -> frozenset[str]:
    """The operations that the user has a rule for, which the reader must leave whole."""
    return frozenset(name for found in list(DEFECTS.values()) if found.everywhere for name in found.operations)


def _keywords(function: Callable[..., Any]) -> frozenset[str] | None:
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return frozenset(parameter.name for parameter in parameters)


def switched_off(names: frozenset[str]) -> frozenset[str]:
    """The rules that these names of rules and groups stand for."""
    known = list(RULES.values())
    spellings = {rule: {_plain(rule.name), _plain(rule.group or rule.name)} for rule in known}
    wanted = {_plain(name) for name in names}
    if unknown := [name for name in names if not any(_plain(name) in spelled for spelled in spellings.values())]:
        groups = sorted({rule.group for rule in known if rule.group})
        raise ValueError(
            f"cannot disable {', '.join(sorted(unknown))}: no rule or group has that name. "
            f"The groups are {', '.join(groups)}. The rules are {', '.join(sorted(RULES))}."
        )
    return frozenset(rule.name for rule in known if spellings[rule] & wanted)


def _plain(name: str) -> str:
    return name.lower().replace("-", "_")
