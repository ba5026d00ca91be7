"""Direct factorizations and solves, from elementwise operations and matrix products."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op
from metalsafe.rewrites.algorithms.linalg import spectra
from metalsafe.rewrites.algorithms.linalg.batched import ALGORITHMS
from metalsafe.rewrites.registry import Example, defect, rules_of
from metalsafe.rewrites.samples import array, floats

rule = rules_of("Linear algebra")

_DEFINITE = floats(3, 3) @ floats(3, 3).T + np.eye(3, dtype=np.float32)
_PRODUCT = Example(jnp.matmul, _DEFINITE, _DEFINITE)


def _is_real(op: Op) -> bool:
    """A complex one is only left when its carrier is switched off."""
    return op.inputs[0].dtype.kind != "c"


@defect("cholesky", symptom="has no Cholesky factorization", source="jax#16321")
def no_cholesky(op: Op) -> bool:
    return _is_real(op)


@rule(
    no_cholesky,
    group="linalg",
    evidence="compiler",
    optional=True,
    example=Example(jnp.linalg.cholesky, _DEFINITE),
    near_miss=_PRODUCT,
)
def cholesky_by_panels(a: Any) -> Any:
    """`cholesky(a)` becomes one rank-one update per column, and above 32 columns panels of them with a
    matrix product for each. A matrix that is not positive definite gives NaN, as on the CPU.
    """
    return ALGORITHMS["cholesky"](a)


@defect("triangular_solve", symptom="has no triangular solve", source="jax#17490")
def no_triangular_solve(op: Op) -> bool:
    return _is_real(op)


@rule(
    no_triangular_solve,
    group="linalg",
    evidence="compiler",
    optional=True,
    example=Example(jax.scipy.linalg.solve_triangular, _DEFINITE, floats(3, 2)),
    near_miss=_PRODUCT,
)
def solve_by_substitution(a: Any, b: Any, **flags: bool) -> Any:
    """`triangular_solve(a, b)` becomes substitution row by row, and for a larger system products with the inverses
    of small blocks on the diagonal, each refined once.
    """
    if a.dtype == np.float64:
        return NotImplemented
    return ALGORITHMS["triangular_solve"](a.astype(np.float32), b.astype(np.float32), **flags).astype(a.dtype)


@defect("lu", symptom="has no LU factorization of a wide matrix, or of more than 128 columns", source="compiler")
def no_general_lu(op: Op) -> bool:
    return _is_real(op)  # JAX's own loop for the other shapes has slices that crash the GPU


@rule(
    no_general_lu,
    group="linalg",
    evidence="compiler",
    optional=True,
    example=Example(lax.linalg.lu, floats(3, 4)),
    near_miss=_PRODUCT,
)
def lu_by_panels(a: Any) -> Any:
    """`lu(a)` becomes elimination with LAPACK's choice of pivots, and above 48 columns a loop over panels of them with
    a matrix product for each.
    """
    return ALGORITHMS["lu"](a)


@defect("geqrf", "householder_product", "ormqr", symptom="aborts on a QR factorization", source="M3")
def no_qr(op: Op) -> bool:
    return _is_real(op)


@rule(
    no_qr,
    group="linalg",
    evidence="compiler",
    optional=True,
    example=Example(lambda a: tuple(jnp.linalg.qr(a)), floats(4, 3)),
    near_miss=_PRODUCT,
)
def qr_by_reflections(*operands: Any, operation: str, left: bool = True, transpose: bool = False) -> Any:
    """`qr(a)` becomes Householder reflections with LAPACK's signs, which are applied together as matrix products."""
    flags = {"left": left, "transpose": transpose} if operation == "ormqr" else {}
    return ALGORITHMS[operation](*operands, **flags)


# Before JAX 0.5.0 the reader expands this primitive, as the CPU does, into loops that the plugin gets wrong.
@defect("tridiagonal_solve", symptom="solves a tridiagonal system without exchanging rows", source="compiler")
def tridiagonal_without_pivots(op: Op) -> bool:
    return _is_real(op)


@rule(
    tridiagonal_without_pivots,
    group="linalg",
    evidence="compiler",
    optional=True,
    example=Example(lax.linalg.tridiagonal_solve, *array([[0, 1, 2], [0, 3, 1], [2, 1, 0]]), floats(3, 2)),
    near_miss=_PRODUCT,
)
def tridiagonal_with_pivots(*operands: Any, **params: Any) -> Any:
    """`tridiagonal_solve` becomes a loop down the rows that exchanges them as LAPACK does, and a loop back up."""
    return ALGORITHMS["tridiagonal_solve"](*operands, **params)


@defect("eigh", "svd", symptom="has no eigenvalue or singular value solver", source="jax#20375")
def batch_of_small_spectra(op: Op) -> bool:
    return _is_real(op) and spectra.suits(op.inputs[0].shape, op.params)


@rule(
    batch_of_small_spectra,
    group="linalg",
    evidence="compiler",
    optional=True,
    example=Example(jnp.linalg.eigvalsh, floats(spectra.FEWEST, 2, 2)),
    near_miss=_PRODUCT,
)
def spectra_by_rotations(a: Any, *, operation: str, params: dict[str, Any]) -> Any:
    """`eigh` and `svd` of 8 or more matrices, with a shorter side of at most 64, become a bounded loop of Jacobi
    rotations. A vector's sign may differ from the CPU's.
    """
    return ALGORITHMS[operation](a, **params)


@defect(
    "eig",
    "eigh",
    "eigh_jacobi",
    "svd",
    "schur",
    symptom="has no eigenvalue or singular value solver, and an iterative one on the GPU has stalled a Mac's display",
    source="jax#20375, M3",
)
def no_spectral_solver(op: Op) -> bool:
    return True


@defect("hessenberg", "tridiagonal", "geqp3", symptom="has no such factorization", source="compiler")
def no_other_factorization(op: Op) -> bool:
    return True
