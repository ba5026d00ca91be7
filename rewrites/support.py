"""As data: what each plugin supports, and which defects it has. docs/plugins.md gives the sources."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

import ml_dtypes

from metalsafe.compat.primitives import has_own_lowering
from metalsafe.ir.nodes import Op, is_float
from metalsafe.system import installation
from metalsafe.system.plugins import PLUGINS, Plugin

Condition = Callable[[Op], bool]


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
    """What one version of a plugin can compute."""

    plugin: Plugin
    version: tuple[int, ...]
    dtypes: frozenset[str]  # that its programs can hold
    stored_dtypes: frozenset[str] = frozenset()  # others that its buffers can hold
    only: frozenset[str] | None = None  # the operations that it is trusted with; None for all but its gaps
    gaps: tuple[Gap, ...] = ()
    # The defects that it shares with jax-metal, each with where it has them. None for all, everywhere.
    defects: Mapping[str, Condition] | None = None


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


def _is_complex(op: Op) -> bool:
    return any(value.dtype.kind == "c" for value in op.inputs)


def _combines_wide_elements(op: Op) -> bool:
    combines = op.name != "scatter" or op.params["update_jaxpr"] is not None
    adds_complex = op.name == "scatter-add" and _is_complex(op)
    return combines and op.output.dtype.itemsize == 8 and not (op.params["unique_indices"] or adds_complex)


def _is_mixed_dot(op: Op) -> bool:
    """A float32 result of equal half-precision operands is not mixed."""
    left, right = (value.dtype for value in op.inputs)
    return op.name == "dot_general" and not (is_float(left) and left == right and op.output.dtype.name == "float32")


def _has_options(op: Op) -> bool:
    return op.params.get("subset_by_index") is not None or op.params.get("algorithm") is not None


def _is_complete_and_tall(op: Op) -> bool:
    rows, columns = op.inputs[0].shape[-2:]
    return op.params["full_matrices"] and rows > columns


def _approximates(op: Op) -> bool:
    """Where jax-mps's `approx_top_k` leaves its exact path. The CPU's never does."""
    size = op.inputs[0].shape[op.params["reduction_dimension"]]
    return not op.params["aggregate_to_topk"] or (op.params["k"] > 1 and size >= 16384)


_SCATTERS = _names("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
_SMALL_TYPES = {"no_float8": always, "no_small_integers": always}
_EVERY_PLUGIN = (
    Gap(_names("rng_uniform rng_bit_generator"), "does not give the CPU's random bits"),
    Gap(_names("ffi_call"), "cannot call foreign code"),
)

SUPPORT = (
    Support(PLUGINS["jax-metal"], (0, 1, 1), _COMMON, _names("float64"), only=_JAX_METAL_OPERATIONS),
    Support(
        PLUGINS["jax-mps"],
        (0, 11, 1),
        _WITH_COMPLEX,
        gaps=(
            *_EVERY_PLUGIN,
            Gap(_names("eig"), "has no eigenvalue solver for general matrices"),
            Gap(_names("geqrf householder_product"), "has QR only as a whole, and no Householder reflectors"),
            Gap(_names("qr"), "has no QR with pivoting", lambda op: op.params.get("pivoting", False)),
            Gap(_names("qr"), "fills the further columns of a complete Q with zeros", _is_complete_and_tall),
            Gap(_names("eigh svd"), "takes no `subset_by_index` or `algorithm`", _has_options),
        ),
        defects={
            **_SMALL_TYPES,
            **dict.fromkeys(_names("scatter_with_body custom_reduction bitwise_reduction custom_window"), always),
            "pooling_tangent": always,
            "approximate_top_k": _approximates,
            "cumulative_lowering": lambda op: op.name == "cumlogsumexp",
        },
    ),
    Support(
        PLUGINS["applejax"],
        (0, 9, 7),
        _WITH_COMPLEX,
        gaps=(
            *_EVERY_PLUGIN,
            Gap(_names("sort"), "crashes on a complex sort", _is_complex),
            Gap(_names("conv_general_dilated"), "has no complex convolution", _is_complex),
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
            "reads_empty_array": always,
            # JAX's generic LU scatters with an empty array of indices.
            "no_general_lu": lambda op: not has_own_lowering(op.primitive, "mps"),
        },
    ),
    Support(
        PLUGINS["metaljax"], (0, 11, 9), _WITH_COMPLEX | _FLOAT8 | {"int4", "uint4"}, gaps=_EVERY_PLUGIN, defects={}
    ),
    Support(
        PLUGINS["jax-graft"],
        (0, 0, 5),
        _WITH_COMPLEX | _FLOAT8,
        _names("float64 complex128"),
        gaps=(
            *_EVERY_PLUGIN,
            Gap(_SCATTERS, "has no combining scatter of 64-bit elements", _combines_wide_elements),
            Gap(_names("fft"), "has no FFT of this length", lambda op: max(op.params["fft_lengths"]) >= 1 << 23),
        ),
        defects={
            "no_small_integers": always,
            "product_of_mixed_types": _is_mixed_dot,
            "dot_algorithm": always,
            "no_mulhi": lambda op: op.output.dtype.itemsize == 8,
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
