"""What the maintained plugins cannot do, by their own documents and source. docs/plugins.md cites them."""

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


CALLBACKS = ("debug_callback", "debug_print", "pure_callback", "io_callback")
_SUB_BYTE = Gap("an integer of under 8 bits", gaps.holding(gaps.SUB_BYTE))

STAND_INS = {
    "jax-mps": StandIn(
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
    ),
    "metaljax": StandIn(
        "0.11.9",
        Wheel(">=0.11,<0.12", "05ed087f0e8b307aaea0763e45f03e2123ea358de2c117c93e4dca25c882db7f", "jax_plugins.metal"),
        (Gap("computing in float64 or complex128", gaps.double_beyond_casts),),
        lowers=("eigh", "svd", "eig", "schur", "hessenberg", "tridiagonal", *CALLBACKS),
        narrowed_buffers=gaps.DOUBLE,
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
    ),
}
