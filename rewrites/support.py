"""As data: what each plugin supports, and which defects it has. docs/plugins.md gives the sources."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

import ml_dtypes

from metalsafe.compat.primitives import has_own_lowering
from metalsafe.ir.nodes import Op
from metalsafe.rewrites import when
from metalsafe.system import installation
from metalsafe.system.plugins import PLUGINS, Plugin

Condition = Callable[[Op], bool]
NOT_JAX_METAL = "Other plugins"  # the family of the rules whose defects jax-metal does not have


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def always(_: Op) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Gap:
    """Something that goes to the CPU. `symptom` completes a sentence that starts with the plugin's name."""

    operations: frozenset[str]
    symptom: str
    when: Condition = always


@dataclasses.dataclass(frozen=True)
class Support:
    """What a plugin can compute, from one release until the next that has an entry."""

    plugin: Plugin
    version: tuple[int, ...]
    dtypes: frozenset[str]  # that its programs can hold
    stored_dtypes: frozenset[str] = frozenset()  # others that its buffers can hold
    only: frozenset[str] | None = None  # the operations that it is trusted with; None for all but its gaps
    gaps: tuple[Gap, ...] = ()
    # Its defects that a rule cures, each with where it has them. None for all of jax-metal's, everywhere.
    defects: Mapping[str, Condition] | None = None
    unusable: str = ""  # why it is given no work at all, as a symptom


_COMMON = _names("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32")
_WITH_COMPLEX = _COMMON | {"complex64"}
_FLOAT8 = frozenset(name for name in dir(ml_dtypes) if name.startswith("float8_"))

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


def _everywhere(defects: str) -> dict[str, Condition]:
    return dict.fromkeys(defects.split(), always)


def _unusable(distribution: str, symptom: str) -> Support:
    return Support(PLUGINS[distribution], (0, 0, 0), _COMMON, defects={}, unusable=symptom)


