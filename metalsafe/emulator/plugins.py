"""What the maintained plugins cannot do, by their own documents and source. docs/compatibility.md cites them."""

import dataclasses
from collections.abc import Callable

from . import gaps


@dataclasses.dataclass(frozen=True)
class Gap:
    what: str
    found_in: Callable[[gaps.Operation], bool]
    crashes: bool = False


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
            Gap("a scatter of several operands", gaps.scatter_of_several),
            Gap("a scatter with a custom body", gaps.custom_scatter),
            Gap("a bitwise reduction", gaps.bitwise_reduction),
            Gap("a custom reduction", gaps.custom_reduction),
            Gap("a custom window reduction", gaps.custom_window),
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
            Gap("an empty array", gaps.empty_array),
            Gap("a complex convolution", gaps.complex_convolution),
            Gap("a complex sort", gaps.complex_sort, crashes=True),
            Gap("QR, SVD, eigh or eig inside a loop", gaps.decomposition_in_loop, crashes=True),
        ),
        lowers=("eigh", "svd", "eig", "schur"),
    ),
}
