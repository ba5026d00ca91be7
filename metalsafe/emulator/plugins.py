"""What the maintained plugins cannot do, by their own documents and source. docs/compatibility.md cites them."""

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
class StandIn:
    version: str
    gaps: tuple[Gap, ...]
    # Primitives that JAX cannot lower for an unknown platform, and that the plugin lowers itself.
    lowers: tuple[str, ...]
    # Patterns for the types of buffer that raise when sent to the GPU, and that lose their digits there.
    refused_buffers: str = ""
    narrowed_buffers: str = ""


_CALLBACKS = ("debug_callback", "debug_print", "pure_callback", "io_callback")
_SUB_BYTE = Gap("an integer of under 8 bits", gaps.holding(gaps.SUB_BYTE))

STAND_INS = {
    "jax-mps": StandIn(
        "0.11.1",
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
        ),
        lowers=("eigh", "svd"),
        refused_buffers=f"{gaps.DOUBLE}|{gaps.SUB_BYTE}|{gaps.TINY_FLOAT}",
    ),
    "metaljax": StandIn(
        "0.11.9",
        (Gap("computing in float64 or complex128", gaps.double_beyond_casts),),
        lowers=("eigh", "svd", "eig", "schur", "hessenberg", "tridiagonal", *_CALLBACKS),
        narrowed_buffers=gaps.DOUBLE,
    ),
    "jax-graft": StandIn(
        "0.0.5",
        (
            Gap("computing in float64 or complex128", gaps.double_beyond_copies),
            _SUB_BYTE,
            Gap("an int8 or mixed-type matrix product", gaps.mixed_matmul),
            Gap("this dot algorithm", gaps.narrow_dot_algorithm),
            Gap("a combining scatter of 64-bit elements without unique indices", gaps.wide_combining_scatter),
            Gap("rng_uniform", gaps.stateful_random),
            Gap("mulhi of 64-bit integers", gaps.wide_mulhi),
        ),
        lowers=("eigh", "svd", *_CALLBACKS),
    ),
    "applejax": StandIn(
        "0.9.7",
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
