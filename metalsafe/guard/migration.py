"""Reads the verdicts, suspects and choices that version 0.1 stored. It is loaded only where there are some.

Its fingerprints leave out constants, and cover the program as it repaired it, so a new rule gives a program a new one.
"""

from collections.abc import Iterator
from typing import Any

from metalsafe.backend import findings
from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.target import Target
from metalsafe.guard.signals import Ending
from metalsafe.ir.digest import digest
from metalsafe.ir.nodes import Block
from metalsafe.rewrites.profile import Profile
from metalsafe.rewrites.registry import switched_off
from metalsafe.rewrites.repair import repair
from metalsafe.rewrites.rules.library import RULES
from metalsafe.system.store import Store

Fields = dict[str, Any]  # of a record of today
# The rules of the two builds of version 0.1.
_FIRST_RULES = """
    accumulate_by_shifts acosh_by_log1p append_unused_rows apply_in_rounds asinh_by_log1p atanh_by_log1p
    barrier_before_any barrier_before_bfloat16_comparison barrier_before_comparison barrier_before_division
    barrier_before_dot barrier_before_gather barrier_before_half barrier_before_pooling_gradient
    barrier_before_scatter barrier_on_branch_results barrier_on_reversed_kernel barrier_per_operand
    batch_groups_as_features bfloat16_signs_on_bits bit_generator_in_arithmetic branch_on_nan_in_pooling
    cast_before_product cbrt_by_newton cholesky_by_panels clamp_as_max_and_min clamp_indices clamp_scatter_indices
    clamp_starts clz_by_smearing compare_bits compensate_log1p complex_as_pairs composite_as_formula
    concatenate_computed_fill concatenate_edges convolve_by_kernel_rows convolve_in_standard_layout
    convolve_with_unit_axis count_bits_in_parallel counters_in_32_bits dot_as_multiply dot_in_float32 dot_of_bytes
    dot_per_group exact_top_k expm1_by_series extremum_by_select find_first_nan float8_in_float32
    fma_by_exact_product fold_bits fold_elementwise fold_shifted_slices gather_half_bits gather_integer_bits
    guard_division hide_shift_amount interleave_fill iota_from_rows_and_columns keep_nan_in_pooling
    keep_nan_in_reduction leave_out_empty_operands log2_by_log log_of_mask_as_where lu_by_panels mask_through_int32
    merge_contractions move_dropped_windows_out mulhi_by_half_words negative_shift_as_full pad_before_convolution
    partial_row_as_gather pass_nan_through pool_above_minus_infinity pool_by_slices pool_four_axes
    pooling_gradient_on_four_axes product_in_one_type qr_by_reflections read_every_carry reduce_at_low_rank
    reduce_precision_on_bits reshape_bytes_as_int32 round_bfloat16_on_bits rows_as_gather saturate_cast
    scan_by_index scatter_add_negated scatter_to_selected scatter_to_winners select_fill_value select_from_slices
    shift_as_signed sinh_by_series slice_before_pad small_integers_in_bytes solve_by_substitution
    sort_by_canonical_key sort_integers_as_bits sort_once_per_key special_function_in_the_open stack_bools_as_int32
    static_slice sum_in_float32 tanh_by_fraction threefry_in_the_open top_k_by_sort transpose_before_broadcast
    tridiagonal_with_pivots update_as_row use_the_only_accuracy vector_product_in_float32 write_bools_as_int32
"""
_SECOND_RULES = f"""{_FIRST_RULES}
    batched_product_in_float32 carry_flat compete_digit_by_digit compete_in_float32 concatenate_large_edges
    concatenate_to_many_rows convolve_in_frames filter_as_channels merge_axes product_with_batch_axes set_integer_bits
    sort_as_vector sort_three_axes split_channels spread_over_copies start_from_data sum_each_window sum_in_runs
    sum_over_batches sum_short_chains widen_values work_in_pieces
"""


def fields_for(code: GpuCode, store: Store) -> Fields:
    """What is stored against a program. A pass is not carried over, since that comparison let gross errors through."""
    operations, found = [op.name for op in code.block.walk()], Fields()
    for name in dict.fromkeys(digest(block, operations) for block in _repairs(code, store)):
        found = (store.read("programs", name, verdict) or {}) | found
        if suspect := store.read("suspects", name, suspicion):
            found |= suspect
            store.remove("suspects", name)  # it is owed one trial, and not one for each set of constants
    return found


def device_for(block: Block, target: Target, store: Store) -> str | None:
    """The way to run a whole program that was timed as the fastest."""
    for returns_to_gpu in (False, True):
        name = digest(block, [repr(target.machine), f"{target.settings.float64} {returns_to_gpu}"])
        if len(seconds := store.read("choices", name, times) or {}) > 1:
            return min(seconds, key=seconds.__getitem__)
    return None


def verdict(stored: dict[str, Any]) -> Fields:
    faults = {index: fault["reason"] for fault in stored["faults"] for index in fault["operations"]}
    valid = all(type(index) is int and index >= 0 and isinstance(reason, str) for index, reason in faults.items())
    if not valid or stored["died"] not in (None, "compile", "run"):
        raise ValueError("a program's record is malformed")
    fields = {"faults": faults, "died": stored["died"], "cleared": stored.get("cleared") is True}
    return {name: value for name, value in fields.items() if value}


def suspicion(stored: dict[str, Any]) -> Fields:
    if stored["activity"] not in ("compile", "run"):
        raise ValueError("a suspect's record is malformed")
    return {"activity": stored["activity"], "ending": Ending(stored["ending"]).value}


def times(stored: dict[str, Any]) -> dict[str, float]:
    return {side: float(figure) for side, figure in dict(stored["seconds"]).items()}


def _repairs(code: GpuCode, store: Store) -> Iterator[Block]:
    yield code.repair.block
    if not code.repair.firings:
        return
    yield code.block  # if a rule has widened since, there may have been no repair
    for rules in (_SECOND_RULES, _FIRST_RULES):
        its_defects = {RULES[name].defect.name for name in RULES.keys() & rules.split()}
        newer = frozenset(name for name, rule in RULES.items() if rule.defect.name not in its_defects)
        if any(firing.rule.name in newer for firing in code.repair.firings):
            now, found = code.target.profile, findings.load(store)
            profile = Profile(
                now.support,
                now.macos,
                chip=now.chip,
                disabled_rules=newer | switched_off(code.target.settings.disable),
                failed_rules=found.failed_rules,
                seen_defects=found.defects,
                narrows=now.narrows,
            )
            yield repair(code.block, profile).block
