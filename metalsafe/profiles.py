"""Profiles: as data, what each plugin supports and which defects it has."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from metalsafe import installation, jax_private
from metalsafe.ir import CALLBACKS, Op
from metalsafe.rewrites.registry import ANY, DEFECTS, Defect, Rule


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMON_TYPES = _names("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32")

# What jax-metal 0.1.1 is known to compute right, wherever none of its defects applies.
_JAX_METAL_OPERATIONS = _names("""
    while scan cond optimization_barrier
    abs neg sign floor ceil round is_finite add sub mul div rem pow integer_pow max min clamp nextafter
    sqrt rsqrt exp exp2 expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    erf erfc erf_inv lgamma digamma polygamma zeta bessel_i1e
    not and or xor shift_left shift_right_logical shift_right_arithmetic eq ne lt le gt ge eq_to lt_to le_to
    select_n convert_element_type bitcast_convert_type
    iota broadcast_in_dim reshape squeeze transpose rev slice concatenate pad
    dynamic_slice dynamic_update_slice gather scatter scatter-add scatter-mul scatter-min scatter-max
    reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or argmax argmin sort top_k
    reduce_window_sum reduce_window_max select_and_scatter_add dot_general conv_general_dilated threefry2x32
""")


@dataclasses.dataclass(frozen=True)
class Plugin:
    distribution: str
    version: tuple[int, ...]
    platform: str
    dtypes: frozenset[str]  # that its programs can hold
    stored_dtypes: frozenset[str] = frozenset()  # others that its buffers can hold
    only: frozenset[str] | None = None  # the operations that it is trusted with; None for all but `avoid`
    avoid: frozenset[str] = frozenset()
    avoid_in_loops: frozenset[str] = frozenset()
    avoid_on_complex: frozenset[str] = frozenset()
    defects: frozenset[str] | None = frozenset()  # None for all that are declared
    hides_uint64: bool = False  # whether uint64 must be passed as int64
    donates: bool = True


PLUGINS = [
    Plugin(
        "jax-metal",
        (0, 1, 1),
        "METAL",
        _COMMON_TYPES,
        stored_dtypes=_names("float64"),
        only=_JAX_METAL_OPERATIONS,
        defects=None,
        hides_uint64=True,
        donates=False,
    ),
]


@functools.cache
def plugin_for(platform: str) -> Plugin:
    """The profile of the installed distribution that is nearest to its version, or else the platform's first."""
    candidates = [plugin for plugin in PLUGINS if plugin.platform == platform]
    for distribution in dict.fromkeys(plugin.distribution for plugin in candidates):
        if version := installation.installed(distribution):
            return nearest([plugin for plugin in candidates if plugin.distribution == distribution], version)
    return candidates[0]


def nearest(plugins: Iterable[Plugin], version: str) -> Plugin:
    """The latest that is not after this version, since gaps close with time, or else the earliest."""
    numbers = tuple(int(part) for part in version.split(".")[:3] if part.isdigit())
    ordered = sorted(plugins, key=lambda plugin: plugin.version)
    return next((plugin for plugin in reversed(ordered) if plugin.version <= numbers), ordered[0])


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
        if op.effects or op.signature or not jax_private.has_lowering(op.primitive, data.platform):
            return f"JAX cannot lower it for {self.plugin}"
        if data.only is not None and op.name not in data.only and op.name not in self._accepted:
            return f"{self.plugin} is not known to compute it right"
        on_complex = op.name in data.avoid_on_complex and any(value.dtype.kind == "c" for value in op.inputs)
        if op.name in data.avoid or on_complex or (op.in_loop and op.name in data.avoid_in_loops):
            return f"{self.plugin} does not support it" + " on complex numbers" * on_complex
        return None


@functools.cache
def _name(dtype: Any) -> str:
    return dtype.name  # NumPy works this out anew each time
