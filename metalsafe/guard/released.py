"""Finds what the first release stored against a program that is repaired in another way today.

A fingerprint covers the repaired program, so a new rule gives the same program of the user's a new one.
"""

from collections.abc import Iterator

from metalsafe.backend import findings
from metalsafe.backend.lowering import GpuCode
from metalsafe.guard import suspicions, verdicts
from metalsafe.guard.verdicts import Verdict
from metalsafe.ir.nodes import Block
from metalsafe.rewrites.profile import Profile
from metalsafe.rewrites.registry import switched_off
from metalsafe.rewrites.repair import repair
from metalsafe.rewrites.rules.library import RULES
from metalsafe.system.store import Store

_ITS_RULES = """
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


def verdict_against(code: GpuCode, store: Store) -> Verdict | None:
    """A suspicion, which a mark of that release may have raised, is carried over to today's fingerprint."""
    if not code.repair.firings or not (store.holds("programs") or store.holds("suspects")):
        return None
    today = verdicts.fingerprint(code)
    for earlier in {verdicts.fingerprint_of(code.block, block) for block in _earlier_repairs(code, store)} - {today}:
        suspicions.move(store, earlier, today)
        verdict = verdicts.load(store, earlier)
        if verdict and verdict.cleared is None and (verdict.faults or verdict.died):
            return verdict
    return None


def _earlier_repairs(code: GpuCode, store: Store) -> Iterator[Block]:
    yield code.block  # if a rule has widened since, there may have been no repair
    its_defects = {RULES[name].defect.name for name in RULES.keys() & _ITS_RULES.split()}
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
