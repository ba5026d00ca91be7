"""Each algorithm for any batch axes, by the name of its primitive."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metalsafe.rewrites.algorithms.linalg import cholesky, lu, reflections, solves, spectra, tridiagonal


def _batched(algorithm: Callable[..., Any], core_rank: int = 2) -> Callable[..., Any]:
    """For any batch axes. `core_rank` is the rank of the first operand without them."""

    def function(*operands: Any, **params: Any) -> Any:
        if operands[0].dtype not in (np.float32, np.complex64) or not operands[0].size:
            return NotImplemented
        batch = operands[0].shape[:-core_rank]
        results = algorithm(*(x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in operands), **params)
        if results is NotImplemented:
            return results
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)

    return function


# They serve complex64 too, whose carrier calls them.
ALGORITHMS = {
    "cholesky": _batched(cholesky.cholesky),
    "lu": _batched(lu.lu),
    "triangular_solve": _batched(solves.triangular_solve),
    "tridiagonal_solve": _batched(tridiagonal.tridiagonal_solve, core_rank=1),
    "geqrf": _batched(reflections.geqrf),
    "householder_product": _batched(reflections.householder_product),
    "ormqr": _batched(reflections.ormqr),
    "eigh": _batched(spectra.eigh),
    "svd": _batched(spectra.svd),
}
