"""Answers the engine's questions about one plugin on this machine."""

import functools
from typing import Any

from metalsafe.compat.primitives import has_lowering, has_own_lowering
from metalsafe.ir.exports import shuns_cpu
from metalsafe.ir.nodes import CALLBACKS, Op
from metalsafe.reasons import Reason, Why
from metalsafe.rewrites.registry import ANY, DEFECTS, Defect, Release, Rule
from metalsafe.rewrites.support import NOT_JAX_METAL, Condition, Support, always

# JAX's generic lowering of these fails, or is an iteration that no GPU should run.
_NEED_OWN_LOWERING = frozenset({"eig", "eigh", "svd", "schur", "hessenberg", "tridiagonal", "geqp3"})


class Profile:
    """One plugin on one Mac, with the user's choices and what the selftest found.

    A macOS or a chip that is not known has every defect, and a major version alone those of its first release.
    """

    def __init__(
        self,
        support: Support,
        macos: int | Release | None = None,
        *,
        chip: int | None = None,
        disabled_rules: frozenset[str] = frozenset(),
        failed_rules: frozenset[str] = frozenset(),
        seen_defects: frozenset[str] = frozenset(),
        narrows: bool = False,
    ) -> None:
        self.support, self.plugin = support, support.plugin
        self.macos, self.chip = (macos,) if isinstance(macos, int) else macos, chip
        self.failed_rules, self.narrows = failed_rules, narrows
        # The user's own come first, so that they can replace a built-in rule.
        defects = sorted(DEFECTS.values(), key=lambda defect: not defect.everywhere)
        self.defects = [defect for defect in defects if defect.name in seen_defects or self._has(defect)]
        self._active = [d for d in self.defects if not any(rule.name in disabled_rules for rule in d.rules)]
        self._scopes = {name: scope for name, scope in (support.defects or {}).items() if name not in seen_defects}
        self.defects_of = functools.cache(self._defects_of)
        self._accepted = {name for d in self.defects if d not in self._active for name in d.operations}

    def _has(self, defect: Defect) -> bool:
        if defect.everywhere:
            return True
        if self.support.defects is None:
            listed = all(rule.family != NOT_JAX_METAL for rule in defect.rules)
        else:
            listed = defect.name in self.support.defects
        return listed and defect.macs.include(self.macos, self.chip)

    def _defects_of(self, operation: str, finishing: bool) -> list[Defect]:
        def kinds(defect: Defect) -> set[str]:
            return {rule.kind for rule in defect.rules}

        found = [d for d in self._active if operation in d.operations or ANY in d.operations]
        found.sort(key=lambda defect: not (defect.everywhere or ANY in defect.operations))
        return [d for d in found if "carrier" not in kinds(d) and ("finish" in kinds(d)) == finishing]

    def scope_of(self, defect: Defect) -> Condition:
        """Where this plugin has a defect."""
        return self._scopes.get(defect.name, always)

    def carrier_rules(self) -> list[Rule]:
        rules = (rule for defect in self._active for rule in defect.rules)
        return [rule for rule in rules if rule.kind == "carrier" and rule.name not in self.failed_rules]

    def holds(self, dtype: Any) -> bool:
        return _name(dtype) in self.support.dtypes

    def reason(self, why: Why, **facts: Any) -> Reason:
        return Reason.of(why, plugin=self.plugin.distribution, **facts)

    def type_refusal(self, op: Op) -> Reason | None:
        for value in (*op.inputs, *op.outputs):
            if _name(value.dtype) not in self.support.dtypes:
                return self.reason(Why.NO_TYPE, dtype=value.dtype.name)
        return None

    def refusal(self, op: Op) -> Reason | None:
        """Why the plugin cannot be given this operation at all."""
        support = self.support
        if op.name in CALLBACKS or shuns_cpu(op):
            return None
        if support.unusable:
            return self.reason(Why.DEFECT, symptom=support.unusable)
        if op.name == "call_exported":  # no rule can look inside
            return self.reason(Why.UNTRUSTED)
        if reason := self.type_refusal(op):
            return reason
        if op.blocks:
            return None
        lowers = has_own_lowering if op.name in _NEED_OWN_LOWERING else has_lowering
        if op.effects or op.signature or not lowers(op.primitive, self.plugin.platform):
            return self.reason(Why.NO_LOWERING)
        if support.only is not None and op.name not in support.only and op.name not in self._accepted:
            return self.reason(Why.UNTRUSTED)
        gap = next((gap for gap in support.gaps if op.name in gap.operations and gap.when(op)), None)
        return self.reason(Why.DEFECT, symptom=gap.symptom) if gap else None


@functools.cache
def _name(dtype: Any) -> str:
    return dtype.name  # NumPy works this out anew each time
