"""What the maintained plugins refuse or get wrong, by their own documents and source. docs/plugins.md cites them."""

import dataclasses
import enum
from collections.abc import Callable

from . import gaps


class Fails(enum.IntEnum):
    """In the order in which a program meets them."""

    TO_COMPILE = enum.auto()
    AT_FIRST_RUN = enum.auto()  # and at every later one: the plugin translates an operation only as it runs it
    BY_CRASHING = enum.auto()  # as it runs


@dataclasses.dataclass(frozen=True)
class Gap:
    what: str
    found_in: Callable[[gaps.Operation], bool]
    fails: Fails = Fails.TO_COMPILE


@dataclasses.dataclass(frozen=True)
class Wheel:
    jax: str  # the releases that it accepts
    sha256: str
    module: str  # the one whose `initialize` JAX calls


@dataclasses.dataclass(frozen=True)
class StandIn:
    version: str
    wheel: Wheel
    gaps: tuple[Gap, ...]
    # What the plugin lowers itself and JAX could not. On a JAX that the wheel refuses, the CPU's lowerings stand in.
    lowers: tuple[str, ...]
    # Patterns for the types of buffer that raise when sent to the GPU, and that lose their digits there.
    refused_buffers: str = ""
    narrowed_buffers: str = ""
    wrong_values: str = ""  # names of functions in wrong_values.py


CALLBACKS = ("debug_callback", "debug_print", "pure_callback", "io_callback")
_SUB_BYTE = Gap("an integer of under 8 bits", gaps.holding(gaps.SUB_BYTE))

_JAX_MPS = StandIn(
    "0.11.1",
    Wheel(">=0.11,<0.12", "defef43da225b50689e72300f33772610003189377cc09b0acb0f9a1364d4e2a", "jax_plugins.mps"),
    (
        # The plugin narrows these and goes on. To refuse them is stricter, and shows the loss.
        Gap("float64 or complex128", gaps.holding(gaps.DOUBLE)),
        _SUB_BYTE,
        Gap("a float of 8 bits or fewer", gaps.holding(gaps.TINY_FLOAT)),
        Gap("a scatter of several operands", gaps.scatter_of_several, Fails.AT_FIRST_RUN),
        Gap("a scatter with a custom body", gaps.custom_scatter, Fails.AT_FIRST_RUN),
        Gap("a bitwise reduction", gaps.bitwise_reduction, Fails.AT_FIRST_RUN),
        Gap("a custom reduction", gaps.custom_reduction, Fails.AT_FIRST_RUN),
        Gap("a custom window reduction", gaps.custom_window, Fails.AT_FIRST_RUN),
        Gap("Householder reflectors", gaps.householder_reflectors, Fails.AT_FIRST_RUN),
    ),
    lowers=("eigh", "svd", "qr"),
    refused_buffers=f"{gaps.DOUBLE}|{gaps.SUB_BYTE}|{gaps.TINY_FLOAT}",
    wrong_values="""
        spilled_updates reversed_updates integer_product narrow_product tf32_product failed_cholesky singular_solve
        integer_quotient inexact_remainder round_by_floor complex_by_product complex_poles flushed_subnormals
        flushed_cast unsigned_shift partial_order argmax_without_nan running_extremum_without_nan top_k_without_nan
        sign_of_nan
    """,
)

# An earlier release with faults of its own is named as pip would ask for it.
STAND_INS = {
    "jax-mps": _JAX_MPS,
    "jax-mps==0.10.10": dataclasses.replace(
        _JAX_MPS,
        version="0.10.10",
        wheel=Wheel(
            ">=0.10,<0.11", "029f29b00c4abfbb942fc5a9b57308879e209e94c99a94f5069fd87055157fc1", "jax_plugins.mps"
        ),
        wrong_values=f"{_JAX_MPS.wrong_values} reversed_operand first_key_only",
    ),
    "metaljax": StandIn(
        "0.11.9",
        Wheel(">=0.11,<0.12", "05ed087f0e8b307aaea0763e45f03e2123ea358de2c117c93e4dca25c882db7f", "jax_plugins.metal"),
        (Gap("computing in float64 or complex128", gaps.double_beyond_casts),),
        lowers=("eigh", "svd", "eig", "schur", "hessenberg", "tridiagonal", *CALLBACKS),
        narrowed_buffers=gaps.DOUBLE,
        wrong_values="complex_poles flushed_subnormals flushed_cast",
    ),
    "jax-graft": StandIn(
        "0.0.5",
        Wheel(">=0.10", "b156b8040a6bd8b208b1c95b20729039e6df712c9efc74d4204e433ed2196742", "jax_graft"),
        (
            Gap("computing in float64 or complex128", gaps.double_beyond_copies),
            _SUB_BYTE,
            Gap("an int8 or mixed-type matrix product", gaps.mixed_matmul),
            Gap("this dot algorithm", gaps.narrow_dot_algorithm),
            Gap("a combining scatter of 64-bit elements without unique indices", gaps.wide_combining_scatter),
            Gap("rng_uniform", gaps.stateful_random),
            Gap("mulhi of 64-bit integers", gaps.wide_mulhi),
        ),
        lowers=("eigh", "svd", *CALLBACKS),
        wrong_values="removed_round_trip flushed_cast",
    ),
    "applejax": StandIn(
        "0.9.7",
        Wheel(">=0.9,<0.10", "82f8936991f6bfe0c1e9584051bcb7ee784a1d7c369927b9e056edabdf2de8a2", "jax_plugins.mps"),
        (
            Gap("float64 or complex128", gaps.holding(gaps.DOUBLE)),
            Gap("an empty array", gaps.empty_array, Fails.AT_FIRST_RUN),
            Gap("a complex convolution", gaps.complex_convolution, Fails.AT_FIRST_RUN),
            Gap("a complex sort", gaps.complex_sort, Fails.BY_CRASHING),
            Gap("a factorization inside a loop or a cond", gaps.factorization_in_control_flow, Fails.AT_FIRST_RUN),
            Gap(
                "a Cholesky or triangular solve of this type", gaps.cholesky_or_solve_beyond_float32, Fails.AT_FIRST_RUN
            ),
        ),
        lowers=("eigh", "svd", "eig", "schur"),
        wrong_values="integer_product extremum_without_nan argmax_without_nan partial_order flushed_subnormals",
    ),
}


def distribution(stand_in: str) -> str:
    return stand_in.partition("==")[0]
