"""Prints the size, the sequential steps and the accuracy of the linear algebra and FFT rules, as Markdown tables.

Each program is repaired for jax-metal, and the repaired program is then run on the CPU. So the errors are those of the
algorithms in float32, and say nothing of a GPU's own rounding. "Operations" counts the repaired program's, a loop's
body once. "Executed" counts them as often as they run, which for `eigh` and `svd` is placement's estimate.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.common import print_table
from metalsafe.backend import costs
from metalsafe.compat.jaxprs import opened
from metalsafe.compat.names import eval_jaxpr
from metalsafe.ir.nodes import Block
from metalsafe.ir.reader import Reader
from metalsafe.ir.writer import write
from metalsafe.rewrites.profile import Profile
from metalsafe.rewrites.repair import repair
from metalsafe.rewrites.rules import library  # noqa: F401
from metalsafe.rewrites.support import support_for

Array = np.ndarray[Any, Any]
Shape = tuple[int, int, int]  # the matrices, their rows and their columns
CONDITION_NUMBERS = (1e1, 1e3, 1e6)


class Repaired:
    """A function as jax-metal would get it, for arguments of these types."""

    def __init__(self, function: Callable[..., Any], *arguments: Array) -> None:
        original = Reader().read(jax.make_jaxpr(function)(*arguments))
        repaired = repair(original, Profile(support_for("METAL"), macos=15))
        if repaired.blocked:
            raise RuntimeError(f"not all on the GPU: {repaired.blocked}")
        self.block = repaired.block
        self._dtypes = [value.dtype for value in original.outputs]
        jaxpr, constants = opened(write(self.block))
        self._run = jax.jit(lambda *parts: eval_jaxpr(jaxpr, constants, *parts))

    def __call__(self, *arguments: Array) -> list[Array]:
        parts = [part for x in arguments for part in ((x.real, x.imag) if np.iscomplexobj(x) else (x,))]
        results = map(np.asarray, self._run(*parts))
        return [next(results) + 1j * next(results) if dtype.kind == "c" else next(results) for dtype in self._dtypes]

    def counts(self) -> list[int]:
        return [sum(1 for _ in self.block.walk()), *map(round, _executed(self.block))]


def _executed(block: Block) -> tuple[float, float]:
    """How many operations run, and how many loop trips."""
    operations, trips = float(len(block.ops)), 0.0
    for op in (op for op in block.ops if op.blocks):
        times = costs.runs(op)
        trips += 0 if op.name == "cond" else times
        for inner_operations, inner_trips in map(_executed, op.blocks):
            operations, trips = operations + times * inner_operations, trips + times * inner_trips
    return operations, trips


def conditioned(rng: np.random.Generator, shape: Shape, condition: float, *, definite: bool) -> Array:
    """A batch of matrices whose singular values fall evenly, on a log scale, from 1 to 1 / condition."""
    batch, rows, columns = shape
    left, right = (np.linalg.qr(rng.normal(size=(batch, n, columns)))[0] for n in (rows, columns))
    values = np.logspace(0, -np.log10(condition), columns)
    return ((left * values) @ _transposed(left if definite else right)).astype(np.float32)


def _transposed(a: Array) -> Array:
    return a.swapaxes(-1, -2)


def _relative(residual: Array, *factors: Array) -> float:
    """The worst in the batch, in the Frobenius norm."""
    scale = np.prod([np.linalg.norm(factor, axis=(1, 2)) for factor in factors], axis=0)
    return float((np.linalg.norm(residual, axis=(1, 2)) / scale).max())


def _lu_residual(a: Array, lu: Array, _: Array, order: Array) -> float:
    product = (np.tril(lu, -1) + np.eye(a.shape[-1])) @ np.triu(lu)
    return _relative(product - np.take_along_axis(a, order.astype(int)[..., None], 1), a)


def _qr_residual(a: Array, q: Array, r: Array) -> float:
    return max(_relative(q @ r - a, a), _relative(_transposed(q) @ q - np.eye(a.shape[-1]), q))


def _svd_residual(a: Array, u: Array, values: Array, vh: Array) -> float:
    return max(
        _qr_residual(a, u, values[..., None] * vh),
        _qr_residual(_transposed(a), _transposed(vh), values[..., None] * _transposed(u)),
    )


def _right_sides(a: Any) -> Any:
    return np.broadcast_to(np.cos(np.arange(2.0 * a.shape[-1], dtype=np.float32)).reshape(-1, 2), (*a.shape[:-1], 2))


def _solve_residual(a: Array, x: Array) -> float:
    return _relative(a @ x - _right_sides(a), a, x)


# Each has a function of one matrix, and its residual from that matrix and the results.
FACTORIZATIONS: dict[str, tuple[Callable[..., Any], Callable[..., float]]] = {
    "cholesky": (lax.linalg.cholesky, lambda a, factor: _relative(factor @ _transposed(factor) - a, a)),
    "triangular_solve": (lambda a: lax.linalg.triangular_solve(a, _right_sides(a), left_side=True), _solve_residual),
    "lu": (lax.linalg.lu, _lu_residual),
    "solve": (lambda a: jnp.linalg.solve(a, _right_sides(a)), _solve_residual),
    "qr": (jnp.linalg.qr, _qr_residual),
    "eigh": (jnp.linalg.eigh, lambda a, values, vectors: _svd_residual(a, vectors, values, _transposed(vectors))),
    "svd": (lambda a: jnp.linalg.svd(a, full_matrices=False), _svd_residual),
}
_SQUARE = [(10_000, 4, 4), (4, 128, 128), (1, 1024, 1024)]
_SMALL = [(10_000, 3, 3), (1000, 16, 16), (16, 64, 64)]
SHAPES = dict.fromkeys(FACTORIZATIONS, _SQUARE) | {"qr": [*_SQUARE, (1, 20_000, 64)], "eigh": _SMALL, "svd": _SMALL}


def factorization_row(name: str, shape: Shape) -> list[Any]:
    """The residuals are those at the condition number where the ratio is worst."""
    function, residual = FACTORIZATIONS[name]
    rng = np.random.default_rng(0)
    matrices = [
        conditioned(rng, shape, condition, definite=name in ("cholesky", "eigh")) for condition in CONDITION_NUMBERS
    ]
    if name == "triangular_solve":
        matrices = [np.asarray(np.linalg.qr(a, "r")) for a in matrices]
    repaired, reference = Repaired(function, matrices[0]), jax.jit(function)
    residuals = [
        [
            residual(a.astype(float), *(np.asarray(x, float) for x in jax.tree.leaves(f(a))))
            for f in (repaired, reference)
        ]
        for a in matrices
    ]
    ours, lapack = max(residuals, key=lambda pair: pair[0] / pair[1] if pair[0] == pair[0] else np.inf)
    return [
        name,
        f"{shape[0]:,} of {shape[1]:,} x {shape[2]:,}",
        *repaired.counts(),
        ours,
        lapack,
        f"{ours / lapack:.1f}",
    ]


def fft_row(name: str, shape: tuple[int, ...]) -> list[Any]:
    x: Array = np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32)
    x = x[..., 0] if name.startswith("r") else x.view(np.complex64)[..., 0]
    function, exact = getattr(jnp.fft, name), getattr(np.fft, name)(x.astype(np.promote_types(x.dtype, float)))
    repaired = Repaired(function, x)
    ours, cpu = (
        float(np.linalg.norm(np.asarray(y) - exact) / np.linalg.norm(exact)) for y in (*repaired(x), function(x))
    )
    return [name, " x ".join(f"{n:,}" for n in shape), repaired.counts()[0], ours, cpu, f"{ours / cpu:.1f}"]


def main() -> None:
    with jax.default_device(jax.devices("cpu")[0]):
        print_table(
            ["Function", "Matrices", "Operations", "Executed", "Loop trips", "Residual", "LAPACK's", "Ratio"],
            (factorization_row(name, shape) for name, shapes in SHAPES.items() for shape in shapes),
        )
        transforms: list[tuple[str, tuple[int, ...]]] = [
            ("fft", (n,)) for n in (64, 1009, 4096, 1_000_000, 2**20, 1_000_003)
        ]
        transforms += [("rfft", (2**20,)), ("irfft", (2**19 + 1,)), ("fft2", (1024, 1024))]
        print_table(
            ["Function", "Shape", "Operations", "Error", "The CPU's", "Ratio"], (fft_row(*t) for t in transforms)
        )


if __name__ == "__main__":
    main()
