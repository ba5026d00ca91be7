"""Applies the rules to a block, inside loops and branches too, and marks what the GPU still cannot take."""

import dataclasses
import functools
from collections.abc import Container, Hashable, Sequence
from typing import Any

import jax

from metalsafe.errors import RuleError
from metalsafe.ir import expansions
from metalsafe.ir.builder import Body
from metalsafe.ir.nodes import CALLBACKS, Block, Op, Value
from metalsafe.ir.passes import Pass, template
from metalsafe.ir.scans import scan_as_loop
from metalsafe.ir.tracing import is_wide
from metalsafe.reasons import Reason, Why
from metalsafe.rewrites.profile import Profile
from metalsafe.rewrites.registry import Defect, Match, Rule, own_operations

MAX_DEPTH = 60  # rules applied to the results of rules


@dataclasses.dataclass(frozen=True)
class Firing:
    rule: Rule
    origin: Op


class Rewriter(Pass):
    tracks_origins = True

    def __init__(
        self, profile: Profile, firings: list[Firing], showing_bits: Container[Op] = (), *, finishing: bool = False
    ) -> None:
        super().__init__()
        self._showing_bits = showing_bits
        self._profile, self._firings, self._finishing = profile, firings, finishing
        self._scopes: list[dict[Any, Any]] = []
        self._depth = 0
        self.keep_whole = own_operations()

    def visit(self, op: Op) -> Sequence[Value]:
        op.shows_bits = op.origin in self._showing_bits
        if op.site and op.site.pinned:
            op.blocked = Reason(Why.PINNED)
        elif op.name not in CALLBACKS and not op.blocked and (op.blocks or any(value.size for value in op.outputs)):
            lacks_type = not op.blocks and self._profile.type_refusal(op)
            for defect in self._profile.defects_of(op.name, self._finishing):
                if lacks_type and not defect.everywhere:
                    break  # no rule would make up for the type
                found = defect.name not in op.cured and self._profile.scope_of(defect)(op) and defect.condition(op)
                if found and (results := self._cure(op, defect, found)) is not None:
                    return results
                if op.blocked:
                    break
            kept = op.name in self.keep_whole and not expansions.is_native(op.primitive, self._profile.plugin.platform)
            if kept and not op.signature and (function := expansions.on_jax_values(op)):
                with self.replacing(op):  # the user's rule did not take it, so it is expanded after all
                    return self.call(function, *op.inputs)
        if not self._finishing and not op.blocked:
            op.blocked = self._profile.refusal(op)
        return scan_as_loop(self, op) if op.name == "scan" else super().visit(op)

    def _cure(self, op: Op, defect: Defect, found: Any) -> Sequence[Value] | None:
        for rule in defect.rules:
            if rule.name in self._profile.failed_rules:
                op.blocked = Reason.of(Why.CURE_FAILED, rule=rule.name)
                return None
            if (results := self._apply(rule, op, found if isinstance(found, Match) else Match())) is not None:
                assert op.origin is not None
                self._firings.append(Firing(rule, op.origin))
                return results
        if not defect.everywhere:
            op.blocked = self._profile.type_refusal(op) or self._profile.reason(Why.DEFECT, symptom=defect.symptom)
        return None

    def _apply(self, rule: Rule, op: Op, match: Match) -> Sequence[Value] | None:
        if self._depth >= MAX_DEPTH:
            raise RuleError(rule.name, f"is still rewriting {op.name} after {MAX_DEPTH} rounds")
        before, operands = op.cured, match.operands or op.inputs
        block = _replacement(rule, op, operands, match.facts, self.keep_whole) if rule.kind == "array" else None
        if rule.kind == "array" and block is None:
            return None
        op.cured = before if rule.again else before | {rule.defect.name}
        self._depth += block is not None
        try:
            with self.replacing(op):
                return self.splice(block, operands) if block else rule.function(self, op, **match.facts)
        finally:
            op.cured = before
            self._depth -= block is not None

    def block(self, inputs: list[Value], body: Body) -> Block:
        self._scopes.append({})
        try:
            return super().block(inputs, body)
        finally:
            self._scopes.pop()

    def remember(self, key: Hashable, item: Any) -> None:
        """Keeps something for a rule, for as long as the values that are made now stay in scope."""
        self._scopes[-1][key] = item

    def recall(self, key: Hashable) -> Any:
        return next((scope[key] for scope in reversed(self._scopes) if key in scope), None)

    def add(self, op: Op) -> list[Value]:
        """Merges equal operations, as the plugin will, so that the rules see which values are the same."""
        if op.blocks or op.blocked or op.effects or op.name == "optimization_barrier" or op.name in CALLBACKS:
            return super().add(op)
        key = (op.primitive, *op.inputs, *op.params.values())
        try:
            for scope in self._scopes:
                if key in scope:
                    return scope[key]
        except TypeError:  # a parameter that cannot be hashed
            return super().add(op)
        results = self._scopes[-1][key] = super().add(op)
        return results


def keywords_for(keywords: frozenset[str] | None, op: Op, facts: dict[str, Any]) -> dict[str, Any]:
    """What a rule's function asks for. One that takes any keyword gets the parameters and the facts."""
    given = op.params | facts
    if keywords is None:
        return given
    engine = {
        "original": functools.partial(op.primitive.bind, **op.params),
        "operation": op.name,
        "out": jax.ShapeDtypeStruct(*op.output.type),
    }
    return {name: item for name, item in ({"params": op.params} | given | engine).items() if name in keywords}


def _replacement(
    rule: Rule, op: Op, operands: Sequence[Value], facts: dict[str, Any], keep_whole: frozenset[str]
) -> Block | None:
    def function(*arrays: Any) -> Any:
        return rule.function(*arrays, **keywords_for(rule.keywords, op, facts))

    expected = tuple(value.type for value in op.outputs)
    key = (rule, op.primitive, *op.params.items(), *facts.items(), expected)
    x64 = any(is_wide(value.dtype) for value in (*operands, *op.outputs))
    try:
        block = template(function, [value.type for value in operands], key, x64=x64, keep_whole=keep_whole)
    except Exception as error:
        if not rule.defect.everywhere:
            raise
        raise RuleError(rule.name, f"failed on {op}: {error}") from error
    if block and tuple(value.type for value in block.outputs) != expected:
        raise RuleError(rule.name, f"gives {block.outputs} for {op}")
    return block
