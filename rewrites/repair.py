"""Repairs a whole block for one plugin: element types, then rules, then the checks on finished loops and branches."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.rounding import showing_bits
from metalsafe.reasons import Reason
from metalsafe.rewrites.algorithms.geometry import is_unfit
from metalsafe.rewrites.carriers.carry import Carrier, Carry, instance
from metalsafe.rewrites.carriers.narrowing import Float64AsFloat32
from metalsafe.rewrites.carriers.order import CARRIERS
from metalsafe.rewrites.carriers.tolerances import warn_of_tolerances
from metalsafe.rewrites.profile import Profile
from metalsafe.rewrites.registry import Rule
from metalsafe.rewrites.rewriter import Firing, Rewriter


@dataclasses.dataclass(frozen=True)
class Repair:
    block: Block  # takes and gives the parts of the original's values
    carriers: Sequence[Carrier]  # in the order in which they split a value
    firings: Sequence[Firing]
    blocked: dict[Op, Reason]  # the original's operations that the GPU cannot take, and why

    @property
    def optional(self) -> set[Op]:
        return {firing.origin for firing in self.firings if firing.rule.optional}


def repair(block: Block, profile: Profile) -> Repair:
    firings: list[Firing] = []
    original, carriers = block, []
    dtypes = {value.dtype for value in block.values()}
    if profile.narrows:
        warn_of_tolerances(block)
    for rule, carrier in carriers_of(profile):
        if any(map(carrier.parts, dtypes)):
            carry = Carry(carrier)
            block = carry.run(block)
            firings += [Firing(rule, op) for op in carry.translated if rule]
            carriers.append(carrier)
            dtypes = {value.dtype for value in block.values()}
    block = Rewriter(profile, firings, showing_bits(original)).run(block)
    if any(op.blocks for op in block.ops):
        block = Rewriter(profile, firings, finishing=True).run(block)
    blocked: dict[Op, Reason] = {}
    unfit: list[Op] = []
    has_limits = any(defect.name in ("huge_array", "many_axes") for defect in profile.defects)
    for op in block.walk():
        if op.blocked and op.origin and op.origin not in blocked:
            if has_limits and _unfit_arrays(op):
                blocked[op.origin] = op.blocked
                unfit.append(op.origin)
                continue
            # The user knows the operation that they wrote, not the pieces that a rule made of it.
            own = profile.type_refusal(op.origin) if op.name != op.origin.name else None
            blocked[op.origin] = own or op.blocked
    _block_sharers(original, unfit, blocked)
    return Repair(block, carriers, firings, blocked)


def _block_sharers(block: Block, pending: list[Op], blocked: dict[Op, Reason]) -> None:
    """An array that is too large, or has too many axes, cannot pass between the devices, since the GPU could not read
    it. So the operations that share one with a blocked operation are blocked too.
    """
    sharers: dict[Value, list[Op]] = {}
    for op in block.walk() if pending else ():
        for value in _unfit_arrays(op):
            sharers.setdefault(value, []).append(op)
    while pending:
        op = pending.pop()
        for other in (other for value in _unfit_arrays(op) for other in sharers.pop(value, ())):
            if other not in blocked:
                blocked[other] = blocked[op]
                pending.append(other)


def _unfit_arrays(op: Op) -> list[Value]:
    inner = (value for block in op.blocks for value in (*block.inputs, *block.outputs))
    return [value for value in (*op.inputs, *op.outputs, *inner) if is_unfit(value)]


def carriers_of(profile: Profile) -> list[tuple[Rule | None, Carrier]]:
    """Those that are in use, each with its rule. Narrowing has none."""
    rules: dict[Any, Rule | None] = {rule.function: rule for rule in profile.carrier_rules()}
    if profile.narrows:
        rules[Float64AsFloat32] = None
    return [(rules[carrier], instance(carrier)) for carrier in CARRIERS if carrier in rules]


def part_dtypes(dtype: Any, carriers: Sequence[Carrier]) -> list[Any]:
    dtypes = [dtype]
    for carrier in carriers:
        dtypes = [np.dtype(part) for whole in dtypes for part in carrier.parts(whole) or [whole]]
    return dtypes
