"""Answers the engine's questions about one plugin on this machine."""

import functools
from typing import Any

from metalsafe import jax_private
from metalsafe.ir import CALLBACKS, Op
from metalsafe.plugins import Condition, Plugin, always
from metalsafe.rewrites.registry import ANY, DEFECTS, Defect, Rule

# JAX's generic lowering of these fails, or is an iteration that no GPU should run.
_NEED_OWN_LOWERING = frozenset({"eig", "eigh", "svd", "schur", "hessenberg", "tridiagonal", "geqp3"})


class Profile:
    """One plugin on one macOS, with the user's choices and what the selftest found."""

    def __init__(
        self,
        data: Plugin,
        macos: int | None = None,
        *,
        disabled_rules: frozenset[str] = frozenset(),
        failed_rules: frozenset[str] = frozenset(),
        seen_defects: frozenset[str] = frozenset(),
        narrows: bool = False,
    ) -> None:
        self.data, self.plugin, self.macos = data, data.distribution, macos
        self.failed_rules, self.narrows = failed_rules, narrows
        # The user's own come first, so that they can replace a built-in rule.
        defects = sorted(DEFECTS.values(), key=lambda defect: not defect.everywhere)
        self.defects = [defect for defect in defects if defect.name in seen_defects or self._has(defect)]
        self._active = [d for d in self.defects if not any(rule.name in disabled_rules for rule in d.rules)]
        self._scopes = {name: scope for name, scope in (data.defects or {}).items() if name not in seen_defects}
        self.defects_of = functools.cache(self._defects_of)
        self._accepted = {name for d in self.defects if d not in self._active for name in d.operations}

    def _has(self, defect: Defect) -> bool:
        if defect.everywhere:
            return True
        listed = self.data.defects is None or defect.name in self.data.defects
        return listed and not (defect.until_macos and self.macos and self.macos >= defect.until_macos)

    def _defects_of(self, operation: str, finishing: bool) -> list[Defect]:
        def kinds(defect: Defect) -> set[str]:
            return {rule.kind for rule in defect.rules}

        found = [d for d in self._active if operation in d.operations or ANY in d.operations]
        found.sort(key=lambda defect: not (defect.everywhere or ANY in defect.operations))
        return [d for d in found if "carrier" not in kinds(d) and ("finish" in kinds(d)) == finishing]

    def scope_of(self, defect: Defect) -> Condition:
        """Where this plugin has a defect that it shares with jax-metal."""
        return self._scopes.get(defect.name, always)

    def carrier_rules(self) -> list[Rule]:
        rules = (rule for defect in self._active for rule in defect.rules)
        return [rule for rule in rules if rule.kind == "carrier" and rule.name not in self.failed_rules]

    def holds(self, dtype: Any) -> bool:
        return _name(dtype) in self.data.dtypes

    def type_refusal(self, op: Op) -> str | None:
        for value in (*op.inputs, *op.outputs):
            if _name(value.dtype) not in self.data.dtypes:
                return f"{self.plugin} has no {value.dtype.name}"
        return None

    def refusal(self, op: Op) -> str | None:
        """Why the plugin cannot be given this operation at all."""
        data = self.data
        if op.name in CALLBACKS:
            return None
        if reason := self.type_refusal(op):
            return reason
        if op.blocks:
            return None
        lowers = jax_private.has_own_lowering if op.name in _NEED_OWN_LOWERING else jax_private.has_lowering
        if op.effects or op.signature or not lowers(op.primitive, data.platform):
            return f"JAX cannot lower it for {self.plugin}"
        if data.only is not None and op.name not in data.only and op.name not in self._accepted:
            return f"{self.plugin} is not known to compute it right"
        gap = next((gap for gap in data.gaps if op.name in gap.operations and gap.when(op)), None)
        return f"{self.plugin} {gap.symptom}" if gap else None


@functools.cache
def _name(dtype: Any) -> str:
    return dtype.name  # NumPy works this out anew each time