_SCATTERS = _names("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
_SMALL_TYPES = _everywhere("no_float8 no_small_integers")
_EVERY_PLUGIN = (
    Gap(_names("rng_uniform rng_bit_generator"), "does not give the CPU's random bits"),
    Gap(_names("ffi_call"), "cannot call foreign code"),
)
_NO_PIVOTS = Gap(_names("tridiagonal_solve"), "solves a complex system without exchanging rows", when.is_complex)
_MLX_POLES = Gap(
    _names("log log1p pow logistic sin cos sinh cosh tanh asin acos atan asinh acosh atanh"),
    "differs from the CPU in complex functions of infinities and NaNs",
    when.is_complex,
)
# What Apple's framework gets wrong for every program that uses it, and not only for jax-metal.
_MPSGRAPH = _everywhere("""
    extremum_drops_nan clamp_drops_nan reduction_drops_nan argmax_misses_nan number_from_nan subnormals_flushed
    total_order_ignored sort_by_several_keys sort_drops_comparator sort_of_major_axis top_k_unreliable
    gather_not_clamped scatter_not_dropped crowded_scatter long_sum batched_half_product
    large_pad_of_many_axes pad_of_many_rows many_axes many_axes_carried huge_array
""") | dict.fromkeys(["pooling_drops_nan", "pooling_by_running_sum"], when.of_floats)

_JAX_MPS_GAPS = (
    *_EVERY_PLUGIN,
    _MLX_POLES,
    _NO_PIVOTS,
    Gap(_names("eig"), "has no eigenvalue solver for general matrices"),
    Gap(_names("geqrf householder_product"), "has QR only as a whole, and no Householder reflectors"),
    Gap(_names("qr"), "has no QR with pivoting", lambda op: op.params.get("pivoting", False)),
    Gap(_names("qr"), "fills the further columns of a complete Q with zeros", when.is_complete_and_tall),
    Gap(_names("eigh svd"), "takes no `subset_by_index` or `algorithm`", when.has_options),
    Gap(_names("cholesky triangular_solve"), "does not show a failure as the CPU does", when.is_complex),
    Gap(
        _names("sort"), "sorts complex numbers by one key", lambda op: op.params["num_keys"] > 1 and when.is_complex(op)
    ),
    Gap(_names("scatter-min scatter-max"), "has no such scatter of complex numbers", when.is_complex),
    Gap(_names("rem"), "loses the digits of a remainder of floats", when.has_inexact_quotient),
    Gap(_names("round"), "rounds some numbers up that are below a half", lambda op: op.params["rounding_method"] == 0),
    Gap(
        _names("dot_general conv_general_dilated mps.sdpa mps.sdpa_bwd mps.sdpa_causal mps.sdpa_causal_bwd"),
        "had started before metalsafe was imported, and so may round float32 products to 11 bits",
        when.rounds_to_tf32,
    ),
)
_JAX_MPS_DEFECTS = {
    **_SMALL_TYPES,
    **_everywhere("scatter_with_body custom_reduction bitwise_reduction custom_window pooling_tangent"),
    **_everywhere("scatter_spills integer_dot product_of_mixed_types no_cholesky argmax_misses_nan"),
    **_everywhere("total_order_ignored arithmetic_shift_of_unsigned complex_by_product subnormals_flushed"),
    **_everywhere("division_rounds_integers tridiagonal_without_pivots"),
    "approximate_top_k": when.approximates,
    "cumulative_lowering": when.compares_floats,
    "no_triangular_solve": lambda op: not op.params["unit_diagonal"],
    "number_from_nan": lambda op: op.name == "sign",
    "top_k_unreliable": when.may_hold_nan,
}

SUPPORT = (
    Support(PLUGINS["jax-metal"], (0, 1, 1), _COMMON, _names("float64"), only=_JAX_METAL_OPERATIONS),
    Support(
        PLUGINS["jax-mps"],
        (0, 10, 11),
        _WITH_COMPLEX,
        gaps=_JAX_MPS_GAPS,
        defects=_JAX_MPS_DEFECTS | _everywhere("scatter_reads_reversed"),
    ),
    Support(
        PLUGINS["jax-mps"],
        (0, 10, 0),
        _WITH_COMPLEX,
        gaps=_JAX_MPS_GAPS,
        defects=_JAX_MPS_DEFECTS | _everywhere("reversal_misread sort_by_several_keys"),
    ),
    _unusable("jax-mps", "is not used before release 0.10, whose wrong values are not listed. Upgrade it"),
    Support(
        PLUGINS["applejax"],
        (0, 9, 7),
        _WITH_COMPLEX,
        gaps=(
            *_EVERY_PLUGIN,
            _NO_PIVOTS,
            Gap(_names("sort"), "crashes on a complex sort", when.is_complex),
            Gap(_names("conv_general_dilated"), "has no complex convolution", when.is_complex),
            Gap(_names("conv_general_dilated"), "miscomputes a convolution of this size", when.is_large_convolution),
            Gap(
                _names("cholesky geqrf householder_product svd eigh eig schur"),
                "cannot factorize a matrix inside a loop or a cond",
                lambda op: op.in_loop or op.in_branch,
            ),
            Gap(
                _names("cholesky triangular_solve lu"),
                "has it only for float32",
                lambda op: op.inputs[0].dtype.name != "float32",
            ),
            Gap(_names("eigh"), "ignores which triangle `eigh` is to read", lambda op: not op.params["lower"]),
        ),
        defects={
            **_SMALL_TYPES,
            **_MPSGRAPH,
            **_everywhere("reads_empty_array integer_dot product_of_mixed_types tridiagonal_without_pivots"),
            "interior_pad": lambda op: op.output.size >= 65_536,  # the rules for large pads take only edges
            "cumulative_lowering": when.compares_floats,
            # JAX's generic LU scatters with an empty array of indices.
            "no_general_lu": lambda op: not has_own_lowering(op.primitive, "mps"),
        },
    ),
    _unusable(
        "jax-metallib", "is not used, since it rounds large products to float16, and its other faults are not known"
    ),
    Support(
        PLUGINS["metaljax"],
        (0, 11, 8),
        _WITH_COMPLEX | _FLOAT8 | {"int4", "uint4"},
        gaps=(*_EVERY_PLUGIN, _MLX_POLES),
        defects=_everywhere("subnormals_flushed"),
    ),
    _unusable("metaljax", "is not used before release 0.11.8, which corrected its scans, shifts and `rem`. Upgrade it"),
    Support(
        PLUGINS["jax-graft"],
        (0, 0, 4),
        _WITH_COMPLEX | _FLOAT8,
        _names("float64 complex128"),
        gaps=(
            *_EVERY_PLUGIN,
            Gap(_SCATTERS, "has no combining scatter of 64-bit elements", when.combines_wide_elements),
            Gap(_names("fft"), "has no FFT of this length", lambda op: max(op.params["fft_lengths"]) >= 1 << 23),
            _NO_PIVOTS,
        ),
        defects={
            **_everywhere("no_small_integers dot_algorithm round_trip_removed"),
            "product_of_mixed_types": when.is_mixed_dot,
            "no_mulhi": lambda op: op.output.dtype.itemsize == 8,
            "subnormals_flushed": lambda op: op.name == "convert_element_type",
        },
    ),
)


@functools.cache
def support_for(platform: str) -> Support:
    """The installed distribution's entry. With none installed, as on a stand-in, the platform's first."""
    candidates = [entry for entry in SUPPORT if entry.plugin.platform == platform]
    for plugin in dict.fromkeys(entry.plugin for entry in candidates):
        if version := installation.installed(plugin.distribution):
            return nearest([entry for entry in candidates if entry.plugin is plugin], version)
    return candidates[0]


def nearest(entries: Iterable[Support], version: str) -> Support:
    """The latest that is not after this version, since gaps close with time, or else the earliest."""
    ordered, release = sorted(entries, key=lambda entry: entry.version), installation.release(version)
    return next((entry for entry in reversed(ordered) if entry.version <= release), ordered[0])
